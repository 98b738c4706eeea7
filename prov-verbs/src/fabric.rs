//! What both transports need: a device's queue and events, listeners, and addresses.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rustix::event::epoll;
use selvedge_core::provider::{OsContext, random_u64};
use selvedge_core::{Address, Cause, CauseKind, Error, Result};
use selvedge_engine::PortId;
use selvedge_engine::cause::ENDED;
use selvedge_engine::poller::Key;
use selvedge_engine::poller::Poller;
use slab::Slab;

use crate::outbox::Staging;
use crate::packets::Packets;
use crate::ports::ActivePort;
use crate::sys::{
    Chain, CmChannel, CmEvent, CmId, Completions, Device, Mailbox, Network, Polled, QueuePair,
    Service, Upset, WorkCompletion,
};

const PORT_DOWN: Cause = Cause::fixed(CauseKind::Unreachable, "the port here went down");
/// A kernel refuses alike when its listener has just closed, is on another of its addresses, or has
/// a full backlog.
pub(crate) const REFUSED: Cause =
    Cause::fixed(CauseKind::Absent, "nothing listens there, or too many peers wait for it");

const REMOVED: Cause = Cause::fixed(CauseKind::Local, "the device here was removed");
const ADDRESS_LOST: Cause =
    Cause::fixed(CauseKind::Unreachable, "the port here lost its IP address");

/// On iWARP a listener also needs the TCP port of its number, which the connection manager does not look at.
const FRESH_PORT_TRIES: usize = 16;
const POLL_BATCH: usize = 16;

/// A fault on this side, as the cause of a link's end.
pub(crate) fn local(error: Error) -> Cause {
    Cause::new(CauseKind::Local, error)
}

/// Whose connection id an event is for.
#[derive(Clone, Copy)]
pub(crate) enum Label {
    Door(usize),
    Link(usize),
    Inquiry(usize),
    Closing(usize),
}

impl From<Label> for usize {
    fn from(label: Label) -> Self {
        match label {
            Label::Door(index) => index << 2,
            Label::Link(index) => index << 2 | 1,
            Label::Inquiry(index) => index << 2 | 2,
            Label::Closing(index) => index << 2 | 3,
        }
    }
}

impl From<usize> for Label {
    fn from(word: usize) -> Self {
        match word & 3 {
            0 => Self::Door(word >> 2),
            1 => Self::Link(word >> 2),
            2 => Self::Inquiry(word >> 2),
            _ => Self::Closing(word >> 2),
        }
    }
}

/// Empties a device's cache once its last transport has gone. Else a buffer would keep the device open.
struct CacheFlush(Arc<Device>);

impl Drop for CacheFlush {
    fn drop(&mut self) {
        while self.0.mailboxes.count() == 0 && self.0.cache.evict() {}
    }
}

pub(crate) struct Fabric {
    pub active: ActivePort,
    pub completions: Arc<Completions>,
    /// EFA has no connection manager.
    channel: Option<Arc<CmChannel>>,
    pub staging: Staging,
    /// Each bound port's listener and number.
    pub doors: Slab<(Option<CmId>, u16)>,
    /// Completions that have yet to be handled.
    pub polled: Polled,
    pub scheme: String,
    service: Service,
    poller: Poller,
    is_notifying: bool,
    mailbox: Arc<Mailbox>,
    /// Declared after the mailbox.
    _flush: CacheFlush,
    upsets: Vec<(Option<u32>, Cause)>,
    is_removed: bool,
}

