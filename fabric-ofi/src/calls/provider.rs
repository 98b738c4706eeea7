//! What libfabric itself calls, and the functions of a fabric.

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::Once;

use super::fid::with_wait;
use super::object::{AnyFid, Handle, give, give_and_share};
use super::pointers::{Out, array, given, store, string};
use super::{Object, UNSUPPORTED, guard, info};
use crate::abi::{EqAttr, FabricAttr, Flags, Info, Opaque, Provider, Version};
use crate::code::Code;
use crate::discovery::{self, Query};
use crate::objects::{Domain, EventQueue, Fabric, PassiveEndpoint, Wait, open, stop_all_threads};
use crate::settings;

const fn number(text: &str) -> u32 {
    match u32::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}

/// Writable, because libfabric keeps its own notes in the context.
static mut PROVIDER: Provider = Provider {
    version: Version::new(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    // The newest API whose structs are known here. libfabric hides us from callers of a later one.
    fi_version: Version::new(2, 6),
    context: [0; 4],
    name: c"selvedge".as_ptr(),
    getinfo: getinfo as *const (),
    fabric: fabric as *const (),
    cleanup: cleanup as *const (),
};

/// The one symbol that libfabric looks for.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut Provider {
    static RENAMED: Once = Once::new();
    if let Some(alias) = settings::alias() {
        // Of two providers with one name, libfabric hides the older.
        let newest = Version::new(u16::MAX.into(), 0);
        // SAFETY: libfabric has no pointer to it until the first call returns.
        RENAMED
            .call_once(|| unsafe { (PROVIDER.name, PROVIDER.version) = (alias.as_ptr(), newest) });
    }
    &raw mut PROVIDER
}

unsafe extern "C" fn getinfo(
    version: Version,
    node: *const c_char,
    service: *const c_char,
    flags: Flags,
    hints: Option<&Info>,
    out: Out<'_, *mut Info>,
) -> c_int {
    guard(|| {
        // SAFETY: `fi_getinfo` makes the program vouch for its strings and hints.
        let (node, service, hints) = unsafe {
            (
                string(node),
                string(service),
                hints.map(|hints| open::follow(info::read(Some(hints))?)),
            )
        };
        // Hints that can't be read are meant for another provider.
        let hints = hints.transpose().map_err(|_| Code::ENODATA)?;
        let mut found = discovery::answer(Query { version, node, service, flags, hints })?;
        found.iter_mut().for_each(open::point_out);
        store(out, found.iter().rfold(ptr::null_mut(), |next, one| info::write(one, next)))
    })
}

unsafe extern "C" fn fabric(
    attr: Option<&FabricAttr>,
    out: Out<'_, *const Object<Fabric>>,
    context: Opaque,
) -> c_int {
    guard(|| {
        let attr = given(attr)?;
        // SAFETY: `fi_fabric` makes the program vouch for the name.
        let name = given(unsafe { info::name_at(attr.name) })?;
        give_and_share(out, context, Fabric::open(name, attr.api_version)).map(open::add_fabric)
    })
}

extern "C" fn cleanup() {
    let _ = std::panic::catch_unwind(stop_all_threads);
}

table! { fi_ops_fabric {
    fn domain(
        fabric: Handle<Fabric>, info: Option<&Info>, out: Out<'_, *const Object<Domain>>,
        context: Opaque,
    ) -> c_int {
        give_and_share(out, context, Domain::open(fabric.share(), info::read(info)?)).map(open::add_domain)
    }
    fn passive_ep(
        fabric: Handle<Fabric>, info: Option<&Info>, out: Out<'_, *const Object<PassiveEndpoint>>,
        context: Opaque,
    ) -> c_int {
        let opened = PassiveEndpoint::open(fabric.share(), info::read(info)?);
        give_and_share(out, context, opened).map(open::add_listener)
    }
    fn eq_open(
        fabric: Handle<Fabric>, attr: Option<&EqAttr>, out: Out<'_, *const Object<EventQueue>>,
        context: Opaque,
    ) -> c_int {
        give(out, context, EventQueue::open(fabric.share(), given(attr)?))
    }
    fn wait_open() -> c_int { UNSUPPORTED }
    fn trywait(_: Opaque, fids: *const AnyFid, count: c_int) -> c_int {
        let fids = array(fids, count.try_into().map_err(|_| Code::EINVAL)?)?;
        fids.iter().try_for_each(|fid| with_wait(*fid, Wait::try_wait))
    }
}}
