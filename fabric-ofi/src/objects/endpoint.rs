//! An endpoint's set-up, connection and end. selvedge's is made when it is enabled.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use selvedge::{Address, Claim, EndpointOptions, EndpointType, Error, Limits, Statistics};

use super::bindings::Bindings;
use super::contexts::SharedReceive;
use super::listener::cut_private_data;
use super::{Domain, Request, Shared, fabric, open};
use crate::abi::{Flags, Opaque, OptionName};
use crate::calls::Object;
use crate::code::{Code, Result, require};
use crate::discovery::{Description, has_device_keys};
use crate::naming::Name;
use crate::settings;

/// How long closing waits for operations that have no completion, while their peers live.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Active {
    pub inner: Arc<dyn selvedge::Endpoint>,
    /// It has a vector exactly if it is connectionless, and an event queue exactly if not.
    pub bindings: Bindings,
}

pub struct Endpoint {
    pub(super) active: OnceLock<Active>,
    pub(super) limits: Limits,
    pub(super) is_directed: bool,
    pub(super) fails_strangers: bool,
    pub(super) has_device_keys: bool,
    pub(super) send_flags: AtomicU64,
    pub(super) recv_flags: AtomicU64,
    pub(super) min_multi_recv: AtomicUsize,
    /// Messages that a peek claimed, by its context.
    pub(super) claims: Mutex<HashMap<Opaque, Claim>>,
    pub(super) kind: EndpointType,
    pub(super) bindings: Mutex<Bindings>,
    /// If it is a shared receive context, which C also holds as a `fid_ep`.
    pub(super) shared_receive: Option<SharedReceive>,
    request: Option<Shared<Request>>,
    peer: OnceLock<Address>,
    pub domain: Shared<Domain>,
}

impl Endpoint {
    pub fn open(domain: Shared<Domain>, info: &Description) -> Result<Self> {
        let offer = &domain.fabric.offer(info)?.0.info;
        let (kind, limits) = (offer.endpoint_type, offer.limits);
        let is_home = domain.inner.info().endpoint_type == EndpointType::Msg;
        require(
            kind != EndpointType::Msg || is_home,
            Code::EDOMAIN,
            "FI_EP_MSG needs a domain opened for that type",
        )?;
        let request = domain.fabric.request(info.handle);
        let address = match &request {
            Some(request) => Some(request.listener.clone()),
            None => {
                let inherited = open::listener_at(info.handle)
                    .map(|listener| listener.hand_over())
                    .transpose()?;
                domain.naming.wanted(inherited.flatten().as_ref().or(info.source.as_ref()))?
            }
        };

        Ok(Self {
            active: OnceLock::new(),
            limits,
            is_directed: info.caps.contains(Flags::DIRECTED_RECV),
            fails_strangers: info.caps.contains(Flags::SOURCE_ERR),
            has_device_keys: has_device_keys(offer, domain.info.domain.mr_mode),
            send_flags: info.tx.op_flags.bits().into(),
            recv_flags: info.rx.op_flags.bits().into(),
            min_multi_recv: limits.max_inject.into(),
            claims: Mutex::default(),
            kind,
            bindings: Mutex::new(Bindings { address, ..Bindings::default() }),
            shared_receive: None,
            request,
            peer: OnceLock::new(),
            domain,
        })
    }

    #[inline(always)]
    pub(super) fn active(&self) -> Result<&Active> {
        self.active.get().ok_or_else(|| Code::EOPBADSTATE.because("the endpoint is not enabled"))
    }

    /// Takes the address that is wanted, or a fresh one, ahead of the endpoint itself.
    fn hold_address(&self, bindings: &mut Bindings, wanted: Option<Address>) -> Result<Address> {
        bindings.holder = None;
        let idle = fabric::open(self.domain.fabric.offer(&self.domain.info)?.0)?;
        idle.stop_progress()?;
        let kind = if self.kind == EndpointType::Msg { EndpointType::Rdm } else { self.kind };
        let holder = self.open_at(
            &*idle,
            EndpointOptions::new(&idle.completion_queue(1)?).endpoint_type(kind),
            wanted,
        )?;
        Ok(bindings.address.insert(bindings.holder.insert(holder).address().clone()).clone())
    }

    fn open_at(
        &self,
        domain: &dyn selvedge::Domain,
        options: EndpointOptions,
        wanted: Option<Address>,
    ) -> Result<Arc<dyn selvedge::Endpoint>> {
        self.domain.naming.bind(wanted, |address| {
            domain.endpoint(address.into_iter().fold(options.clone(), EndpointOptions::address))
        })
    }

    pub fn set_name(&self, name: &Name) -> Result<()> {
        self.set_up(&self.domain, |bindings| {
            self.hold_address(bindings, self.domain.naming.wanted(Some(name))?).map(drop)
        })
    }

    pub fn name(&self) -> Result<Name> {
        let mut bindings = self.bindings.lock();
        let address = match (self.active.get(), &bindings.address) {
            (Some(active), _) => active.inner.address().clone(),
            (None, Some(address)) => address.clone(),
            (None, None) => self.hold_address(&mut bindings, None)?,
        };
        Ok(self.domain.naming.name(&address))
    }

    pub fn peer_name(&self) -> Result<Name> {
        Ok(self.domain.naming.name(self.peer.get().ok_or(Code::ENOTCONN)?))
    }

