//! Reads and writes.

use super::Parts;
use super::messages::data_if_flagged;
use super::object::Handle;
use super::pointers::{array, given};
use crate::abi::{Flags, IoVec, Opaque, PeerIndex, RmaMsg};
use crate::code::{Code, Result, require};
use crate::discovery::IOV_LIMIT;
use crate::objects::Call::{Flagged, Inject, Plain};
use crate::objects::{Endpoint, Place, Target};

type Ep = Handle<Endpoint>;

/// # Safety
/// The arrays of `msg` are valid, and its buffers as [`Parts::one`] requires.
unsafe fn unpack(msg: &RmaMsg) -> Result<(Parts<'_>, Place<'_>)> {
    require(
        (1..=IOV_LIMIT).contains(&msg.rma_iov_count),
        Code::EINVAL,
        "an RMA has from 1 to rma_iov_limit remote ranges",
    )?;
    // SAFETY: the caller vouches for them.
    let (parts, ranges) = unsafe {
        (Parts::many(msg.msg_iov, msg.iov_count)?, array(msg.rma_iov, msg.rma_iov_count)?)
    };
    let room = ranges.iter().fold(0, |sum: usize, range| sum.saturating_add(range.len));
    require(parts.len() <= room, Code::EINVAL, "the buffers are longer than the remote ranges")?;
    let place = match ranges {
        [one] => Place::One(Target { peer: msg.addr, address: one.addr, key: one.key }),
        _ => Place::Many(msg.addr, ranges),
    };
    Ok((parts, place))
}

#[inline(always)]
fn at(peer: PeerIndex, address: u64, key: u64) -> Place<'static> {
    Place::One(Target { peer, address, key })
}

table! { fi_ops_rma {
    fn read(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, peer: PeerIndex, address: u64, key: u64,
        context: Opaque,
    ) -> isize {
        ep.read(Parts::one(buf, len)?, at(peer, address, key), Plain(context))
    }
    fn readv(
        ep: Ep, iov: *const IoVec, _: Opaque, count: usize, peer: PeerIndex, address: u64, key: u64,
        context: Opaque,
    ) -> isize {
        ep.read(Parts::many(iov, count)?, at(peer, address, key), Plain(context))
    }
    fn readmsg(ep: Ep, msg: Option<&RmaMsg>, flags: Flags) -> isize {
        let msg = given(msg)?;
        let (parts, place) = unpack(msg)?;
        ep.read(parts, place, Flagged(msg.context, flags))
    }
    fn write(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, peer: PeerIndex, address: u64, key: u64,
        context: Opaque,
    ) -> isize {
        ep.write(Parts::one(buf, len)?, at(peer, address, key), None, Plain(context))
    }
    fn writev(
        ep: Ep, iov: *const IoVec, _: Opaque, count: usize, peer: PeerIndex, address: u64, key: u64,
        context: Opaque,
    ) -> isize {
        ep.write(Parts::many(iov, count)?, at(peer, address, key), None, Plain(context))
    }
    fn writemsg(ep: Ep, msg: Option<&RmaMsg>, flags: Flags) -> isize {
        let msg = given(msg)?;
        let (parts, place) = unpack(msg)?;
        ep.write(parts, place, data_if_flagged(msg.data, flags), Flagged(msg.context, flags))
    }
    fn inject(ep: Ep, buf: *mut u8, len: usize, peer: PeerIndex, address: u64, key: u64) -> isize {
        ep.write(Parts::one(buf, len)?, at(peer, address, key), None, Inject)
    }
    fn writedata(
        ep: Ep, buf: *mut u8, len: usize, _: Opaque, data: u64, peer: PeerIndex, address: u64,
        key: u64, context: Opaque,
    ) -> isize {
        ep.write(Parts::one(buf, len)?, at(peer, address, key), Some(data), Plain(context))
    }
    fn injectdata(
        ep: Ep, buf: *mut u8, len: usize, data: u64, peer: PeerIndex, address: u64, key: u64,
    ) -> isize {
        ep.write(Parts::one(buf, len)?, at(peer, address, key), Some(data), Inject)
    }
}}
