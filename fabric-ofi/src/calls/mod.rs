//! The functions that C calls. Each trusts its pointers as libfabric's manual says it may, turns
//! them into Rust values, and leaves the rest to safe code.

use std::ffi::{c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::code::{Code, Result};

/// Declares one of libfabric's tables of functions, as a module of that name.
///
/// A table may stop early where libfabric checks its size first. A function may leave out its
/// last parameters, since the caller clears them away.
macro_rules! table {
    ($table:ident { $(fn $name:ident($($argument:tt: $type:ty),* $(,)?) -> $returned:ty $body:block)* }) => {
        pub(super) mod $table {
            use super::*;

            pub const MEMBERS: (&str, &[&str]) = (stringify!($table), &[$(stringify!($name)),*]);

            static TABLE: $crate::calls::Table<{ MEMBERS.1.len() }> = $crate::calls::Table::new([$({
                #[allow(unused_unsafe, reason = "some functions follow no pointer")]
                unsafe extern "C" fn call($($argument: $type),*) -> $returned {
                    // SAFETY: the manual's page for this call makes the program vouch for each
                    // pointer and length, and for buffers until their operation has ended.
                    $crate::calls::guard(move || unsafe { $body })
                }
                call as *const ()
            }),*]);

            pub fn address() -> $crate::abi::Opaque {
                std::ptr::from_ref(&TABLE).expose_provenance()
            }
        }
    };
}

mod atomics;
mod domain;
mod endpoint;
mod fid;
mod info;
mod messages;
mod object;
mod pointers;
mod provider;
mod queues;
mod rma;

pub use object::Object;
#[cfg(all(test, feature = "header-tests"))]
pub use object::{HEADERS, TABLES};
pub use pointers::Parts;

#[repr(C)]
struct Table<const N: usize> {
    size: usize,
    functions: [*const (); N],
}

// SAFETY: it never changes, and points only to code.
unsafe impl<const N: usize> Sync for Table<N> {}

impl<const N: usize> Table<N> {
    const fn new(functions: [*const (); N]) -> Self {
        Self { size: size_of::<Self>(), functions }
    }
}

/// What a C function can return for an outcome of `T`.
trait Returned<T> {
    fn of(outcome: Result<T>) -> Self;
}

macro_rules! returned {
    ($($type:ty: $value:ty => $success:expr, $failure:expr;)*) => {
        $(impl Returned<$value> for $type {
            #[inline(always)]
            fn of(outcome: Result<$value>) -> Self {
                outcome.map_or_else($failure, $success)
            }
        })*
    };
}

returned! {
    c_int: () => |()| 0, |Code(code)| -code;
    c_int: usize => |count| count as c_int, |Code(code)| -code;
    isize: () => |()| 0, |Code(code)| -code as isize;
    isize: usize => |count| count as isize, |Code(code)| -code as isize;
    u64: u64 => |count| count, |_| 0;
    *const c_char: *const c_char => |text| text, |_| c"".as_ptr();
}

/// Runs the body of a function that C called. No panic gets past it.
#[inline(always)]
fn guard<T, R: Returned<T>>(body: impl FnOnce() -> Result<T>) -> R {
    R::of(catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Code::EOTHER)))
}

const UNSUPPORTED: Result<()> = Err(Code::ENOSYS);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_code() {
        let code: c_int = guard::<(), _>(|| panic!("a fault in the plug-in"));
        assert_eq!(code, -Code::EOTHER.0);
    }
}
