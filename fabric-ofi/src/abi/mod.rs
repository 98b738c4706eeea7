//! libfabric's constants and structs, under their C names. They are as in 1.17, unless marked.

/// Declares C enums as newtypes, since C may pass any value. Each constant is `FI_` and its name.
macro_rules! enums {
    ($($name:ident { $($constant:ident = $value:expr),* $(,)? })*) => {
        $(#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub i32);

        impl $name {
            $(pub const $constant: Self = Self($value);)*
        })*

        #[cfg(all(test, feature = "header-tests"))]
        pub const ENUMS: &[(&str, i32)] = &[$($((stringify!($constant), $name::$constant.0),)*)*];
    };
}

macro_rules! structs {
    ($($name:ident = $c_name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(#[derive(Clone, Copy, Debug, Default)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        })*

        #[cfg(all(test, feature = "header-tests"))]
        pub const STRUCTS: &[super::layout::Struct] = &[$(super::layout::Struct {
            name: stringify!($c_name),
            size: size_of::<$name>(),
            fields: &[$((stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())),*],
        }),*];
    };
}

mod constants;
#[cfg(all(test, feature = "header-tests"))]
mod layout;
mod structs;

pub use constants::*;
pub use structs::*;

/// A pointer that is only handed back, or compared.
pub type Opaque = usize;

/// `fi_addr_t`: a peer's index in its address vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct PeerIndex(pub u64);

impl PeerIndex {
    /// Both `FI_ADDR_UNSPEC` and `FI_ADDR_NOTAVAIL`.
    pub const NONE: Self = Self(u64::MAX);

    #[inline]
    pub fn of(peer: Option<selvedge::PeerId>) -> Self {
        peer.map_or(Self::NONE, |peer| Self(peer.index() as u64))
    }
}

/// A release of libfabric's API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub struct Version(u32);

impl Version {
    pub const fn new(major: u32, minor: u32) -> Self {
        Self(major << 16 | minor)
    }
}
