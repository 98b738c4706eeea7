//! Frames through memory that two processes share, for transports that have such memory.

mod channel;
mod set;

pub use channel::{Channel, Side};
pub use set::{Reader, Rings};