impl Fabric {
    pub fn new(scheme: &str, active: ActivePort, service: Service, entries: usize) -> Result<Self> {
        let completions = Completions::new(&active.device, entries)?;
        let channel = (active.port.network != Network::Efa)
            .then(|| CmChannel::new(active.naming))
            .transpose()?;
        let (poller, mailbox) = (Poller::new()?, active.device.mailboxes.open()?);
        let fds = [completions.fd(), active.device.events_fd(), mailbox.fd()];
        for fd in fds.into_iter().chain(channel.as_deref().map(CmChannel::fd)) {
            poller.watch(Key(0, 0), fd, epoll::EventFlags::IN)?;
        }
        let staging = Staging { chain: Chain::new(), packets: Packets::new(&active.device)? };
        let (doors, polled, scheme) = (Slab::new(), Polled::default(), scheme.to_owned());
        let _flush = CacheFlush(active.device.clone());
        Ok(Self {
            active,
            completions,
            channel,
            staging,
            doors,
            polled,
            scheme,
            service,
            poller,
            is_notifying: false,
            mailbox,
            _flush,
            upsets: Vec::new(),
            is_removed: false,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }

    pub fn parse(&self, address: &Address) -> Result<SocketAddr> {
        let parsed = address.location().parse().ok().filter(|_| address.scheme() == self.scheme);
        parsed.ok_or_else(|| {
            Error::bad_address(
                address.as_str(),
                format!("this domain takes {}://IP:PORT", self.scheme),
            )
        })
    }

    pub fn resolve(&self, address: &Address) -> Result<Address> {
        Address::new(&self.scheme, self.parse(address)?)
    }

    pub fn anonymous(&self) -> Result<Address> {
        Address::new(&self.scheme, format_args!("{}/{:x}", self.active.ip, random_u64()?))
    }

    fn id(&self, label: Label) -> Result<CmId> {
        let channel =
            self.channel.as_ref().ok_or(Error::unsupported("the connection manager on EFA"))?;
        channel.id(self.service, label.into())
    }

    /// The place that a bind asks for, which must be on this port.
    pub fn wanted(&self, address: Option<&Address>) -> Result<SocketAddr> {
        let ip = self.active.ip;
        match address {
            Some(address) if self.parse(address)?.ip() != ip => Err(Error::bad_address(
                address.as_str(),
                format!("domain {} is at {ip}", self.active.name),
            )),
            _ => address.map_or(Ok(SocketAddr::new(ip, 0)), |address| self.parse(address)),
        }
    }

    pub fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        let (wanted, named) =
            (self.wanted(address)?, |place: SocketAddr| Address::new(&self.scheme, place));
        let label = Label::Door(self.doors.vacant_key());
        for _ in 0..if wanted.port() == 0 { FRESH_PORT_TRIES } else { 1 } {
            let id = self.id(label)?;
            let bound = match id
                .allow_reuse()
                .and_then(|()| id.bind(wanted))
                .and_then(|bound| id.listen(i32::MAX).map(|()| bound))
            {
                Err(error) if error.raw_os_error() == Some(libc::EADDRINUSE) => continue,
                bound => bound.os(format_args!("listen on {wanted}"))?,
            };
            let address = named(bound)?;
            return Ok((PortId(self.doors.insert((Some(id), bound.port()))), address));
        }
        Err(Error::AddressInUse(named(wanted)?))
    }

    /// Starts to look for the way to `to`.
    pub fn seek(&self, label: Label, to: SocketAddr) -> Result<CmId> {
        self.seek_from(0, label, to)
    }

    /// The same, from a port of the domain's address. Port 0 is any.
    pub fn seek_from(&self, port: u16, label: Label, to: SocketAddr) -> Result<CmId> {
        if self.is_removed {
            return Err(Error::invalid(format!(
                "{} was removed; open a new domain",
                self.active.name
            )));
        }
        self.active.check_kin(to.ip())?;
        let id = self.id(label)?;
        id.resolve_address(SocketAddr::new(self.active.ip, port), to)?;
        Ok(id)
    }

    /// An id that is bound to the domain's address, and so knows its port and partition.
    pub fn bound_id(&self) -> Result<CmId> {
        let id = self.id(Label::Door(0))?;
        id.bind(SocketAddr::new(self.active.ip, 0)).os(format_args!("bind {}", self.active.ip))?;
        Ok(id)
    }

    /// Adds a batch to `polled`, and returns whether there may be more.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.completions.poll(&mut self.polled, POLL_BATCH) == POLL_BATCH
    }

