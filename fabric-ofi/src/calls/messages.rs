//! Untagged and tagged messages. Descriptors are ignored, since no buffer needs registering.

use super::Parts;
use super::object::Handle;
use super::pointers::given;
use crate::abi::{Flags, IoVec, Msg, Opaque, PeerIndex, TaggedMsg};
use crate::objects::Call::{Flagged, Inject, Plain};
use crate::objects::{Endpoint, Envelope};

type Ep = Handle<Endpoint>;

#[inline(always)]
pub fn data_if_flagged(data: u64, flags: Flags) -> Option<u64> {
    flags.contains(Flags::REMOTE_CQ_DATA).then_some(data)
}

table! { fi_ops_msg {
    fn recv(ep: Ep, buf: *mut u8, len: usize, _: Opaque, peer: PeerIndex, context: Opaque) -> isize {
        ep.recv(Parts::room(buf, len)?, Envelope::new(peer, None), Plain(context))
    }
    fn recvv(
        ep: Ep, iov: *const IoVec, _: Opaque, count: usize, peer: PeerIndex, context: Opaque,
    ) -> isize {
        ep.recv(Parts::many(iov, count)?, Envelope::new(peer, None), Plain(context))
    }
    fn recvmsg(ep: Ep, msg: Option<&Msg>, flags: Flags) -> isize {
        let &Msg { msg_iov, iov_count, addr, context, .. } = given(msg)?;
        ep.recv(Parts::many(msg_iov, iov_count)?, Envelope::new(addr, None), Flagged(context, flags))
    }
    fn send(ep: Ep, buf: *mut u8, len: usize, _: Opaque, peer: PeerIndex, context: Opaque) -> isize {
        ep.send(Parts::one(buf, len)?, Envelope::new(peer, None), Plain(context))
    }
    fn sendv(
        ep: Ep, iov: *const IoVec, _: Opaque, count: usize, peer: PeerIndex, context: Opaque,
    ) -> isize {
        ep.send(Parts::many(iov, count)?, Envelope::new(peer, None), Plain(context))
    }
    fn sendmsg(ep: Ep, msg: Option<&Msg>, flags: Flags) -> isize {
        let &Msg { msg_iov, iov_count, addr, context, data, .. } = given(msg)?;
        let envelope = Envelope::new(addr, None).with(data_if_flagged(data, flags));
        ep.send(Parts::many(msg_iov, iov_count)?, envelope, Flagged(context, flags))
    }
    fn inject(ep: Ep, buf: *mut u8, len: usize, peer: PeerIndex) -> isize {
        ep.send(Parts::one(buf, len)?, Envelope::new(peer, None), Inject)
    }
    fn senddata(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, data: u64, peer: PeerIndex, context: Opaque,
    ) -> isize {
        ep.send(Parts::one(buf, len)?, Envelope::new(peer, None).with(Some(data)), Plain(context))
    }
    fn injectdata(ep: Ep, buf: *mut u8, len: usize, data: u64, peer: PeerIndex) -> isize {
        ep.send(Parts::one(buf, len)?, Envelope::new(peer, None).with(Some(data)), Inject)
    }
}}

table! { fi_ops_tagged {
    fn recv(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, peer: PeerIndex, tag: u64, ignore: u64,
        context: Opaque,
    ) -> isize {
        let envelope = Envelope::new(peer, Some(tag)).ignoring(ignore);
        ep.recv(Parts::room(buf, len)?, envelope, Plain(context))
    }
    fn recvv(
        ep: Ep, iov: *const IoVec, _: Opaque, count: usize, peer: PeerIndex, tag: u64, ignore: u64,
        context: Opaque,
    ) -> isize {
        let envelope = Envelope::new(peer, Some(tag)).ignoring(ignore);
        ep.recv(Parts::many(iov, count)?, envelope, Plain(context))
    }
    fn recvmsg(ep: Ep, msg: Option<&TaggedMsg>, flags: Flags) -> isize {
        let &TaggedMsg { msg_iov, iov_count, addr, tag, ignore, context, .. } = given(msg)?;
        // A peek or a discard has no buffer, and its array may be anything.
        let count = if flags.intersects(Flags::PEEK | Flags::DISCARD) { 0 } else { iov_count };
        let envelope = Envelope::new(addr, Some(tag)).ignoring(ignore);
        ep.recv(Parts::many(msg_iov, count)?, envelope, Flagged(context, flags))
    }
    fn send(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, peer: PeerIndex, tag: u64, context: Opaque,
    ) -> isize {
        ep.send(Parts::one(buf, len)?, Envelope::new(peer, Some(tag)), Plain(context))
    }
    fn sendv(
        ep: Ep, iov: *const IoVec, _: Opaque, count: usize, peer: PeerIndex, tag: u64,
        context: Opaque,
    ) -> isize {
        ep.send(Parts::many(iov, count)?, Envelope::new(peer, Some(tag)), Plain(context))
    }
    fn sendmsg(ep: Ep, msg: Option<&TaggedMsg>, flags: Flags) -> isize {
        let &TaggedMsg { msg_iov, iov_count, addr, tag, context, data, .. } = given(msg)?;
        let envelope = Envelope::new(addr, Some(tag)).with(data_if_flagged(data, flags));
        ep.send(Parts::many(msg_iov, iov_count)?, envelope, Flagged(context, flags))
    }
    fn inject(ep: Ep, buf: *mut u8, len: usize, peer: PeerIndex, tag: u64) -> isize {
        ep.send(Parts::one(buf, len)?, Envelope::new(peer, Some(tag)), Inject)
    }
    fn senddata(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, data: u64, peer: PeerIndex, tag: u64,
        context: Opaque,
    ) -> isize {
        let envelope = Envelope::new(peer, Some(tag)).with(Some(data));
        ep.send(Parts::one(buf, len)?, envelope, Plain(context))
    }
    fn injectdata(ep: Ep, buf: *mut u8, len: usize, data: u64, peer: PeerIndex, tag: u64) -> isize {
        ep.send(Parts::one(buf, len)?, Envelope::new(peer, Some(tag)).with(Some(data)), Inject)
    }
}}
