//! The host's network interfaces, which are the cards' alone.

use std::ffi::c_int;

use super::profile;
use crate::host::Card;

#[repr(C)]
struct Interface {
    public: libc::ifaddrs,
    address: libc::sockaddr_in,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getifaddrs(list: *mut *mut Interface) -> c_int {
    let cards = Card::BOTH.into_iter().zip([c"model0", c"model1"]).filter(|_| profile().has_ip);
    let all = cards.map(|(card, name)| (name, card.ip())).chain([(c"lo", [127, 0, 0, 1].into())]);
    *list = std::ptr::null_mut();
    for (name, ip) in all.rev() {
        let new = Box::leak(Box::new(std::mem::zeroed::<Interface>()));
        (new.address.sin_family, new.address.sin_addr.s_addr) =
            (libc::AF_INET as _, ip.to_bits().to_be());
        (new.public.ifa_next, new.public.ifa_name) = ((*list).cast(), name.as_ptr().cast_mut());
        new.public.ifa_flags = (libc::IFF_UP | libc::IFF_RUNNING) as _;
        new.public.ifa_addr = (&raw mut new.address).cast();
        *list = new;
    }
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn freeifaddrs(mut list: *mut Interface) {
    while !list.is_null() {
        list = Box::from_raw(list).public.ifa_next.cast();
    }
}
