//! A completion queue. Entries stay in selvedge's queue until C has them, so the fd stays exact.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use selvedge::{Completion, CompletionKind, Error, PeerId};

use super::waiting::read_within;
use super::{Domain, Shared, Wait};
use crate::abi::{CqAttr, CqEntry, CqError, CqFormat, Flags, LongCqError};
use crate::code::{Code, Result, require};
use crate::settings;

/// libfabric's size is a minimum, and programs overrun it. selvedge's is where posts are refused.
const LEAST_SIZE: usize = 1 << 20;

const KEPT_STRANGERS: usize = 256;

thread_local! {
    /// Kept between reads, so that they neither allocate nor take a second lock.
    static BATCH: RefCell<Vec<Completion>> = const { RefCell::new(Vec::new()) };
}

pub struct CompletionQueue {
    pub inner: Arc<dyn selvedge::CompletionQueue>,
    pub wait: Wait,
    pub entry_size: usize,
    /// A signal that has yet to end a blocking read.
    is_signalled: AtomicBool,
    sleepers: AtomicUsize,
    last_error: Mutex<Option<(Code, Error)>>,
    /// The error data of the last few errors, which other threads may still be reading.
    strangers: Mutex<VecDeque<Box<[u8]>>>,
    pub domain: Shared<Domain>,
}

#[inline(always)]
fn translate(entry: &mut Completion) -> CqEntry {
    let class = if entry.tag().is_some() { Flags::TAGGED } else { Flags::MSG };
    let (mut op_context, mut buf) = (entry.context() as usize, 0);
    let mut flags = match entry.kind() {
        CompletionKind::Send => Flags::SEND | class,
        CompletionKind::Read => Flags::RMA | Flags::READ,
        CompletionKind::Write => Flags::RMA | Flags::WRITE,
        CompletionKind::Atomic if entry.take_buffer().is_some() => Flags::ATOMIC | Flags::READ,
        CompletionKind::Atomic => Flags::ATOMIC | Flags::WRITE,
        CompletionKind::RemoteWrite => {
            op_context = 0;
            Flags::RMA | Flags::REMOTE_WRITE
        }
        _ => Flags::RECV | class,
    };
    flags.set(Flags::REMOTE_CQ_DATA, entry.data().is_some());
    if entry.is_multi() {
        flags.set(Flags::MULTI_RECV, entry.is_last());
        buf = entry.bytes().as_ptr().expose_provenance();
    }
    let (data, tag) = (entry.data().unwrap_or(0), entry.tag().unwrap_or(0));
    CqEntry { op_context, flags, len: entry.len(), buf, data, tag }
}

fn code_of(entry: &Completion, error: &Error) -> Code {
    match (error, entry.peer(), entry.kind()) {
        // When a connection ends, programs expect its receives to be flushed, as verbs does.
        (Error::PeerGone { .. }, None, CompletionKind::Recv) => Code::ECANCELED,
        (Error::PeerGone { .. } | Error::Undelivered { .. }, None, _) => Code::ENOTCONN,
        // libfabric's tcp says this of a dead peer, and Mercury loses an operation that it has cancelled on any other code.
        (Error::PeerGone { .. }, ..) if settings::alias().is_some() => Code::ECANCELED,
        _ => Code::of(error),
    }
}

impl CompletionQueue {
    pub fn open(domain: Shared<Domain>, attr: &mut CqAttr) -> Result<Self> {
        require(
            (attr.flags - Flags::AFFINITY).is_empty(),
            Code::EBADFLAGS,
            "the only flag of a CQ is FI_AFFINITY",
        )?;
        if attr.format == CqFormat::CQ_FORMAT_UNSPEC {
            attr.format = CqFormat::CQ_FORMAT_CONTEXT;
        }
        Ok(Self {
            entry_size: attr
                .format
                .entry_size()
                .ok_or_else(|| Code::ENOSYS.because("no such CQ format"))?,
            wait: Wait::new(attr.wait_obj)?,
            inner: domain.inner.completion_queue(attr.size.max(LEAST_SIZE))?,
            is_signalled: AtomicBool::new(false),
            sleepers: AtomicUsize::new(0),
            last_error: Mutex::default(),
            strangers: Mutex::default(),
            domain,
        })
    }

    /// Gives `store` up to `max` successes, each with its number and source. Returns how many.
    #[inline(always)]
    pub fn read(
        &self,
        max: usize,
        mut store: impl FnMut(usize, CqEntry, Option<PeerId>),
    ) -> Result<usize> {
        self.read_as(0, max, &mut store)
    }

