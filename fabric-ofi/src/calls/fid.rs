//! The functions that every object has: close, bind and control.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use selvedge::WaitObject;

use super::UNSUPPORTED;
use super::object::AnyFid;
use super::pointers::{array, copy_out, given, store};
use crate::abi::{Command, Flags, RawKey, RawKeyQuery, WaitKind};
use crate::code::{Code, Result, require};
use crate::objects::*;

/// Runs the arm for the object's kind, with the object under that name.
macro_rules! by_kind {
    ($fid:expr, { $($name:ident: $kind:ident => $arm:expr,)* _ => $otherwise:expr }) => {
        $(if let Some($name) = $fid.get::<$kind>() { $arm } else)* { $otherwise }
    };
}

pub fn with_wait<T>(
    fid: AnyFid,
    body: impl FnOnce(&Wait, &dyn WaitObject) -> Result<T>,
) -> Result<T> {
    by_kind!(fid, {
        queue: CompletionQueue => body(&queue.wait, &*queue.inner),
        queue: EventQueue => body(&queue.wait, &**queue.inner()?),
        counter: Counter => body(&counter.wait, &*counter.inner),
        _ => Err(Code::EINVAL.because("only queues and counters have a wait object"))
    })
}

fn bind(fid: AnyFid, other: AnyFid, flags: Flags) -> Result<()> {
    by_kind!(fid, {
        endpoint: Endpoint => by_kind!(other, {
            queue: CompletionQueue => endpoint.bind_queue(queue.share(), flags),
            counter: Counter => endpoint.bind_counter(counter.share(), flags),
            vector: Vector => endpoint.bind_vector(vector.share()),
            context: SharedTransmit => endpoint.bind_transmit(&context),
            context: Endpoint => endpoint.bind_receives(context.share()),
            _ => endpoint.bind_events(other.expect::<EventQueue>()?.share())
        }),
        listener: PassiveEndpoint => listener.bind_events(other.expect::<EventQueue>()?.share()),
        domain: Domain => domain.bind_events(other.expect::<EventQueue>()?.share(), flags),
        region: Region => by_kind!(other, {
            counter: Counter => region.bind_counter(&counter, flags),
            // Every endpoint of its domain reaches it already.
            _ => other.expect::<Endpoint>().map(drop)
        }),
        _ => UNSUPPORTED
    })
}

table! { fi_ops {
    fn close(fid: AnyFid) -> c_int {
        by_kind!(fid, {
            // These fail only in a forked child, which has nothing to flush or report.
            endpoint: Endpoint => { let _ = endpoint.close(); endpoint.release() },
            listener: PassiveEndpoint => { let _ = listener.close(); listener.release() },
            // The fabric owns it.
            request: Request => request.take().map(drop),
            region: Region => region.release(),
            vector: Vector => vector.release(),
            context: SharedTransmit => context.release(),
            queue: CompletionQueue => queue.release(),
            queue: EventQueue => queue.release(),
            counter: Counter => counter.release(),
            domain: Domain => domain.release(),
            _ => fid.expect::<Fabric>()?.release()
        })
    }
    fn bind(fid: AnyFid, other: AnyFid, flags: Flags) -> c_int { bind(fid, other, flags) }
    fn control(fid: AnyFid, command: Command, argument: *mut ()) -> c_int {
        let argument = || given(NonNull::new(argument));
        match (command, fid.get::<Endpoint>()) {
            (Command::GETWAIT, None) => {
                let (out, fd) = (argument()?, with_wait(fid, |wait, of| Ok(wait.fd(of)?.as_raw_fd())));
                fd.map(|fd| out.cast().write(fd))
            }
            (Command::GETWAITOBJ, None) => {
                let out = argument()?.cast::<WaitKind>();
                with_wait(fid, |wait, _| Ok(wait.kind())).map(|kind| out.write(kind))
            }
            (Command::ENABLE, Some(endpoint)) => endpoint.enable(),
            (Command::GETOPSFLAG, Some(endpoint)) => {
                let flags = argument()?.cast::<Flags>();
                endpoint.default_flags(flags.read()).map(|found| flags.write(found))
            }
            (Command::SETOPSFLAG, Some(endpoint)) => {
                endpoint.set_default_flags(argument()?.cast().read())
            }
            // A region is enabled from the start, and a listener's backlog is the longest allowed.
            (Command::ENABLE, None) if fid.get::<Region>().is_some() => Ok(()),
            (Command::BACKLOG, None) if fid.get::<PassiveEndpoint>().is_some() => Ok(()),
            (Command::GET_RAW_MR, None) => {
                let (region, query) = (fid.expect::<Region>()?, argument()?.cast::<RawKeyQuery>().read());
                let key = region.key.to_le_bytes();
                let room = std::mem::replace(given(query.key_size.as_mut())?, key.len());
                store(query.base_addr.cast::<MaybeUninit<u64>>().as_mut(), region.first_offset)?;
                require(copy_out(&key, query.raw_key, room) == key.len(), Code::ETOOSMALL, "a raw key has 8 bytes")
            }
            (Command::MAP_RAW_MR, None) => {
                let raw = argument()?.cast::<RawKey>().read();
                let key = array(raw.raw_key, raw.key_size)?.try_into().map_err(|_| Code::EINVAL)?;
                store(raw.key.cast::<MaybeUninit<u64>>().as_mut(), u64::from_le_bytes(key))
            }
            (Command::UNMAP_KEY, None) => Ok(()),
            _ => UNSUPPORTED,
        }
    }
    fn ops_open() -> c_int { UNSUPPORTED }
}}