    /// Polls until the device's queue is empty.
    pub fn drain(&mut self) {
        while self.poll() {}
    }

    /// Makes the next completion show on the fd. Returns whether any is here already.
    pub fn arm(&mut self) -> bool {
        if !std::mem::replace(&mut self.is_notifying, true) {
            self.completions.notify();
            self.drain();
        }
        !self.polled.is_empty() || !self.upsets.is_empty()
    }

    /// Clears the queue's fd, and returns what has broken: one queue pair, or with `None`, all.
    pub fn take_upsets(&mut self) -> Vec<(Option<u32>, Cause)> {
        self.is_notifying &= !self.completions.take_notices();
        self.collect_upsets();
        std::mem::take(&mut self.upsets)
    }

    /// The connection manager's next event. A device's removal counts as an upset too.
    pub fn next_event(&mut self) -> Option<(Label, CmEvent)> {
        let (label, event) = self.channel.as_ref()?.next_event()?;
        if let CmEvent::DeviceRemoved = event {
            self.note_removal();
            return Some((label.into(), CmEvent::Ended(REMOVED)));
        }
        Some((label.into(), event))
    }

    pub fn has_upsets(&self) -> bool {
        !self.upsets.is_empty()
    }

    /// The device's fds stay readable from now on, and would keep a sleeper awake.
    fn note_removal(&mut self) {
        if !std::mem::replace(&mut self.is_removed, true) {
            for fd in [self.completions.fd(), self.active.device.events_fd(), self.mailbox.fd()] {
                self.poller.forget(fd);
            }
            self.upsets.push((None, REMOVED));
        }
    }

    /// The cause of a failed request, which can come before the event that says that the port is down.
    #[cold]
    pub fn blame(&self, failed: &WorkCompletion) -> Cause {
        let port = self.active.device.port(self.active.port.number);
        match self.active.port.network {
            _ if port.is_ok_and(|port| !port.is_active) => PORT_DOWN,
            // There a pair is flushed as soon as its TCP connection ends.
            Network::Iwarp if failed.was_flushed() => ENDED,
            _ => failed.cause(),
        }
    }

    /// The same, for a post that the driver has refused.
    #[cold]
    pub fn blame_post(&self, error: Error) -> Cause {
        match error {
            // From siw and from cxgb4, once the connection has ended.
            Error::Os { errno: libc::ENOTCONN | libc::EINVAL, .. }
                if self.active.port.network == Network::Iwarp =>
            {
                ENDED
            }
            other => local(other),
        }
    }

    fn collect_upsets(&mut self) {
        for upset in self.mailbox.collect(&self.active.device) {
            match upset {
                Upset::Device(cause) => self.upsets.push((None, cause.into())),
                Upset::PortDown(port) if port == self.active.port.number => {
                    self.upsets.push((None, PORT_DOWN))
                }
                Upset::Addresses(port)
                    if port == self.active.port.number && self.active.has_lost_address() =>
                {
                    self.upsets.push((None, ADDRESS_LOST))
                }
                Upset::PortDown(_) | Upset::Addresses(_) => {}
                Upset::Removed => self.note_removal(),
                Upset::QueuePair(number) => {
                    self.upsets.push((Some(number), "its queue pair failed".into()))
                }
            }
        }
    }

    /// Destroys a pair. Its last completions are marked as nobody's, since another pair may get its number.
    pub fn retire(&mut self, pair: QueuePair) {
        let number = pair.number;
        pair.halt();
        drop(pair);
        self.drain();
        self.polled
            .iter_mut()
            .filter(|done| done.qp_num == number)
            .for_each(|done| done.qp_num = 0);
    }
}
