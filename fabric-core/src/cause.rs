use std::borrow::Cow;
use std::fmt;
use std::ops::Deref;

/// Why a peer is gone: a [`kind`](Self::kind) for programs, and text for people.
///
/// It derefs to the text, which is worded to follow "peer … is gone:" and may change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cause {
    kind: CauseKind,
    text: Cow<'static, str>,
}

/// What a [`Cause`] comes down to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CauseKind {
    /// It closed, or its process ended.
    Ended,
    /// Nothing holds the address.
    Absent,
    /// Another endpoint now holds its address.
    Restarted,
    /// Its host, or the path to it, does not answer. It may be alive.
    Unreachable,
    /// One side does not admit the other: the keys or the users differ.
    Denied,
    /// It has another version or endpoint type, or lacks the lane.
    Incompatible,
    /// Its program turned the connection or the message down.
    Rejected,
    /// It broke the protocol, and was cut off.
    Faulty,
    /// One side removed the other from its address vector, and the operation then stalled.
    Removed,
    /// Something failed on this host: a device, or a call for memory or fds.
    Local,
    /// Only the text tells.
    Other,
}

impl Cause {
    /// A listener's program said no.
    #[doc(hidden)]
    pub const REJECTED: Self = Self::fixed(CauseKind::Rejected, "it rejected the connection");

    /// A cause whose text is fixed.
    pub const fn fixed(kind: CauseKind, text: &'static str) -> Self {
        Self { kind, text: Cow::Borrowed(text) }
    }

    /// A cause with any text.
    pub fn new(kind: CauseKind, text: impl fmt::Display) -> Self {
        Self { kind, text: text.to_string().into() }
    }

    /// What it comes down to.
    pub fn kind(&self) -> CauseKind {
        self.kind
    }
}

impl From<&'static str> for Cause {
    fn from(text: &'static str) -> Self {
        Self::fixed(CauseKind::Other, text)
    }
}

impl From<String> for Cause {
    fn from(text: String) -> Self {
        Self { kind: CauseKind::Other, text: text.into() }
    }
}

impl Deref for Cause {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self)
    }
}
