//! What the core needs from Linux.

#[allow(missing_debug_implementations)]
mod biased;
mod bus;
mod credentials;
mod eventfd;
mod heap;
mod mapping;
mod process;
pub(crate) mod racing;
mod seats;
mod slot;
mod span;
mod threads;
mod turns;
mod uninherited;

pub use biased::{BiasedGuard, BiasedLock};
pub use bus::fence_bus;
pub use credentials::Credentials;
pub use eventfd::EventFd;
pub(crate) use heap::HeapPages;
pub use mapping::Mapping;
pub use process::{Origin, copy_inherited_fd, random_key, random_u64, spawn_without_signals};
pub use slot::Slot;
pub(crate) use slot::{fill, trade};
pub use span::Span;
pub use uninherited::Uninherited;
