//! Options and connection management, for both active and passive endpoints.

use std::ffi::c_int;

use super::UNSUPPORTED;
use super::object::AnyFid;
use super::pointers::{array, given, parse_name, read_name, write_name};
use crate::abi::{Opaque, OptionLevel, OptionName};
use crate::code::{Code, Result, require};
use crate::objects::{Endpoint, PassiveEndpoint};

/// Every option is a size.
fn option(fid: AnyFid, level: OptionLevel, name: OptionName) -> Result<usize> {
    match (level, fid.get::<PassiveEndpoint>(), name) {
        (OptionLevel::OPT_ENDPOINT, None, _) => fid.expect::<Endpoint>()?.option(name),
        (OptionLevel::OPT_ENDPOINT, Some(listener), OptionName::OPT_CM_DATA_SIZE) => {
            Ok(listener.limits.max_private_data)
        }
        _ => Err(Code::ENOPROTOOPT),
    }
}

table! { fi_ops_ep {
    fn cancel(fid: AnyFid, context: Opaque) -> isize { fid.expect::<Endpoint>()?.cancel(context) }
    fn getopt(
        fid: AnyFid, level: OptionLevel, name: OptionName, out: *mut usize, room: Option<&mut usize>,
    ) -> c_int {
        let value = option(fid, level, name)?;
        let room = std::mem::replace(given(room)?, size_of_val(&value));
        require(room >= size_of_val(&value) && !out.is_null(), Code::ETOOSMALL, "the option is a size_t")?;
        out.write_unaligned(value);
        Ok(())
    }
    fn setopt(fid: AnyFid, level: OptionLevel, name: OptionName, value: *const u8, len: usize) -> c_int {
        option(fid, level, name)?;
        let value = array(value, len)?.try_into().map_err(|_| Code::EINVAL)?;
        let endpoint = fid.get::<Endpoint>().ok_or(Code::ENOPROTOOPT)?;
        endpoint.set_option(name, usize::from_ne_bytes(value))
    }
    fn tx_ctx() -> c_int { UNSUPPORTED }
    fn rx_ctx() -> c_int { UNSUPPORTED }
    fn rx_size_left() -> isize { UNSUPPORTED }
    fn tx_size_left() -> isize { UNSUPPORTED }
}}

table! { fi_ops_cm {
    fn setname(fid: AnyFid, name: *const u8, len: usize) -> c_int {
        let name = parse_name(array(name, len)?)?;
        match fid.get::<PassiveEndpoint>() {
            Some(listener) => listener.set_name(&name),
            None => fid.expect::<Endpoint>()?.set_name(&name),
        }
    }
    fn getname(fid: AnyFid, to: *mut u8, room: Option<&mut usize>) -> c_int {
        let name = match fid.get::<PassiveEndpoint>() {
            Some(listener) => listener.name(),
            None => fid.expect::<Endpoint>()?.name(),
        };
        write_name(&name?, to, room)
    }
    fn getpeer(fid: AnyFid, to: *mut u8, room: Option<&mut usize>) -> c_int {
        write_name(&fid.expect::<Endpoint>()?.peer_name()?, to, room)
    }
    fn connect(fid: AnyFid, name: *const u8, data: *const u8, len: usize) -> c_int {
        let endpoint = fid.expect::<Endpoint>()?;
        endpoint.connect(&read_name(name, &endpoint.domain.naming)?, array(data, len)?)
    }
    fn listen(fid: AnyFid) -> c_int { fid.expect::<PassiveEndpoint>()?.listen() }
    fn accept(fid: AnyFid, data: *const u8, len: usize) -> c_int {
        fid.expect::<Endpoint>()?.accept(array(data, len)?)
    }
    fn reject(fid: AnyFid, request: Opaque, data: *const u8, len: usize) -> c_int {
        fid.expect::<PassiveEndpoint>()?.reject(request, array(data, len)?)
    }
    fn shutdown(fid: AnyFid) -> c_int { fid.expect::<Endpoint>()?.shutdown() }
}}
