//! The connection manager: IP addresses to paths, and connections along them.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{io, ptr, slice};

use selvedge_core::provider::{OsContext, Uninherited};
use selvedge_core::{Cause, CauseKind, Result};
use selvedge_engine::cause::{ABSENT, ENDED};
use socket2::SockAddr;

use super::abi::*;
use super::device::name_of;
use super::library::{Functions, done, functions, made};
use super::pair::RETRIES;

const RESOLVE_MILLISECONDS: i32 = 4000;
/// How a listener's refusal shows, for a connection and for a lookup: `IB_CM_REJ_CONSUMER_DEFINED`
/// and `IB_SIDR_REJECT`, which only the kernel's headers declare.
const CONNECTION_REFUSED: i32 = 28;
const LOOKUP_REFUSED: i32 = 2;

const UNANSWERED: Cause = Cause::fixed(CauseKind::Unreachable, "it did not answer");

#[derive(Clone, Copy)]
pub(crate) enum Service {
    Connections,
    /// A request only looks up the listener's datagram queue pair.
    Datagrams,
}

impl Service {
    fn port_space(self) -> u32 {
        match self {
            Self::Connections => RDMA_PS_TCP,
            Self::Datagrams => RDMA_PS_UDP,
        }
    }
}

/// What the 16 or 4 bytes of an address are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Naming {
    Ip,
    /// A GID, on a port that has no IP address. `partition` is a P_Key.
    Gid {
        partition: u16,
    },
}

pub(crate) enum CmEvent {
    AddressResolved,
    RouteResolved,
    /// Comes with the label of the listener.
    Request {
        id: CmId,
        data: Vec<u8>,
    },
    /// A connection's answer. Connect the queue pair, then call [`CmId::establish`].
    Response {
        data: Vec<u8>,
    },
    /// For a datagram lookup, the fields are the answer. On iWARP the data is, and there is no `Response`.
    Established {
        path: AhAttr,
        queue_pair: u32,
        data: Vec<u8>,
    },
    /// Something listens there, and said no. `data` is from [`CmId::reject`], or else zeroes.
    Refused {
        data: Vec<u8>,
    },
    Ended(Cause),
    DeviceRemoved,
    Other,
}

pub(crate) struct CmChannel {
    naming: Naming,
    call: &'static Functions,
    channel: *mut EventChannel,
    uninherited: Option<Uninherited<BorrowedFd<'static>>>,
}

// SAFETY: librdmacm is thread-safe, and its objects belong to no thread.
unsafe impl Send for CmChannel {}
// SAFETY: as above.
unsafe impl Sync for CmChannel {}

impl CmChannel {
    pub fn new(naming: Naming) -> Result<Arc<Self>> {
        let (call, action) = (functions()?, "open the RDMA connection manager (module rdma_ucm)");
        // SAFETY: the call has no requirements.
        let channel = made(unsafe { (call.rdma_create_event_channel)() }).os(action)?;
        let mut this = Self { naming, call, channel, uninherited: None };
        // SAFETY: the borrow is dropped before the channel is destroyed.
        this.uninherited = Some(Uninherited::new(unsafe { BorrowedFd::borrow_raw(this.raw_fd()) }));
        rustix::io::ioctl_fionbio(this.fd(), true).os(action)?;
        Ok(Arc::new(this))
    }