    /// The default flags of the one direction that `flags` name.
    fn defaults(&self, flags: Flags) -> Result<&AtomicU64> {
        match flags & (Flags::SEND | Flags::RECV) {
            Flags::SEND => Ok(&self.send_flags),
            Flags::RECV => Ok(&self.recv_flags),
            _ => Err(Code::EINVAL.because("name either FI_TRANSMIT or FI_RECV")),
        }
    }

    pub fn default_flags(&self, side: Flags) -> Result<Flags> {
        Ok(Flags::from_bits_retain(self.defaults(side)?.load(Relaxed)))
    }

    pub fn set_default_flags(&self, flags: Flags) -> Result<()> {
        self.defaults(flags)?.store((flags - Flags::SEND - Flags::RECV).bits(), Relaxed);
        Ok(())
    }

    pub fn option(&self, name: OptionName) -> Result<usize> {
        use OptionName as O;
        Ok(match name {
            O::OPT_MIN_MULTI_RECV => self.min_multi_recv.load(Relaxed),
            O::OPT_CM_DATA_SIZE => self.limits.max_private_data,
            O::OPT_MAX_MSG_SIZE | O::OPT_MAX_TAGGED_SIZE | O::OPT_MAX_RMA_SIZE => {
                self.limits.max_message
            }
            O::OPT_INJECT_MSG_SIZE | O::OPT_INJECT_TAGGED_SIZE | O::OPT_INJECT_RMA_SIZE => {
                self.limits.max_inject
            }
            O::OPT_MAX_ATOMIC_SIZE | O::OPT_INJECT_ATOMIC_SIZE => self.limits.max_atomic,
            _ => return Err(Code::ENOPROTOOPT),
        })
    }

    /// A program may promise to keep under a lower limit, which changes nothing here.
    pub fn set_option(&self, name: OptionName, value: usize) -> Result<()> {
        match name {
            OptionName::OPT_MIN_MULTI_RECV => self.min_multi_recv.store(value, Relaxed),
            OptionName::OPT_CM_DATA_SIZE => return Err(Code::ENOPROTOOPT),
            _ => require(value <= self.option(name)?, Code::EINVAL, "a limit can't be raised")?,
        }
        Ok(())
    }

    pub fn cancel(&self, context: Opaque) -> Result<()> {
        self.active()?.inner.cancel(context as u64)?;
        self.shared_receive.as_ref().map_or(Ok(()), SharedReceive::pass_on_failures)
    }
}

impl Object<Endpoint> {
    pub fn enable(&self) -> Result<()> {
        let mut locked = self.bindings.lock();
        if self.active.get().is_some() {
            return Ok(());
        }
        let (mut bindings, is_connected) = (locked.clone(), self.kind == EndpointType::Msg);
        bindings.vector.take_if(|_| is_connected);
        bindings.events =
            bindings.events.or(self.domain.events.get().cloned()).filter(|_| is_connected);
        let options = self.options(&bindings)?;
        (locked.holder, bindings.holder) = (None, None);
        let inner = match (is_connected, bindings.address.clone()) {
            (false, wanted) => self.open_at(&*self.domain.inner, options, wanted)?,
            (true, None) => self.domain.inner.endpoint(options)?,
            (true, Some(source)) => self.domain.inner.endpoint(options.connect_from(source))?,
        };
        bindings.events.iter().for_each(|events| events.add_connection(self.fid(), self.context()));
        self.active.get_or_init(|| Active { inner, bindings });
        Ok(())
    }

    fn prepare_connection(&self) -> Result<&dyn selvedge::Endpoint> {
        let is_connectable = self.kind == EndpointType::Msg && self.shared_receive.is_none();
        require(is_connectable, Code::ENOSYS, "only FI_EP_MSG has connections")?;
        self.enable()?;
        Ok(&*self.active()?.inner)
    }

    pub fn connect(&self, name: &Name, data: &[u8]) -> Result<()> {
        let address = self.domain.naming.address(name)?;
        self.prepare_connection()?.connect(&address, cut_private_data(data, &self.limits))?;
        self.peer.get_or_init(|| address);
        Ok(())
    }

    pub fn accept(&self, data: &[u8]) -> Result<()> {
        let request = self
            .request
            .as_ref()
            .ok_or_else(|| Code::EINVAL.because("the endpoint was not made for a request"))?;
        self.prepare_connection()?.accept(request.take()?, cut_private_data(data, &self.limits))?;
        self.peer.get_or_init(|| request.peer.clone());
        Ok(())
    }

    pub fn shutdown(&self) -> Result<()> {
        let Active { inner, bindings } = self.active()?;
        let events = bindings.events.as_ref().ok_or(Code::ENOSYS)?;
        inner.shutdown()?;
        events.report_shutdown(self.fid())
    }

    pub fn close(&self) -> Result<()> {
        let Some(Active { inner, bindings }) = self.active.get() else { return Ok(()) };
        match inner.abandon(FLUSH_TIMEOUT) {
            // Printed even with no log, since no entry or code is left to tell the program.
            Err(loss @ (Error::TimedOut(_) | Error::Undelivered { .. })) => settings::print(loss),
            outcome => outcome?,
        }
        if settings::prints_statistics() {
            let Statistics { messages_sent, bytes_sent, messages_received, bytes_received, .. } =
                inner.statistics()?;
            settings::print(format_args!(
                "{} sent {messages_sent} messages ({bytes_sent} bytes), received {messages_received} ({bytes_received} bytes)",
                inner.address()
            ));
        }
        bindings.events.as_ref().map_or(Ok(()), |events| events.forget(self.fid()))
    }
}
