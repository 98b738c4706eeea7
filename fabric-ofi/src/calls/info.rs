//! `fi_info` in and out. libfabric frees each piece of one with `free`.

use std::alloc::{Layout, handle_alloc_error};
use std::ptr;

use super::pointers::{array, given, parse_name, string};
use crate::abi::{DomainAttr, EpAttr, FabricAttr, Info, LongDomainAttr, Opaque};
use crate::code::Result;
use crate::discovery::Description;
use crate::naming::Name;

/// # Safety
/// `name` is null or a C string.
pub unsafe fn name_at(name: Opaque) -> Option<String> {
    // SAFETY: the caller vouches for it.
    unsafe { string(ptr::with_exposed_provenance(name)) }
}

/// # Safety
/// Each pointer in `info` is null or valid.
pub unsafe fn read(info: Option<&Info>) -> Result<Description> {
    let info = given(info)?;
    // SAFETY: the caller vouches for each pointer.
    unsafe {
        let address = |start: *mut u8, len| {
            (!start.is_null() && len > 0).then(|| parse_name(array(start, len)?)).transpose()
        };
        let domain = info.domain_attr.as_ref().copied().unwrap_or_default();
        let fabric = info.fabric_attr.as_ref().copied().unwrap_or_default();
        Ok(Description {
            caps: info.caps,
            format: info.addr_format,
            source: address(info.src_addr, info.src_addrlen)?,
            destination: address(info.dest_addr, info.dest_addrlen)?,
            handle: info.handle,
            tx: info.tx_attr.as_ref().copied().unwrap_or_default(),
            rx: info.rx_attr.as_ref().copied().unwrap_or_default(),
            ep: EpAttr { auth_key: 0, ..info.ep_attr.as_ref().copied().unwrap_or_default() },
            domain: DomainAttr { name: 0, auth_key: 0, ..domain },
            fabric: FabricAttr { name: 0, prov_name: 0, ..fabric },
            domain_name: name_at(domain.name),
            fabric_name: name_at(fabric.name),
            provider_name: name_at(fabric.prov_name),
        })
    }
}

/// A copy on C's heap; null if there is nothing to copy.
fn duplicate<T: Copy>(values: &[T]) -> *mut T {
    if values.is_empty() {
        return ptr::null_mut();
    }
    // SAFETY: the call has no requirements.
    let copy = unsafe { libc::calloc(values.len(), size_of::<T>()) }.cast::<T>();
    if copy.is_null() {
        handle_alloc_error(Layout::for_value(values));
    }
    // SAFETY: the room is new, long enough, and aligned for any of libfabric's types.
    unsafe { ptr::copy_nonoverlapping(values.as_ptr(), copy, values.len()) };
    copy
}

fn duplicate_name(name: &Option<String>) -> Opaque {
    name.as_ref().map_or(0, |name| duplicate(&[name.as_bytes(), &[0]].concat()).expose_provenance())
}

/// Makes an `fi_info` for C to own, ahead of `next` in its list.
pub fn write(info: &Description, next: *mut Info) -> *mut Info {
    let [source, destination] = [&info.source, &info.destination]
        .map(|name| name.as_ref().map(Name::to_bytes).unwrap_or_default());
    let domain = LongDomainAttr {
        start: DomainAttr { name: duplicate_name(&info.domain_name), ..info.domain },
        max_cntr_value: u64::MAX,
        max_err_cntr_value: u64::MAX,
        ..Default::default()
    };
    let (name, prov_name) =
        (duplicate_name(&info.fabric_name), duplicate_name(&info.provider_name));
    duplicate(&[Info {
        next,
        caps: info.caps,
        addr_format: info.format,
        src_addrlen: source.len(),
        dest_addrlen: destination.len(),
        src_addr: duplicate(&source),
        dest_addr: duplicate(&destination),
        handle: info.handle,
        tx_attr: duplicate(&[info.tx]),
        rx_attr: duplicate(&[info.rx]),
        ep_attr: duplicate(&[info.ep]),
        domain_attr: duplicate(&[domain]).cast(),
        fabric_attr: duplicate(&[FabricAttr { name, prov_name, ..info.fabric }]),
        ..Default::default()
    }])
}
