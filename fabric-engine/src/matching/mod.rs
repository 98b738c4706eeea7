//! Tag matching.
//!
//! Both sides keep newcomers in a plain queue, and index them only when its head misses. Traffic
//! that matches in order is never hashed, and any other is hashed once.

mod fifo;
mod posted;
#[cfg(test)]
mod tests;
mod unexpected;

pub(crate) use posted::{Cancellable, Fresh, Indexed, Posted, Slot};
pub(crate) use unexpected::{Addressed, Place as UnexpectedPlace, Unexpected};
