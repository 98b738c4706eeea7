//! The commonest [causes](super::Cause), so that every provider words them alike.

use selvedge_core::{Cause, CauseKind};

/// The peer hung up.
pub const ENDED: Cause = Cause::fixed(CauseKind::Ended, "it closed or its process ended");
/// The address refused the connection.
pub const ABSENT: Cause = Cause::fixed(CauseKind::Absent, "nothing listens there");
pub(crate) const CORRUPT_RING: Cause =
    Cause::fixed(CauseKind::Faulty, "it was cut off, having corrupted its ring");

/// The peer broke the protocol, by sending `what`.
pub fn cut_off(what: &str) -> Cause {
    Cause::new(CauseKind::Faulty, format_args!("it was cut off, having sent {what}"))
}

/// The peer speaks another version of the wire format that has this `name`.
pub fn other_version(name: &str, theirs: impl Into<u64>, ours: impl Into<u64>) -> Cause {
    let (theirs, ours) = (theirs.into(), ours.into());
    Cause::new(
        CauseKind::Incompatible,
        format_args!("it speaks {name} version {theirs}, not {ours}"),
    )
}

/// Something failed on this host.
pub fn local(error: impl std::fmt::Display) -> Cause {
    Cause::new(CauseKind::Local, error)
}
