//! The functions of completion queues, event queues and counters.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::{io, ptr};

use selvedge::PeerId;

use super::info;
use super::object::Handle;
use super::pointers::{Out, array, copy_out, given, store, write_text};
use crate::abi::{
    CmEntry, CqEntry, CqError, EqError, EventType, Flags, LongCqError, Opaque, PeerIndex, Version,
};
use crate::code::{Code, Result, require};
use crate::objects::{CompletionQueue, Counter, ErrorEvent, EventQueue, Notice, timeout_of};

/// Before this version, error entries end at `err_data`.
const ERROR_DATA_SIZE_SINCE: Version = Version::new(1, 5);

/// What stores each entry in the caller's arrays.
///
/// # Safety
/// `entries` has room for `count` in the queue's format, and so has `sources` unless it is null.
#[inline(always)]
unsafe fn storing(
    queue: &CompletionQueue,
    entries: *mut u8,
    count: usize,
    sources: *mut PeerIndex,
) -> Result<impl FnMut(usize, CqEntry, Option<PeerId>)> {
    require(count == 0 || !entries.is_null(), Code::EINVAL, "there is nowhere to put the entries")?;
    let size = queue.entry_size;
    // SAFETY: the queue gives at most `count` entries, and each format is the start of `CqEntry`.
    Ok(move |index: usize, entry: CqEntry, source| unsafe {
        let CqEntry { op_context, flags, len, buf, data, tag } = entry;
        let words = [op_context as u64, flags.bits(), len as u64, buf as u64, data, tag];
        // Word by word, since a copy of the whole would wait for the stores that built it.
        for (at, word) in words.into_iter().enumerate() {
            if at * size_of::<u64>() < size {
                entries.add(index * size).cast::<u64>().add(at).write_unaligned(word);
            }
        }
        if !sources.is_null() {
            sources.add(index).write(queue.domain.user_ids.of(source));
        }
    })
}

fn explanation(known: Option<String>, Code(code): Code) -> String {
    known.unwrap_or_else(|| io::Error::from_raw_os_error(code).to_string())
}

table! { fi_ops_cq {
    fn read(queue: Handle<CompletionQueue>, entries: *mut u8, count: usize) -> isize {
        queue.read(count, storing(&queue, entries, count, ptr::null_mut())?)
    }
    fn readfrom(
        queue: Handle<CompletionQueue>, entries: *mut u8, count: usize, sources: *mut PeerIndex,
    ) -> isize {
        queue.read(count, storing(&queue, entries, count, sources)?)
    }
    fn readerr(queue: Handle<CompletionQueue>, out: *mut LongCqError) -> isize {
        let out = given(ptr::NonNull::new(out))?.as_ptr();
        let LongCqError { mut start, src_addr } = queue.read_error()?;
        if queue.domain.fabric.version < ERROR_DATA_SIZE_SINCE {
            let len = offset_of!(CqError, err_data_size);
            ptr::copy_nonoverlapping((&raw const start).cast::<u8>(), out.cast(), len);
            return Ok(1);
        }
        // The caller may use its buffer for error data again.
        if let room @ 1.. = (*out).start.err_data_size {
            let data = array(start.err_data, start.err_data_size)?;
            start.err_data = (*out).start.err_data;
            start.err_data_size = copy_out(data, start.err_data, room);
        }
        (&raw mut (*out).start).write(start);
        if queue.domain.fabric.version >= LongCqError::SINCE {
            (&raw mut (*out).src_addr).write(src_addr);
        }
        Ok(1)
    }
    fn sread(
        queue: Handle<CompletionQueue>, entries: *mut u8, count: usize, _: Opaque, timeout: c_int,
    ) -> isize {
        let store = storing(&queue, entries, count, ptr::null_mut())?;
        queue.read_within(timeout_of(timeout), count, store)
    }
    fn sreadfrom(
        queue: Handle<CompletionQueue>, entries: *mut u8, count: usize, sources: *mut PeerIndex,
        _: Opaque, timeout: c_int,
    ) -> isize {
        queue.read_within(timeout_of(timeout), count, storing(&queue, entries, count, sources)?)
    }
    fn signal(queue: Handle<CompletionQueue>) -> c_int { queue.signal() }
    fn strerror(
        queue: Handle<CompletionQueue>, code: Code, _: Opaque, to: *mut c_char, room: usize,
    ) -> *const c_char {
        write_text(&explanation(queue.explain(code), code), to, room)
    }
}}