    /// Between GIDs, a request's first two bytes are still read as the versions of the header that IP addresses come in.
    fn request_lead(&self) -> &'static [u8] {
        if self.naming == Naming::Ip { &[] } else { &[0, 0] }
    }

    fn raw_fd(&self) -> i32 {
        // SAFETY: the channel is alive.
        unsafe { (*self.channel).fd }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the fd is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw(self.raw_fd()) }
    }

    /// A new id, whose events come with `label`.
    pub fn id(self: &Arc<Self>, service: Service, label: usize) -> Result<CmId> {
        let (mut id, space) = (ptr::null_mut(), service.port_space());
        // SAFETY: the channel is alive, and the id keeps it so.
        done(unsafe {
            (self.call.rdma_create_id)(
                self.channel,
                &mut id,
                ptr::without_provenance_mut(label),
                space,
            )
        })
        .os("make a connection id")?;
        Ok(CmId { id, channel: self.clone() })
    }

    /// The next event, with the label of its id.
    pub fn next_event(self: &Arc<Self>) -> Option<(usize, CmEvent)> {
        let mut raw = ptr::null_mut();
        // SAFETY: the event and what it points to live until it is acknowledged, after the copies.
        unsafe {
            done((self.call.rdma_get_cm_event)(self.channel, &mut raw)).ok()?;
            let event = *raw;
            let data = || match event.private_data.is_null() {
                true => Vec::new(),
                false => slice::from_raw_parts(event.private_data, event.private_data_len.into())
                    .to_vec(),
            };
            let ended = |kind, text| CmEvent::Ended(Cause::fixed(kind, text));
            let translated = match event.event {
                RDMA_CM_EVENT_ADDR_RESOLVED => CmEvent::AddressResolved,
                RDMA_CM_EVENT_ROUTE_RESOLVED => CmEvent::RouteResolved,
                RDMA_CM_EVENT_CONNECT_REQUEST => CmEvent::Request {
                    id: CmId { id: event.id, channel: self.clone() },
                    data: data().into_iter().skip(self.request_lead().len()).collect(),
                },
                RDMA_CM_EVENT_CONNECT_RESPONSE => CmEvent::Response { data: data() },
                RDMA_CM_EVENT_ESTABLISHED => CmEvent::Established {
                    path: event.ah_attr,
                    queue_pair: event.qp_num,
                    data: data(),
                },
                RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => {
                    ended(CauseKind::Unreachable, "no RDMA route leads there from this domain")
                }
                RDMA_CM_EVENT_UNREACHABLE if event.status == -libc::ETIMEDOUT => {
                    CmEvent::Ended(UNANSWERED)
                }
                // On iWARP the status is an error number, and only the data tells a refusal from an absence.
                RDMA_CM_EVENT_REJECTED
                    if event.status == CONNECTION_REFUSED
                        || event.status < 0 && !data().is_empty() =>
                {
                    CmEvent::Refused { data: data() }
                }
                RDMA_CM_EVENT_UNREACHABLE if event.status == LOOKUP_REFUSED => {
                    CmEvent::Refused { data: data() }
                }
                RDMA_CM_EVENT_UNREACHABLE | RDMA_CM_EVENT_REJECTED => CmEvent::Ended(ABSENT),
                RDMA_CM_EVENT_CONNECT_ERROR
                    if matches!(-event.status, libc::EHOSTUNREACH | libc::ENETUNREACH) =>
                {
                    CmEvent::Ended(UNANSWERED)
                }
                RDMA_CM_EVENT_CONNECT_ERROR => {
                    ended(CauseKind::Other, "the connection could not be set up")
                }
                RDMA_CM_EVENT_DISCONNECTED => CmEvent::Ended(ENDED),
                RDMA_CM_EVENT_DEVICE_REMOVAL => CmEvent::DeviceRemoved,
                _ => CmEvent::Other,
            };
            let label = (*event.id).context.addr();
            (self.call.rdma_ack_cm_event)(raw);
            Some((label, translated))
        }
    }
}

impl Drop for CmChannel {
    fn drop(&mut self) {
        self.uninherited = None;
        // SAFETY: its ids hold it alive, so none is left.
        unsafe { (self.call.rdma_destroy_event_channel)(self.channel) };
    }
}

/// A listener, or one end of a connection. Dropping it rejects or disconnects.
pub(crate) struct CmId {
    id: *mut Id,
    channel: Arc<CmChannel>,
}

// SAFETY: as for `CmChannel`.
unsafe impl Send for CmId {}

/// Calls a function of librdmacm on an id.
macro_rules! call {
    ($id:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the id is alive, and the other arguments are locals that outlive the call.
        done(unsafe { ($id.channel.call.$function)($id.id, $($argument),*) })
    };
}

impl CmId {
    pub fn relabel(&mut self, label: usize) {
        // SAFETY: the field is the program's own, and the id is alive.
        unsafe { (*self.id).context = ptr::without_provenance_mut(label) };
    }

    /// An address as the kernel takes it. A GID goes with a service id, which is the port space and the port.
    fn raw(&self, address: SocketAddr) -> libc::sockaddr_storage {
        // SAFETY: the id is alive, and the storage is made to hold any kind of address.
        unsafe {
            let mut raw: libc::sockaddr_storage = std::mem::zeroed();
            if let (Naming::Gid { partition }, IpAddr::V6(gid)) =
                (self.channel.naming, address.ip())
            {
                (&raw mut raw).cast::<GidAddress>().write(GidAddress {
                    sib_family: AF_IB,
                    sib_pkey: partition.to_be(),
                    sib_addr: gid.octets(),
                    sib_sid: (u64::from((*self.id).ps) << 16 | u64::from(address.port())).to_be(),
                    sib_sid_mask: u64::MAX,
                    ..Default::default()
                });
            } else {
                raw = *SockAddr::from(address).as_storage().view_as();
            }
            raw
        }
    }

