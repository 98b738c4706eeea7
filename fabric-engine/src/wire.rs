//! The frames that engines exchange.
//!
//! A header's first word holds the kind, the flags and returned credit. A frame's first two words
//! fill the header; any more lead the payload, little-endian. The body follows them.

use selvedge_core::provider::Span;
use selvedge_core::{AccessFault, AtomicOp, ElementType, EndpointType};
use zerocopy::little_endian::U64;
use zerocopy::{IntoBytes, TryFromBytes};

use crate::transport::{Caching, FrameHeader, Offer, Outgoing};

/// Every version keeps `Hello`'s first word and `TurnAway` as they are, so a mismatch can be named.
pub(crate) const VERSION: u64 = 1;
pub(crate) const MAX_PRIVATE_DATA: usize = 256;
const EXTRA_WORDS: usize = 5;
pub(crate) const MAX_EXTRA: usize = EXTRA_WORDS * 8;

/// What a message shows to its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub tag: Option<u64>,
    pub data: Option<u64>,
}

/// A range of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reach {
    pub key: u64,
    pub offset: u64,
    pub len: usize,
}

/// Drawn at random when an address is bound, so that two holders of one address can be told apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Identity(pub u64);

/// Flow control, which rides on every frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Grant {
    pub credit: u32,
    /// The receiver is at its cap, so credit will come back only as messages match.
    pub congested: bool,
}

/// `op` names an operation at its initiator, and `transfer` a matched message at its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// A link's first frame. The body is the sender's address, then any private data.
    Hello {
        version: u64,
        endpoint_type: EndpointType,
        lane: u16,
        address_len: u16,
        identity: Identity,
    },
    /// The engine turns a link away. The body says why.
    TurnAway,
    /// The body is a listener's private data, or a connectionless endpoint's [`Identity`].
    Accept,
    Reject,
    Credit,
    /// A whole message. With `ack`, the receiver answers `Done`.
    Eager {
        label: Label,
        ack: Option<u64>,
    },
    /// A message whose payload stays at the sender until it is matched.
    Announce {
        label: Label,
        op: u64,
        len: usize,
        offer: Option<Offer>,
    },
    /// Asks for the first `len` bytes of an announced message, as chunks.
    Fetch {
        op: u64,
        transfer: u64,
        len: usize,
        caching: Caching,
    },
    Chunk {
        transfer: u64,
        at: usize,
    },
    /// Part of what a read or a fetching atomic returns.
    Reply {
        op: u64,
        at: usize,
    },
    Done {
        op: u64,
        fault: Option<AccessFault>,
    },
    /// The part of a write that starts `at` bytes into it.
    Write {
        op: u64,
        reach: Reach,
        at: usize,
        data: Option<u64>,
    },
    Read {
        op: u64,
        reach: Reach,
    },
    /// The body is the operands, then any values to compare with.
    Atomic {
        op: u64,
        reach: Reach,
        action: AtomicOp,
        element: ElementType,
        fetches: bool,
    },
}

#[derive(Clone, Copy, TryFromBytes)]
#[repr(u8)]
enum Kind {
    Hello = 1,
    TurnAway,
    Accept,
    Reject,
    Credit,
    Eager,
    Announce,
    Fetch,
    Chunk,
    Reply,
    Done,
    Write,
    Read,
    Atomic,
}

bitflags::bitflags! {
    #[derive(Clone, Copy)]
    struct Flags: u8 {
        const CONGESTED = 1;
        const TAG = 1 << 1;
        const DATA = 1 << 2;
        const ACK = 1 << 3;
        const OFFER = 1 << 4;
        const FETCHES = 1 << 5;
        const UNCACHED = 1 << 6;
    }
}

impl Flags {
    #[inline(always)]
    fn read(self, FrameHeader([control, tag, data]): FrameHeader) -> (Label, Grant) {
        let (tag, data) =
            (self.contains(Self::TAG).then_some(tag), self.contains(Self::DATA).then_some(data));
        (
            Label { tag, data },
            Grant { credit: (control >> 32) as u32, congested: self.contains(Self::CONGESTED) },
        )
    }
}

