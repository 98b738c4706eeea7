//! An event queue. Whatever C has not taken has an entry in selvedge's queue, so the fd is exact.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use selvedge::{Address, Event, EventKind};
use slab::Slab;

use super::waiting::read_within;
use super::{Fabric, Request, Shared, Wait};
use crate::abi::{CmEntry, EqAttr, EventType, Flags, Opaque};
use crate::calls::Object;
use crate::code::{Code, Result, require};
use crate::discovery::Description;
use crate::naming::Naming;

/// An event that is no error.
#[derive(Clone)]
pub enum Notice {
    Written(EventType, Vec<u8>),
    Connection { event: EventType, fid: Opaque, data: Vec<u8> },
    Request { fid: Opaque, info: Box<Description>, request: Shared<Request>, data: Vec<u8> },
}

#[derive(Clone)]
pub struct ErrorEvent {
    pub fid: Opaque,
    pub context: Opaque,
    pub code: Code,
    pub data: Vec<u8>,
    reason: String,
}

type Record = Result<Notice, ErrorEvent>;

fn owner(record: &Record) -> Option<Opaque> {
    match record {
        Ok(Notice::Written(..)) => None,
        Ok(Notice::Connection { fid, .. } | Notice::Request { fid, .. })
        | Err(ErrorEvent { fid, .. }) => Some(*fid),
    }
}

struct Connection {
    context: Opaque,
    has_ended: bool,
}

struct Listener {
    fid: Opaque,
    info: Description,
    naming: Naming,
}

#[derive(Default)]
struct State {
    /// Events in C's terms, each under the context of a pushed entry.
    records: Slab<Record>,
    /// By fid, which is also the context of the endpoint's events.
    connections: HashMap<Opaque, Connection>,
    listeners: HashMap<Address, Listener>,
    last_failure: Option<ErrorEvent>,
}

impl State {
    /// `None` for an event that C is not to see.
    fn translate(&mut self, Event { context, kind, .. }: Event) -> Option<Record> {
        let fid = context as Opaque;
        let notice = |event, data| Some(Ok(Notice::Connection { event, fid, data }));
        let refusal = |context, data, reason| {
            Some(Err(ErrorEvent { fid, context, code: Code::ECONNREFUSED, data, reason }))
        };
        match (kind, self.connections.get_mut(&fid)) {
            (EventKind::User, _) => self.records.try_remove(context as usize),
            (EventKind::ConnectRequest(request), _) => {
                let Listener { fid, info, naming } = self.listeners.get(request.listener())?;
                let (source, destination) =
                    (Some(naming.name(request.listener())), Some(naming.name(request.peer())));
                let (data, request) =
                    (request.private_data().to_vec(), Object::new(Request::new(request), 0));
                let info = Box::new(Description {
                    source,
                    destination,
                    handle: request.fid(),
                    ..info.clone()
                });
                Some(Ok(Notice::Request { fid: *fid, info, request, data }))
            }
            (EventKind::Connected { private_data, .. }, Some(_)) => {
                notice(EventType::CONNECTED, private_data)
            }
            (EventKind::Shutdown(_), Some(connection)) if !connection.has_ended => {
                connection.has_ended = true;
                notice(EventType::SHUTDOWN, Vec::new())
            }
            (EventKind::Rejected { private_data, .. }, Some(connection)) => {
                connection.has_ended = true;
                refusal(
                    connection.context,
                    private_data,
                    "the listener rejected the connection".into(),
                )
            }
            (EventKind::ConnectFailed(error), Some(connection)) => {
                connection.has_ended = true;
                refusal(connection.context, Vec::new(), error.to_string())
            }
            _ => None,
        }
    }
}

/// The queue, locked against other readers.
struct Reader<'a> {
    inner: &'a dyn selvedge::EventQueue,
    state: MutexGuard<'a, State>,
}

