//! librdmacm.

use std::ffi::{c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;

use super::verbs::devices;
use super::{File, ask, boxed, profile, status};
use crate::abi::*;
use crate::call::{Answer, Call, Event, Handle, IdCall, Place};
use crate::host::Card;

#[repr(C)]
struct Channel {
    public: EventChannel,
    file: File,
}

#[derive(Default)]
#[repr(C)]
struct OwnId {
    public: Id,
    handle: Handle,
}

impl OwnId {
    fn ask(&self, call: IdCall) -> Answer {
        ask(Call::Id(self.handle, call))
    }

    fn attach(&mut self, card: Card) {
        // A context starts with its device, and no more of it is read.
        (self.public.verbs, self.public.port_num) =
            (ptr::from_ref(&devices()[card.0]).cast_mut().cast(), 1);
    }
}

unsafe fn place(address: *const libc::sockaddr) -> Place {
    let (mut cards, profile) = (Card::BOTH.into_iter(), profile());
    if (*address).sa_family == AF_IB {
        let GidAddress { sib_pkey, sib_addr, sib_sid, sib_sid_mask, .. } =
            address.cast::<GidAddress>().read_unaligned();
        let service = u64::from_be(sib_sid & sib_sid_mask);
        let native = Some((u16::from_be(sib_pkey), service >> 16));
        return Place {
            card: cards.find(|card| card.gid(profile) == sib_addr),
            port: service as u16,
            native,
        };
    }
    let libc::sockaddr_in { sin_family, sin_port, sin_addr, .. } =
        address.cast::<libc::sockaddr_in>().read_unaligned();
    let is_known = profile.has_ip && c_int::from(sin_family) == libc::AF_INET;
    let card = cards.find(|card| is_known && card.ip().to_bits() == u32::from_be(sin_addr.s_addr));
    Place { card, port: u16::from_be(sin_port), native: None }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_event_channel() -> *mut Channel {
    boxed(
        File::open()
            .map(|file| Channel { public: EventChannel { fd: file.socket.as_raw_fd() }, file }),
    )
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_event_channel(_: Box<Channel>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_create_id(
    channel: &Channel,
    out: *mut *mut OwnId,
    context: *mut c_void,
    space: u32,
) -> c_int {
    let id =
        boxed(Ok(OwnId { public: Id { context, ps: space, ..Default::default() }, handle: 0 }));
    *out = id;
    let handle =
        ask(Call::CreateId { file: channel.file.handle, own: id.expose_provenance(), space });
    status(handle.map(|handle| (*id).handle = handle).inspect_err(|_| drop(Box::from_raw(id))))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_id(id: Box<OwnId>) -> c_int {
    status(id.ask(IdCall::Destroy))
}

/// The model always lets an address be used again.
#[unsafe(no_mangle)]
extern "C" fn rdma_set_option(_: &OwnId, _: c_int, _: c_int, _: *const c_void, _: usize) -> c_int {
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_bind_addr(id: &mut OwnId, address: *const libc::sockaddr) -> c_int {
    let place = place(address);
    status(id.ask(IdCall::Bind(place)).map(|port| {
        let source = &raw mut id.public.source;
        match place.native {
            Some((_, space)) => {
                (*source.cast::<GidAddress>()).sib_sid = (space << 16 | port as u64).to_be()
            }
            None => (*source.cast::<libc::sockaddr_in>()).sin_port = (port as u16).to_be(),
        }
        place.card.map(|card| id.attach(card))
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: &OwnId, backlog: c_int) -> c_int {
    status(id.ask(IdCall::Listen(backlog)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_resolve_addr(
    id: &OwnId,
    from: *const libc::sockaddr,
    to: *const libc::sockaddr,
    _: c_int,
) -> c_int {
    status(id.ask(IdCall::ResolveAddress { from: place(from), to: place(to) }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(id: &OwnId, _: c_int) -> c_int {
    status(id.ask(IdCall::ResolveRoute))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_connect(id: &OwnId, parameters: *const ConnParam) -> c_int {
    status(id.ask(IdCall::Connect(parameters.expose_provenance())))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_accept(id: &OwnId, parameters: *const ConnParam) -> c_int {
    status(id.ask(IdCall::Accept(parameters.expose_provenance())))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_reject(id: &OwnId, data: *const u8, len: u8) -> c_int {
    status(id.ask(IdCall::Reject { data: data.expose_provenance(), len }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: &OwnId) -> c_int {
    status(id.ask(IdCall::Establish))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_init_qp_attr(
    id: &OwnId,
    attributes: *mut QpAttr,
    out: *mut c_int,
) -> c_int {
    status(
        id.ask(IdCall::PairAttributes(attributes.expose_provenance()))
            .map(|mask| *out = mask as c_int),
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_get_cm_event(channel: &Channel, out: *mut *mut Event) -> c_int {
    status(channel.file.take_byte().and_then(|()| {
        let (event, spare) = (boxed(Ok(std::mem::zeroed::<Event>())), boxed(Ok(OwnId::default())));
        let call = Call::NextEvent {
            file: channel.file.handle,
            event: event.expose_provenance(),
            spare: spare.expose_provenance(),
        };
        let answer = ask(call);
        if (*event).public.id == spare.cast() {
            (*spare).public.context =
                (*ptr::with_exposed_provenance::<Id>((*event).listener)).context;
            (*spare).handle = (*event).handle;
            (*spare).attach((*event).card);
        } else {
            drop(Box::from_raw(spare));
        }
        ((*event).public.private_data, *out) = ((&raw const (*event).data).cast(), event);
        answer.inspect_err(|_| drop(Box::from_raw(event)))
    }))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_ack_cm_event(_: Box<Event>) -> c_int {
    0
}
