//! Frames through memory that two processes share, for transports that have such memory.

mod channel;
mod doorbell;
mod link;
mod prefetch;
mod set;
mod uncached;

// The loom model compiles the doorbell against its own.
use std::sync::atomic::{AtomicU32, fence};

pub use channel::{Channel, Side};
pub use doorbell::Bell;
pub use link::Carrier;
pub use set::{Deaths, Rings};