/// Stores the event that `read` finds, and returns its length.
///
/// # Safety
/// `to` is null or has `room` bytes, and `read` finds only an event whose fixed part fits them.
unsafe fn store_event(
    kind: Out<'_, EventType>,
    to: *mut u8,
    room: usize,
    read: impl FnOnce() -> Result<Notice>,
) -> Result<usize> {
    require(
        kind.is_some() && (room == 0 || !to.is_null()),
        Code::EINVAL,
        "there is nowhere to put the event",
    )?;
    let (event, entry, data) = match read()? {
        Notice::Written(event, bytes) => (event, None, bytes),
        Notice::Connection { event, fid, data } => {
            (event, Some(CmEntry { fid, info: ptr::null_mut() }), data)
        }
        Notice::Request { fid, info, data, .. } => (
            EventType::CONNREQ,
            Some(CmEntry { fid, info: info::write(&info, ptr::null_mut()) }),
            data,
        ),
    };
    store(kind, event)?;
    let fixed = entry.map_or(0, |entry| size_of_val(&entry));
    // SAFETY: the caller vouches for the room, and the data is cut to what is left of it.
    unsafe {
        entry.into_iter().for_each(|entry| to.cast::<CmEntry>().write_unaligned(entry));
        Ok(fixed + copy_out(&data, to.wrapping_add(fixed), room - fixed))
    }
}

/// # Safety
/// `out` names room for error data, or says that it has none.
unsafe fn store_failure(
    out: &mut EqError,
    ErrorEvent { fid, context, code, data, .. }: &ErrorEvent,
    version: Version,
) {
    let (err_data, err_data_size) = if out.err_data_size > 0 && version >= ERROR_DATA_SIZE_SINCE {
        // SAFETY: the caller vouches for it.
        (out.err_data, unsafe { copy_out(data, out.err_data, out.err_data_size) })
    } else if data.is_empty() {
        (ptr::null_mut(), 0)
    } else {
        (data.as_ptr().cast_mut(), data.len())
    };
    *out = EqError {
        fid: *fid,
        context: *context,
        data: 0,
        err: *code,
        prov_errno: *code,
        err_data,
        err_data_size,
    };
}

table! { fi_ops_eq {
    fn read(
        queue: Handle<EventQueue>, kind: Out<'_, EventType>, to: *mut u8, room: usize, flags: Flags,
    ) -> isize {
        store_event(kind, to, room, || queue.read(room, flags))
    }
    fn readerr(queue: Handle<EventQueue>, out: Option<&mut EqError>, flags: Flags) -> isize {
        let out = given(out)?;
        queue.read_error(flags, |failure| store_failure(out, failure, queue.fabric.version))?;
        Ok(size_of::<EqError>())
    }
    fn write(queue: Handle<EventQueue>, kind: EventType, bytes: *const u8, len: usize) -> isize {
        queue.write(kind, array(bytes, len)?).map(|()| len)
    }
    fn sread(
        queue: Handle<EventQueue>, kind: Out<'_, EventType>, to: *mut u8, room: usize,
        timeout: c_int, flags: Flags,
    ) -> isize {
        store_event(kind, to, room, || queue.read_within(timeout_of(timeout), room, flags))
    }
    fn strerror(
        queue: Handle<EventQueue>, code: Code, _: Opaque, to: *mut c_char, room: usize,
    ) -> *const c_char {
        write_text(&explanation(queue.explain(code), code), to, room)
    }
}}

table! { fi_ops_cntr {
    fn read(counter: Handle<Counter>) -> u64 { counter.value() }
    fn readerr(counter: Handle<Counter>) -> u64 { counter.errors() }
    fn add(counter: Handle<Counter>, amount: u64) -> c_int { Ok(counter.inner.add(amount)?) }
    fn set(counter: Handle<Counter>, value: u64) -> c_int { counter.set(value) }
    fn wait(counter: Handle<Counter>, threshold: u64, timeout: c_int) -> c_int {
        counter.await_value(threshold, timeout_of(timeout))
    }
    fn adderr(counter: Handle<Counter>, amount: u64) -> c_int { counter.add_errors(amount) }
    fn seterr(counter: Handle<Counter>, value: u64) -> c_int { counter.set_errors(value) }
}}
