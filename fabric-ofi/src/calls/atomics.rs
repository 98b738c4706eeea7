//! Atomics, and the collectives that are not offered.

use std::ffi::c_int;

use selvedge::Buffer;

use super::object::Handle;
use super::pointers::{Out, array, given, store};
use super::{Parts, UNSUPPORTED};
use crate::abi::{AtomicMsg, Datatype, Elements, Flags, IoVec, Opaque, Operation, PeerIndex};
use crate::code::{Code, Result, require};
use crate::objects::Call::{self, Flagged, Inject, Plain};
use crate::objects::{AtomicKind, Endpoint, Target, Update};

type Ep = Handle<Endpoint>;

/// The caller's arrays: operands, then for a fetch results, then for a swap values to compare with.
enum Arrays<'a> {
    Plain(&'a [Elements]),
    Fetch(&'a [Elements], &'a [Elements]),
    Compare(&'a [Elements], &'a [Elements], &'a [Elements]),
}

/// # Safety
/// The operands and values are valid now, and the results until the operation has ended.
unsafe fn post(
    ep: &Endpoint,
    arrays: Arrays<'_>,
    (datatype, op): (Datatype, Operation),
    to: Target,
    call: Call,
) -> Result<()> {
    let (kind, operands, result, compare) = match arrays {
        Arrays::Plain(operands) => (AtomicKind::Plain, operands, None, None),
        Arrays::Fetch(operands, result) => (AtomicKind::Fetch, operands, Some(result), None),
        Arrays::Compare(operands, result, compare) => {
            (AtomicKind::Compare, operands, Some(result), Some(compare))
        }
    };
    let update = Update::new(kind, datatype, op)?;
    let buffer = |runs: &[Elements]| -> Result<Buffer> {
        let in_bytes = |run: &Elements| IoVec {
            iov_base: run.addr,
            iov_len: run.count.saturating_mul(update.element_size()),
        };
        let parts: Vec<_> = runs.iter().map(in_bytes).collect();
        // SAFETY: the caller vouches for them, and the endpoint copies all but the results at once.
        Ok(unsafe { Parts::many(parts.as_ptr(), parts.len()) }?.buffer())
    };
    let [operands, compare, result] = [update.has_operands().then_some(operands), compare, result]
        .map(|runs| runs.map(buffer).transpose());
    ep.atomic(update, [operands?, compare?, result?], to, call)
}

/// # Safety
/// As for [`post`], and the arrays of `msg` are valid.
unsafe fn post_msg<'a>(
    ep: &Endpoint,
    msg: Option<&'a AtomicMsg>,
    flags: Flags,
    arrays: impl FnOnce(&'a [Elements]) -> Arrays<'a>,
) -> Result<()> {
    let msg = given(msg)?;
    require(msg.rma_iov_count == 1, Code::EINVAL, "an atomic has one remote range")?;
    // SAFETY: the caller vouches for them.
    unsafe {
        let (operands, remote) = (array(msg.msg_iov, msg.iov_count)?, array(msg.rma_iov, 1)?[0]);
        let count = operands.iter().fold(0, |sum: usize, run| sum.saturating_add(run.count));
        require(count <= remote.count, Code::EINVAL, "the operands outnumber the remote range")?;
        let to = Target { peer: msg.addr, address: remote.addr, key: remote.key };
        post(ep, arrays(operands), (msg.datatype, msg.op), to, Flagged(msg.context, flags))
    }
}

fn most_elements(
    ep: &Endpoint,
    kind: AtomicKind,
    datatype: Datatype,
    op: Operation,
    out: Out<'_, usize>,
) -> Result<()> {
    store(out, ep.atomic_count(Update::new(kind, datatype, op)?)?)
}

table! { fi_ops_atomic {
    fn write(
        ep: Ep, addr: *mut u8, count: usize, _: Opaque, peer: PeerIndex, address: u64, key: u64,
        datatype: Datatype, op: Operation, context: Opaque,
    ) -> isize {
        let (operands, to) = ([Elements { addr, count }], Target { peer, address, key });
        post(&ep, Arrays::Plain(&operands), (datatype, op), to, Plain(context))
    }
    fn writev(
        ep: Ep, operands: *const Elements, _: Opaque, count: usize, peer: PeerIndex, address: u64,
        key: u64, datatype: Datatype, op: Operation, context: Opaque,
    ) -> isize {
        let arrays = Arrays::Plain(array(operands, count)?);
        post(&ep, arrays, (datatype, op), Target { peer, address, key }, Plain(context))
    }
    fn writemsg(ep: Ep, msg: Option<&AtomicMsg>, flags: Flags) -> isize {
        post_msg(&ep, msg, flags, Arrays::Plain)
    }
    fn inject(
        ep: Ep, addr: *mut u8, count: usize, peer: PeerIndex, address: u64, key: u64,
        datatype: Datatype, op: Operation,
    ) -> isize {
        let (operands, to) = ([Elements { addr, count }], Target { peer, address, key });
        post(&ep, Arrays::Plain(&operands), (datatype, op), to, Inject)
    }
    fn readwrite(
        ep: Ep, operands: *mut u8, count: usize, _: Opaque, result: *mut u8, _: Opaque,
        peer: PeerIndex, address: u64, key: u64, datatype: Datatype, op: Operation, context: Opaque,
    ) -> isize {
        let [operands, result] = [operands, result].map(|addr| [Elements { addr, count }]);
        let arrays = Arrays::Fetch(&operands, &result);
        post(&ep, arrays, (datatype, op), Target { peer, address, key }, Plain(context))
    }
    fn readwritev(
        ep: Ep, operands: *const Elements, _: Opaque, count: usize, result: *const Elements,
        _: Opaque, results: usize, peer: PeerIndex, address: u64, key: u64, datatype: Datatype,
        op: Operation, context: Opaque,
    ) -> isize {
        let arrays = Arrays::Fetch(array(operands, count)?, array(result, results)?);
        post(&ep, arrays, (datatype, op), Target { peer, address, key }, Plain(context))
    }
    fn readwritemsg(
        ep: Ep, msg: Option<&AtomicMsg>, result: *const Elements, _: Opaque, results: usize,
        flags: Flags,
    ) -> isize {
        let result = array(result, results)?;
        post_msg(&ep, msg, flags, |operands| Arrays::Fetch(operands, result))
    }
    fn compwrite(
        ep: Ep, operands: *mut u8, count: usize, _: Opaque, compare: *mut u8, _: Opaque,
        result: *mut u8, _: Opaque, peer: PeerIndex, address: u64, key: u64, datatype: Datatype,
        op: Operation, context: Opaque,
    ) -> isize {
        let runs = [operands, result, compare].map(|addr| [Elements { addr, count }]);
        let arrays = Arrays::Compare(&runs[0], &runs[1], &runs[2]);
        post(&ep, arrays, (datatype, op), Target { peer, address, key }, Plain(context))
    }
    fn compwritev(
        ep: Ep, operands: *const Elements, _: Opaque, count: usize, compare: *const Elements,
        _: Opaque, compares: usize, result: *const Elements, _: Opaque, results: usize,
        peer: PeerIndex, address: u64, key: u64, datatype: Datatype, op: Operation, context: Opaque,
    ) -> isize {
        let (result, compare) = (array(result, results)?, array(compare, compares)?);
        let arrays = Arrays::Compare(array(operands, count)?, result, compare);
        post(&ep, arrays, (datatype, op), Target { peer, address, key }, Plain(context))
    }
    fn compwritemsg(
        ep: Ep, msg: Option<&AtomicMsg>, compare: *const Elements, _: Opaque, compares: usize,
        result: *const Elements, _: Opaque, results: usize, flags: Flags,
    ) -> isize {
        let (result, compare) = (array(result, results)?, array(compare, compares)?);
        post_msg(&ep, msg, flags, |operands| Arrays::Compare(operands, result, compare))
    }
    fn writevalid(ep: Ep, datatype: Datatype, op: Operation, out: Out<'_, usize>) -> c_int {
        most_elements(&ep, AtomicKind::Plain, datatype, op, out)
    }
    fn readwritevalid(ep: Ep, datatype: Datatype, op: Operation, out: Out<'_, usize>) -> c_int {
        most_elements(&ep, AtomicKind::Fetch, datatype, op, out)
    }
    fn compwritevalid(ep: Ep, datatype: Datatype, op: Operation, out: Out<'_, usize>) -> c_int {
        most_elements(&ep, AtomicKind::Compare, datatype, op, out)
    }
}}

table! { fi_ops_collective {
    fn barrier() -> isize { UNSUPPORTED }
    fn broadcast() -> isize { UNSUPPORTED }
    fn alltoall() -> isize { UNSUPPORTED }
    fn allreduce() -> isize { UNSUPPORTED }
    fn allgather() -> isize { UNSUPPORTED }
    fn reduce_scatter() -> isize { UNSUPPORTED }
    fn reduce() -> isize { UNSUPPORTED }
    fn scatter() -> isize { UNSUPPORTED }
    fn gather() -> isize { UNSUPPORTED }
    fn msg() -> isize { UNSUPPORTED }
}}
