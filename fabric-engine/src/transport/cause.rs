//! The commonest [causes](super::Cause), so that every provider words them alike.

/// The peer hung up.
pub const ENDED: &str = "it closed or its process ended";
/// The address refused the connection.
pub const ABSENT: &str = "nothing listens there";
pub(crate) const CORRUPT_RING: &str = "it was cut off, having corrupted its ring";