    /// `own_sleepers` is 1 if the caller is counted among the sleepers.
    #[inline(always)]
    fn read_as(
        &self,
        own_sleepers: usize,
        max: usize,
        store: &mut impl FnMut(usize, CqEntry, Option<PeerId>),
    ) -> Result<usize> {
        // The outcome is not returned from the closure, which would copy it in a way that stalls.
        let mut outcome = (0, Code::EAGAIN);
        let mut read = |batch: &mut Vec<Completion>| {
            outcome = self.read_through(batch, own_sleepers, max, store)
        };
        // A thread's storage is gone by the time its exit handlers run.
        if BATCH.try_with(|batch| read(&mut batch.borrow_mut())).is_err() {
            read(&mut Vec::new());
        }
        match outcome {
            (0, if_none) => Err(if_none),
            (stored, _) => Ok(stored),
        }
    }

    /// Returns how many were stored, and what to say if that is none.
    #[inline(never)]
    fn read_through(
        &self,
        batch: &mut Vec<Completion>,
        own_sleepers: usize,
        max: usize,
        store: &mut impl FnMut(usize, CqEntry, Option<PeerId>),
    ) -> (usize, Code) {
        // What a panic left here would overrun the caller's array.
        if !batch.is_empty() {
            batch.clear();
        }
        let (mut stored, mut signals) = (0, 0);
        let if_none = loop {
            match self.inner.read_successes(batch, max - stored) {
                Ok(Some(0)) => break Code::EAGAIN,
                Ok(Some(_)) => {}
                Ok(None) => break Code::EAVAIL,
                Err(error) => break error.into(),
            }
            let signals_before = signals;
            for entry in &mut *batch {
                if entry.kind() == CompletionKind::User {
                    signals += 1;
                } else {
                    store(stored, translate(entry), entry.peer());
                    stored += 1;
                    drop(entry.take_buffer());
                }
            }
            batch.clear();
            // A signal must not make the read come back short.
            if signals == signals_before {
                break Code::EAGAIN;
            }
        };
        // The entry was meant to wake another thread.
        if signals > 0
            && self.sleepers.load(SeqCst) > own_sleepers
            && self.is_signalled.load(SeqCst)
            && let Err(error) = self.inner.push(0)
        {
            return (stored, error.into());
        }
        (stored, if_none)
    }

    pub fn read_within(
        &self,
        timeout: Option<Duration>,
        max: usize,
        mut store: impl FnMut(usize, CqEntry, Option<PeerId>),
    ) -> Result<usize> {
        require(max > 0, Code::EINVAL, "a blocking read must take at least one entry")?;
        self.sleepers.fetch_add(1, SeqCst);
        let wait =
            |left| Ok(!self.is_signalled.swap(false, SeqCst) && self.inner.wait_pending(left)?);
        let outcome = read_within(timeout, || self.read_as(1, max, &mut store), wait);
        self.sleepers.fetch_sub(1, SeqCst);
        outcome
    }

    pub fn signal(&self) -> Result<()> {
        self.is_signalled.store(true, SeqCst);
        Ok(self.inner.push(0)?)
    }

    /// Only `FI_SOURCE_ERR` brings error data, because many programs leave the room for that uninitialised.
    pub fn read_error(&self) -> Result<LongCqError> {
        let mut entry = self.inner.read_failure()?.ok_or(Code::EAGAIN)?;
        let error = entry.error().cloned().ok_or(Code::EOTHER)?;
        let (err, src_addr) = (code_of(&entry, &error), self.domain.user_ids.of(entry.peer()));
        let olen =
            if let Error::Truncated { len, capacity, .. } = error { len - capacity } else { 0 };
        *self.last_error.lock() = Some((err, error));
        let CqEntry { op_context, flags, len, buf, data, tag } = translate(&mut entry);
        // A report of undelivered messages is about no one post.
        let is_report = matches!(entry.error(), Some(Error::Undelivered { .. }));
        let op_context = if is_report { 0 } else { op_context };
        let mut start = CqError {
            op_context,
            flags,
            len,
            buf,
            data,
            tag,
            olen,
            err,
            prov_errno: err,
            ..Default::default()
        };
        if let Some(sender) = entry.unknown_sender().filter(|_| err == Code::EADDRNOTAVAIL) {
            let mut kept = self.strangers.lock();
            kept.truncate(KEPT_STRANGERS - 1);
            kept.push_front(self.domain.naming.name(sender).to_bytes().into());
            (start.err_data, start.err_data_size) = (kept[0].as_mut_ptr(), kept[0].len());
        }
        Ok(LongCqError { start, src_addr })
    }

    /// selvedge's words for the last error, if it had this code.
    pub fn explain(&self, code: Code) -> Option<String> {
        self.last_error
            .lock()
            .as_ref()
            .filter(|(last, _)| *last == code)
            .map(|(_, error)| error.to_string())
    }
}