const TYPES: [EndpointType; 3] = [EndpointType::Rdm, EndpointType::Msg, EndpointType::Dgram];
const FAULTS: [Option<AccessFault>; 4] =
    [None, Some(AccessFault::Key), Some(AccessFault::Range), Some(AccessFault::Rights)];

fn code<T: PartialEq>(all: &[T], value: T) -> u64 {
    all.iter().position(|known| *known == value).map_or(u64::MAX, |index| index as u64)
}

impl Frame {
    /// Encodes the frame, and lends it to `send`.
    #[inline(always)]
    pub fn encode<R>(
        self,
        grant: Grant,
        body: Span<'_>,
        send: impl FnOnce(Outgoing<'_>) -> R,
    ) -> R {
        let mut flags = Flags::empty();
        flags.set(Flags::CONGESTED, grant.congested);
        let mut optional = |flag, value: Option<u64>| {
            flags.set(flag, value.is_some());
            value.unwrap_or_default()
        };
        let (kind, words): (Kind, &[u64]) = match self {
            Self::Hello { version, endpoint_type, lane, address_len, identity } => {
                let packed = u64::from(lane) << 16 | u64::from(address_len);
                (Kind::Hello, &[version, code(&TYPES, endpoint_type) << 32 | packed, identity.0])
            }
            Self::TurnAway => (Kind::TurnAway, &[0, 0]),
            Self::Accept => (Kind::Accept, &[0, 0]),
            Self::Reject => (Kind::Reject, &[0, 0]),
            Self::Credit => (Kind::Credit, &[0, 0]),
            Self::Eager { label, ack } => {
                let (tag, data) =
                    (optional(Flags::TAG, label.tag), optional(Flags::DATA, label.data));
                (
                    Kind::Eager,
                    &[tag, data, optional(Flags::ACK, ack)][..2 + usize::from(ack.is_some())],
                )
            }
            Self::Announce { label, op, len, offer } => {
                let (tag, data) =
                    (optional(Flags::TAG, label.tag), optional(Flags::DATA, label.data));
                flags.set(Flags::OFFER, offer.is_some());
                let [a, b, c] = offer.map_or([0; 3], |offer| offer.0);
                (Kind::Announce, &[tag, data, op, len as u64, a, b, c])
            }
            Self::Fetch { op, transfer, len, caching } => {
                flags.set(Flags::UNCACHED, caching == Caching::Bypass);
                (Kind::Fetch, &[op, transfer, len as u64])
            }
            Self::Chunk { transfer, at } => (Kind::Chunk, &[transfer, at as u64]),
            Self::Reply { op, at } => (Kind::Reply, &[op, at as u64]),
            Self::Done { op, fault } => (Kind::Done, &[op, code(&FAULTS, fault)]),
            Self::Write { op, reach: Reach { key, offset, len }, at, data } => (
                Kind::Write,
                &[op, optional(Flags::DATA, data), key, offset, len as u64, at as u64],
            ),
            Self::Read { op, reach: Reach { key, offset, len } } => {
                (Kind::Read, &[op, 0, key, offset, len as u64])
            }
            Self::Atomic { op, reach: Reach { key, offset, len }, action, element, fetches } => {
                flags.set(Flags::FETCHES, fetches);
                (
                    Kind::Atomic,
                    &[op, (action as u64) << 8 | element as u64, key, offset, len as u64],
                )
            }
        };
        let control = kind as u64 | u64::from(flags.bits()) << 8 | u64::from(grant.credit) << 32;
        let mut extra = [U64::ZERO; EXTRA_WORDS];
        extra.iter_mut().zip(&words[2..]).for_each(|(slot, word)| slot.set(*word));
        let header = FrameHeader([control, words[0], words[1]]);
        send(Outgoing::new(header, extra[..words.len() - 2].as_bytes(), body))
    }

    /// A short cut to the header of the commonest frame, from a side that is not congested.
    #[inline(always)]
    pub fn plain_eager(Label { tag, data }: Label, credit: u32) -> FrameHeader {
        let bit = |flag: Flags, word: Option<u64>| {
            u64::from(word.is_some()) * (u64::from(flag.bits()) << 8)
        };
        let control = Kind::Eager as u64
            | bit(Flags::TAG, tag)
            | bit(Flags::DATA, data)
            | u64::from(credit) << 32;
        FrameHeader([control, tag.unwrap_or_default(), data.unwrap_or_default()])
    }

    /// A short cut for that frame, whose payload is all body.
    #[inline(always)]
    pub fn decode_plain_eager(header: FrameHeader) -> Option<(Label, Grant)> {
        let flags = Flags::from_bits_retain((header.0[0] >> 8) as u8);
        let is_plain = (Flags::CONGESTED | Flags::TAG | Flags::DATA).contains(flags);
        (header.0[0] as u8 == Kind::Eager as u8 && is_plain).then(|| flags.read(header))
    }

    /// The version in a greeting, whatever that version makes of the rest of it.
    pub fn greeting_version(FrameHeader([control, version, _]): FrameHeader) -> Option<u64> {
        (control as u8 == Kind::Hello as u8).then_some(version)
    }

    /// The frame, its grant and its body; `None` if it is malformed.
    pub fn decode(header: FrameHeader, mut rest: Span<'_>) -> Option<(Self, Grant, Span<'_>)> {
        let FrameHeader([control, first, second]) = header;
        let flags = Flags::from_bits((control >> 8) as u8)?;
        let mut next = || {
            let word: U64;
            (word, rest) = rest.split_off()?;
            Some(word.get())
        };
        let size = |word: u64| isize::try_from(word).ok().map(|size| size as usize);
        let mut reach = || Some(Reach { key: next()?, offset: next()?, len: size(next()?)? });
        let (label @ Label { data, .. }, grant) = flags.read(header);
        let frame = match Kind::try_read_from_bytes(&[control as u8]).ok()? {
            Kind::Eager if !flags.contains(Flags::ACK) => Self::Eager { label, ack: None },
            Kind::Eager => Self::Eager { label, ack: Some(next()?) },
            Kind::Hello => Self::Hello {
                version: first,
                endpoint_type: *TYPES.get((second >> 32) as usize)?,
                lane: (second >> 16) as u16,
                address_len: second as u16,
                identity: Identity(next()?),
            },
            Kind::TurnAway => Self::TurnAway,
            Kind::Accept => Self::Accept,
            Kind::Reject => Self::Reject,
            Kind::Credit => Self::Credit,
            Kind::Announce => {
                let (op, len, offer) =
                    (next()?, size(next()?)?, Offer([next()?, next()?, next()?]));
                Self::Announce {
                    label,
                    op,
                    len,
                    offer: flags.contains(Flags::OFFER).then_some(offer),
                }
            }
            Kind::Fetch => {
                let caching =
                    if flags.contains(Flags::UNCACHED) { Caching::Bypass } else { Caching::Usual };
                Self::Fetch { op: first, transfer: second, len: size(next()?)?, caching }
            }
            Kind::Chunk => Self::Chunk { transfer: first, at: size(second)? },
            Kind::Reply => Self::Reply { op: first, at: size(second)? },
            Kind::Done => Self::Done { op: first, fault: *FAULTS.get(size(second)?)? },
            Kind::Write => Self::Write { op: first, reach: reach()?, at: size(next()?)?, data },
            Kind::Read => Self::Read { op: first, reach: reach()? },
            Kind::Atomic => Self::Atomic {
                op: first,
                reach: reach()?,
                action: *AtomicOp::ALL.get(usize::from((second >> 8) as u8))?,
                element: *ElementType::ALL.get(usize::from(second as u8))?,
                fetches: flags.contains(Flags::FETCHES),
            },
        };
        Some((frame, grant, rest))
    }
}

#[cfg(test)]
mod tests;
