//! A frame as a transport sees it.

use selvedge_core::provider::Span;

/// The start of every frame. A transport carries it without looking inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameHeader(#[doc(hidden)] pub [u64; 3]);

impl FrameHeader {
    /// Its length on a wire.
    pub const LEN: usize = 24;

    /// A header for a transport's own use, which the engine never makes.
    pub fn private(words: [u64; 2]) -> Self {
        Self([0, words[0], words[1]])
    }

    /// The words of a [private](Self::private) header.
    #[inline]
    pub fn as_private(self) -> Option<[u64; 2]> {
        (self.0[0] == 0).then_some([self.0[1], self.0[2]])
    }

    /// Its form on a wire.
    #[inline(always)]
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        zerocopy::transmute!(self.0.map(u64::to_le))
    }

    /// Reads one from the front of `bytes`, and returns it with the payload.
    #[inline(always)]
    pub fn split_off(bytes: Span<'_>) -> Option<(Self, Span<'_>)> {
        bytes
            .split_off::<[u64; 3]>()
            .map(|(words, payload)| (Self(words.map(u64::from_le)), payload))
    }
}

/// How to write a frame to memory that the peer shares.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Caching {
    #[default]
    Usual,
    /// Straight to memory, which a far core reads sooner than it does this core's cache.
    Bypass,
}

/// What the engine tells a transport about a frame.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Handling {
    pub caching: Caching,
    /// Whether the peer's operation waits for it.
    pub is_answer: bool,
    /// Whether the flush that follows will have no later frame to cover.
    pub is_last: bool,
    /// Whether it may be refused for needing more than the least work. It is then offered again.
    pub is_hurried: bool,
    /// Whether nothing waits for it to settle.
    pub is_unawaited: bool,
}

/// A frame to send. It arrives as its header and one payload: `prefix`, then `body`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outgoing<'a> {
    /// The header.
    pub header: FrameHeader,
    /// The start of the payload.
    pub prefix: &'a [u8],
    /// The rest of the payload.
    pub body: Span<'a>,
    pub(crate) handling: Handling,
}

impl<'a> Outgoing<'a> {
    /// A frame that a transport makes itself.
    #[inline(always)]
    pub fn new(header: FrameHeader, prefix: &'a [u8], body: Span<'a>) -> Self {
        Self { header, prefix, body, handling: Handling::default() }
    }

    /// The bytes in the payload.
    #[inline]
    pub fn payload_len(&self) -> usize {
        self.prefix.len() + self.body.len()
    }

    /// Whether a flush will follow before any other frame does.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_last(&self) -> bool {
        self.handling.is_last
    }

    /// Whether anything waits for it to settle. If not, that may take until the transport is told to hasten.
    #[doc(hidden)]
    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        !self.handling.is_unawaited
    }
}

/// A transport's description of a buffer that the peer may copy from directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer(pub [u64; 3]);
