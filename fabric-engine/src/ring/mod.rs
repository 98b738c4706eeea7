//! Frames through memory that two processes share, for transports that have such memory.

mod channel;
mod prefetch;
mod set;
mod uncached;

pub use channel::{Channel, Side};
pub use set::{Reader, Rings};

pub use crate::doorbell::Bell;
