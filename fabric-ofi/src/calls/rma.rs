//! Reads and writes.

use super::Parts;
use super::messages::data_if_flagged;
use super::object::Handle;
use super::pointers::{array, given};
use crate::abi::{Flags, IoVec, Opaque, PeerIndex, RmaMsg};
use crate::code::{Code, Result, require};
use crate::objects::Call::{Flagged, Inject, Plain};
use crate::objects::{Endpoint, Target};

type Ep = Handle<Endpoint>;

/// # Safety
/// The arrays of `msg` are valid, and its buffers as [`Parts::one`] requires.
unsafe fn unpack(msg: &RmaMsg) -> Result<(Parts<'_>, Target)> {
    require(msg.rma_iov_count == 1, Code::EINVAL, "an RMA has one remote range")?;
    // SAFETY: the caller vouches for them.
    let (parts, remote) =
        unsafe { (Parts::many(msg.msg_iov, msg.iov_count)?, array(msg.rma_iov, 1)?[0]) };
    require(
        parts.len() <= remote.len,
        Code::EINVAL,
        "the buffers are longer than the remote range",
    )?;
    Ok((parts, Target { peer: msg.addr, address: remote.addr, key: remote.key }))
}

table! { fi_ops_rma {
    fn read(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, peer: PeerIndex, address: u64, key: u64,
        context: Opaque,
    ) -> isize {
        ep.read(Parts::one(buf, len)?, Target { peer, address, key }, Plain(context))
    }
    fn readv(
        ep: Ep, iov: *const IoVec, _: Opaque, count: usize, peer: PeerIndex, address: u64, key: u64,
        context: Opaque,
    ) -> isize {
        ep.read(Parts::many(iov, count)?, Target { peer, address, key }, Plain(context))
    }
    fn readmsg(ep: Ep, msg: Option<&RmaMsg>, flags: Flags) -> isize {
        let msg = given(msg)?;
        let (parts, target) = unpack(msg)?;
        ep.read(parts, target, Flagged(msg.context, flags))
    }
    fn write(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, peer: PeerIndex, address: u64, key: u64,
        context: Opaque,
    ) -> isize {
        ep.write(Parts::one(buf, len)?, Target { peer, address, key }, None, Plain(context))
    }
    fn writev(
        ep: Ep, iov: *const IoVec, _: Opaque, count: usize, peer: PeerIndex, address: u64, key: u64,
        context: Opaque,
    ) -> isize {
        ep.write(Parts::many(iov, count)?, Target { peer, address, key }, None, Plain(context))
    }
    fn writemsg(ep: Ep, msg: Option<&RmaMsg>, flags: Flags) -> isize {
        let msg = given(msg)?;
        let (parts, target) = unpack(msg)?;
        ep.write(parts, target, data_if_flagged(msg.data, flags), Flagged(msg.context, flags))
    }
    fn inject(ep: Ep, buf: *mut u8, len: usize, peer: PeerIndex, address: u64, key: u64) -> isize {
        ep.write(Parts::one(buf, len)?, Target { peer, address, key }, None, Inject)
    }
    fn writedata(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, data: u64, peer: PeerIndex, address: u64,
        key: u64, context: Opaque,
    ) -> isize {
        ep.write(Parts::one(buf, len)?, Target { peer, address, key }, Some(data), Plain(context))
    }
    fn injectdata(
        ep: Ep, buf: *mut u8, len: usize, data: u64, peer: PeerIndex, address: u64, key: u64,
    ) -> isize {
        ep.write(Parts::one(buf, len)?, Target { peer, address, key }, Some(data), Inject)
    }
}}
