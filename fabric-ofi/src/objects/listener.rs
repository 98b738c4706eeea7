//! Passive endpoints, and the connection requests that come to them.

use std::sync::Arc;

use parking_lot::Mutex;
use selvedge::{Address, ConnectRequest, EndpointType, Limits, Listener};

use super::{EventQueue, Fabric, Shared};
use crate::abi::Opaque;
use crate::calls::Object;
use crate::code::{Code, Result, require};
use crate::discovery::Description;
use crate::naming::{Name, Naming};

pub struct Request {
    pub listener: Address,
    pub peer: Address,
    inner: Mutex<Option<ConnectRequest>>,
}

impl Request {
    pub fn new(inner: ConnectRequest) -> Self {
        Self {
            listener: inner.listener().clone(),
            peer: inner.peer().clone(),
            inner: Mutex::new(Some(inner)),
        }
    }

    pub fn is_open(&self) -> bool {
        self.inner.lock().is_some()
    }

    /// Takes the request, to answer it.
    pub fn take(&self) -> Result<ConnectRequest> {
        self.inner
            .lock()
            .take()
            .ok_or_else(|| Code::EINVAL.because("the request was answered already"))
    }
}

/// `fi_cm(3)` has what does not fit cut off, with no error.
pub fn cut_private_data<'a>(data: &'a [u8], limits: &Limits) -> &'a [u8] {
    &data[..data.len().min(limits.max_private_data)]
}

#[derive(Default)]
struct State {
    wanted: Option<Address>,
    events: Option<Shared<EventQueue>>,
    /// Before `fi_listen`, one that only holds the address, and whose requests nobody reads.
    listener: Option<Arc<dyn Listener>>,
    is_listening: bool,
}

pub struct PassiveEndpoint {
    pub naming: Naming,
    pub limits: Limits,
    info: Description,
    state: Mutex<State>,
    fabric: Shared<Fabric>,
}

impl PassiveEndpoint {
    pub fn open(fabric: Shared<Fabric>, info: Description) -> Result<Self> {
        let (candidate, naming) = fabric.offer(&info)?;
        require(
            candidate.info.endpoint_type == EndpointType::Msg,
            Code::EINVAL,
            "only FI_EP_MSG has listeners",
        )?;
        let state =
            Mutex::new(State { wanted: naming.wanted(info.source.as_ref())?, ..State::default() });
        Ok(Self { naming, limits: candidate.info.limits, info, state, fabric })
    }

    pub fn bind_events(&self, events: Shared<EventQueue>) -> Result<()> {
        require(
            Arc::ptr_eq(&events.fabric, &self.fabric),
            Code::EINVAL,
            "the EQ belongs to another fabric",
        )?;
        let mut state = self.state.lock();
        require(state.events.is_none(), Code::EINVAL, "the passive endpoint has an event queue")?;
        state.events = Some(events);
        Ok(())
    }

    fn bind(
        &self,
        wanted: Option<Address>,
        events: &Arc<dyn selvedge::EventQueue>,
    ) -> Result<Arc<dyn Listener>> {
        let home = self.fabric.home()?;
        self.naming.bind(wanted, |address| home.listen(address.as_ref(), events))
    }

    /// Its address, which it takes now if it has none yet.
    pub fn name(&self) -> Result<Name> {
        let state = &mut *self.state.lock();
        let listener = match &mut state.listener {
            Some(listener) => listener,
            none => {
                none.insert(self.bind(state.wanted.clone(), &self.fabric.home()?.event_queue()?)?)
            }
        };
        Ok(self.naming.name(listener.address()))
    }

    /// Gives its address up to an active endpoint, unless it listens there.
    pub fn hand_over(&self) -> Result<Option<Name>> {
        let name = self.name()?;
        let mut state = self.state.lock();
        if state.is_listening {
            return Ok(None);
        }
        state.listener = None;
        Ok(Some(name))
    }

    pub fn set_name(&self, name: &Name) -> Result<()> {
        let mut state = self.state.lock();
        require(!state.is_listening, Code::EOPBADSTATE, "the passive endpoint is listening")?;
        (state.wanted, state.listener) = (self.naming.wanted(Some(name))?, None);
        drop(state);
        self.name().map(drop)
    }

    pub fn reject(&self, handle: Opaque, data: &[u8]) -> Result<()> {
        let data = cut_private_data(data, &self.limits);
        let request = self
            .fabric
            .request(handle)
            .ok_or_else(|| Code::EINVAL.because("the handle is no open request"))?;
        Ok(request.take()?.reject(data)?)
    }
}

impl Object<PassiveEndpoint> {
    pub fn listen(&self) -> Result<()> {
        let mut state = self.state.lock();
        require(!state.is_listening, Code::EOPBADSTATE, "the passive endpoint is listening")?;
        let events = state.events.clone().ok_or(Code::ENOEQ)?;
        let wanted =
            state.listener.take().map(|holder| holder.address().clone()).or(state.wanted.clone());
        let listener = events.add_listener(self.fid(), (&self.info, &self.naming), |queue| {
            self.bind(wanted, queue)
        })?;
        (state.listener, state.is_listening) = (Some(listener), true);
        Ok(())
    }

    pub fn close(&self) -> Result<()> {
        let mut state = self.state.lock();
        state.listener = None;
        state
            .events
            .as_ref()
            .filter(|_| state.is_listening)
            .map_or(Ok(()), |events| events.forget(self.fid()))
    }
}