impl Reader<'_> {
    fn take(&mut self) -> Result<Option<Record>> {
        while let Some(event) = self.inner.read()? {
            if let Some(record) = self.state.translate(event) {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    fn put_back(&mut self, record: Record) -> Result<()> {
        Ok(self
            .inner
            .put_back(Event::new(self.state.records.insert(record) as u64, EventKind::User))?)
    }

    fn push(&mut self, notice: Notice) -> Result<()> {
        Ok(self.inner.push(self.state.records.insert(Ok(notice)) as u64)?)
    }

    /// Translates every pending event, and keeps those that pass `test`.
    fn retain(&mut self, test: impl Fn(&Record) -> bool) -> Result<()> {
        let pending: Result<Vec<_>> = std::iter::from_fn(|| self.take().transpose()).collect();
        pending?.into_iter().rev().filter(test).try_for_each(|record| self.put_back(record))
    }
}

pub struct EventQueue {
    pub wait: Wait,
    /// Opened at first use, since many programs open an event queue and never need it.
    inner: OnceLock<Arc<dyn selvedge::EventQueue>>,
    state: Mutex<State>,
    pub fabric: Shared<Fabric>,
}

impl EventQueue {
    pub fn open(fabric: Shared<Fabric>, attr: &EqAttr) -> Result<Self> {
        let is_known = (attr.flags - Flags::WRITE - Flags::AFFINITY).is_empty();
        require(is_known, Code::EBADFLAGS, "the only flags of an EQ are FI_WRITE and FI_AFFINITY")?;
        Ok(Self {
            wait: Wait::new(attr.wait_obj)?,
            inner: OnceLock::new(),
            state: Mutex::default(),
            fabric,
        })
    }

    pub fn inner(&self) -> Result<&Arc<dyn selvedge::EventQueue>> {
        if let Some(inner) = self.inner.get() {
            return Ok(inner);
        }
        let inner = self.fabric.home()?.event_queue()?;
        Ok(self.inner.get_or_init(|| inner))
    }

    fn reader(&self) -> Result<Reader<'_>> {
        Ok(Reader { inner: &**self.inner()?, state: self.state.lock() })
    }

    pub fn write(&self, event: EventType, bytes: &[u8]) -> Result<()> {
        self.reader()?.push(Notice::Written(event, bytes.to_vec()))
    }

    /// The oldest event, provided that `room` bytes hold it, private data aside.
    pub fn read(&self, room: usize, flags: Flags) -> Result<Notice> {
        let mut reader = self.reader()?;
        let record = reader.take()?.ok_or(Code::EAGAIN)?;
        let outcome = match &record {
            Err(_) => Err(Code::EAVAIL),
            Ok(Notice::Written(_, bytes)) if room < bytes.len() => Err(Code::ETOOSMALL),
            Ok(Notice::Connection { .. } | Notice::Request { .. })
                if room < size_of::<CmEntry>() =>
            {
                Err(Code::ETOOSMALL)
            }
            Ok(notice) => Ok(notice.clone()),
        };
        if outcome.is_err() || flags.contains(Flags::PEEK) {
            reader.put_back(record)?;
        }
        if let Ok(Notice::Request { request, .. }) = &outcome {
            self.fabric.keep_request(request);
        }
        outcome
    }

    pub fn read_within(
        &self,
        timeout: Option<Duration>,
        room: usize,
        flags: Flags,
    ) -> Result<Notice> {
        let inner = self.inner()?;
        read_within(timeout, || self.read(room, flags), |left| Ok(inner.wait_pending(left)?))
    }

    /// Shows `store` the oldest event, if it is an error. Its data stays in place until the next one.
    pub fn read_error(&self, flags: Flags, store: impl FnOnce(&ErrorEvent)) -> Result<()> {
        let mut reader = self.reader()?;
        let record = reader.take()?.ok_or(Code::EAGAIN)?;
        let failure = record.as_ref().err().cloned();
        if failure.is_none() || flags.contains(Flags::PEEK) {
            reader.put_back(record)?;
        }
        store(reader.state.last_failure.insert(failure.ok_or(Code::EAGAIN)?));
        Ok(())
    }

    /// selvedge's words for the last error, if it had this code.
    pub fn explain(&self, code: Code) -> Option<String> {
        let state = self.state.lock();
        state.last_failure.as_ref().filter(|last| last.code == code).map(|last| last.reason.clone())
    }

    pub fn add_connection(&self, fid: Opaque, context: Opaque) {
        self.state.lock().connections.insert(fid, Connection { context, has_ended: false });
    }

    /// Starts a listener under the lock, so that no request is read before its owner is known.
    pub fn add_listener(
        &self,
        fid: Opaque,
        (info, naming): (&Description, &Naming),
        listen: impl FnOnce(&Arc<dyn selvedge::EventQueue>) -> Result<Arc<dyn selvedge::Listener>>,
    ) -> Result<Arc<dyn selvedge::Listener>> {
        let mut state = self.state.lock();
        let listener = listen(self.inner()?)?;
        state.listeners.insert(
            listener.address().clone(),
            Listener { fid, info: info.clone(), naming: naming.clone() },
        );
        Ok(listener)
    }

    /// Reports that this side shut a connection down, unless its end has been reported already.
    pub fn report_shutdown(&self, fid: Opaque) -> Result<()> {
        let mut reader = self.reader()?;
        reader.retain(|_| true)?;
        let Some(connection @ Connection { has_ended: false, .. }) =
            reader.state.connections.get_mut(&fid)
        else {
            return Ok(());
        };
        connection.has_ended = true;
        reader.push(Notice::Connection { event: EventType::SHUTDOWN, fid, data: Vec::new() })
    }

    /// Drops the events of an object that is being closed, since they point to it.
    pub fn forget(&self, fid: Opaque) -> Result<()> {
        let mut reader = self.reader()?;
        reader.state.connections.remove(&fid);
        reader.state.listeners.retain(|_, listener| listener.fid != fid);
        reader.retain(|record| owner(record) != Some(fid))
    }
}