    /// Binds, and returns the address with its port filled in.
    pub fn bind(&self, mut address: SocketAddr) -> io::Result<SocketAddr> {
        let raw = self.raw(address);
        call!(self.rdma_bind_addr((&raw const raw).cast()))?;
        // SAFETY: the id is alive, and its source is of the kind that was bound. IPv4 and IPv6 keep the port in one place.
        address.set_port(unsafe {
            let source = &raw const (*self.id).source;
            match self.channel.naming {
                Naming::Ip => u16::from_be((*source.cast::<libc::sockaddr_in>()).sin_port),
                Naming::Gid { .. } => u64::from_be((*source.cast::<GidAddress>()).sib_sid) as u16,
            }
        });
        Ok(address)
    }

    /// The device and port that it is bound to.
    pub fn port(&self) -> Option<(String, u8)> {
        // SAFETY: the id is alive, and a context starts with its device.
        unsafe {
            (!(*self.id).verbs.is_null()).then(|| (name_of(*(*self.id).verbs), (*self.id).port_num))
        }
    }

    /// Lets an address be bound while connections that it accepted live on.
    pub fn allow_reuse(&self) -> io::Result<()> {
        call!(self.rdma_set_option(RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, &1, size_of::<i32>()))
    }

    /// Past `backlog` unread requests, or its own limit, the kernel refuses them.
    pub fn listen(&self, backlog: i32) -> io::Result<()> {
        call!(self.rdma_listen(backlog))
    }

    pub fn resolve_address(&self, from: SocketAddr, to: SocketAddr) -> Result<()> {
        let [from, to] = [from, to].map(|address| self.raw(address));
        call!(self.rdma_resolve_addr(
            (&raw const from).cast(),
            (&raw const to).cast(),
            RESOLVE_MILLISECONDS
        ))
        .os("resolve an address")
    }

    pub fn resolve_route(&self) -> Result<()> {
        call!(self.rdma_resolve_route(RESOLVE_MILLISECONDS)).os("resolve a route")
    }

    /// `reads` is how many RDMA reads may be under way in each direction.
    fn parameters(qp_num: u32, reads: u8, data: &[u8]) -> ConnParam {
        ConnParam {
            private_data: if data.is_empty() { ptr::null() } else { data.as_ptr() },
            private_data_len: data.len() as u8,
            responder_resources: reads,
            initiator_depth: reads,
            retry_count: RETRIES,
            rnr_retry_count: RETRIES,
            qp_num,
            ..Default::default()
        }
    }

    /// The `siw` driver makes its TCP connection within this call, and so can fail it for the peer's sake.
    pub fn connect(&self, queue_pair: u32, reads: u8, data: &[u8]) -> Result<(), Cause> {
        let data = [self.channel.request_lead(), data].concat();
        call!(self.rdma_connect(&mut Self::parameters(queue_pair, reads, &data))).map_err(|error| {
            match error.raw_os_error() {
                Some(libc::ECONNREFUSED | libc::ECONNRESET) => ABSENT,
                Some(libc::EHOSTUNREACH | libc::ENETUNREACH | libc::ETIMEDOUT) => UNANSWERED,
                _ => Cause::new(CauseKind::Local, format_args!("could not connect: {error}")),
            }
        })
    }

    pub fn accept(&self, queue_pair: u32, reads: u8, data: &[u8]) -> Result<()> {
        call!(self.rdma_accept(&mut Self::parameters(queue_pair, reads, data))).os("accept a peer")
    }

    pub fn reject(&self, data: &[u8]) -> Result<()> {
        call!(self.rdma_reject(data.as_ptr(), data.len() as u8)).os("turn a peer away")
    }

    pub fn establish(&self) -> Result<()> {
        call!(self.rdma_establish()).os("finish connecting")
    }

    pub(super) fn pair_attributes(&self, qp_state: u32) -> Result<(QpAttr, i32)> {
        let (mut attributes, mut mask) = (QpAttr { qp_state, ..Default::default() }, 0);
        call!(self.rdma_init_qp_attr(&mut attributes, &mut mask)).os("get a connection's path")?;
        Ok((attributes, mask))
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        let _ = call!(self.rdma_destroy_id());
    }
}
