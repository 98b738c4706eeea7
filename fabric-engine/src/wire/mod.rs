//! The frames that engines exchange.
//!
//! A header's first word holds the kind, the flags and a [`Grant`]. A frame's first two words
//! fill the header; any more lead the payload, little-endian. The body follows them.

mod header;
#[cfg(test)]
mod tests;

pub(crate) use header::{Caching, Handling};
pub use header::{FrameHeader, Offer, Outgoing};
pub(crate) use selvedge_core::Incarnation;
use selvedge_core::provider::Span;
use selvedge_core::{AccessFault, AtomicOp, CauseKind, ElementType, EndpointType, Label};
use zerocopy::little_endian::U64;
use zerocopy::{IntoBytes, TryFromBytes};

/// Every version keeps `Hello`'s first word and `TurnAway` as they are, so a mismatch can be named.
pub(crate) const VERSION: u64 = 3;
pub(crate) const MAX_PRIVATE_DATA: usize = 256;
const EXTRA_WORDS: usize = 5;
pub(crate) const MAX_EXTRA: usize = EXTRA_WORDS * 8;

/// How a peer broke the protocol, worded to follow "it sent".
pub(crate) type Violation = &'static str;

/// A range of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RemoteRange {
    pub key: u64,
    pub offset: u64,
    pub len: usize,
}

/// Drawn at random by a dialer, so that its link can be resumed on another connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct SessionId(pub u64);

/// Which end of a link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Dialer,
    Acceptor,
}

/// How much of a session's traffic has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Received {
    pub frames: u64,
    /// If the next frame has come in part, the bytes that its end lacks.
    pub missing: usize,
}

/// Flow control, which can ride on any frame. The default says nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Grant {
    pub credit: u32,
    /// The receiver is at its cap, so credit will come back only as messages match.
    pub congested: bool,
    /// On a link that can be resumed, the low bits of how many frames have come.
    pub received: u16,
}

/// `op` names an operation at its initiator, and `recv` a matched message at its receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    /// A link's first frame. The body is the sender's address, then any private data.
    Hello {
        version: u64,
        endpoint_type: EndpointType,
        lane: u16,
        address_len: u16,
        incarnation: Incarnation,
        /// The only holder of the address that will do, unless it is the default.
        wanted: Incarnation,
        session: SessionId,
        /// Whether the dialer sends nothing until it is answered.
        awaits_answer: bool,
    },
    /// The engine turns a link away. The body says why.
    TurnAway {
        kind: CauseKind,
    },
    /// The first frame on a connection that replaces a broken one. From an acceptor, it only asks whether the
    /// session lives.
    Resume {
        session: SessionId,
        from: Role,
        received: Received,
    },
    /// The answer to a dialer's `Resume`.
    Resumed {
        received: Received,
    },
    /// Asks for a frame in return, to learn what has come.
    AckRequest,
    /// The sender has given up all its operations that have no answer yet.
    Abort,
    /// Asks to close a link that is idle, with both ends alive. The sender starts nothing more until it is answered.
    Disconnect,
    DisconnectReply {
        is_agreed: bool,
    },
    /// The receiver will never take the message of this RTS.
    Decline {
        op: u64,
        kind: CauseKind,
    },
    /// The body is a listener's private data, or a connectionless endpoint's [`Incarnation`].
    Accept {
        /// The acceptor is past its cap, so the dialer starts with no credit.
        is_full: bool,
    },
    Reject,
    Credit,
    /// A whole message. With `ack`, the receiver answers `Ack`.
    Eager {
        label: Label,
        ack: Option<u64>,
    },
    /// Request to send: a message whose payload stays at the sender until it is matched.
    Rts {
        label: Label,
        op: u64,
        len: usize,
        offer: Option<Offer>,
    },
    /// Clear to send: asks for the first `len` bytes of such a message, as chunks.
    Cts {
        op: u64,
        recv: u64,
        len: usize,
        caching: Caching,
    },
    Chunk {
        recv: u64,
        at: usize,
    },
    /// Part of what a read or a fetching atomic returns.
    Reply {
        op: u64,
        at: usize,
    },
    Ack {
        op: u64,
        fault: Option<AccessFault>,
    },
    /// The part of a write that starts `at` bytes into it.
    Write {
        op: u64,
        range: RemoteRange,
        at: usize,
        data: Option<u64>,
    },
    Read {
        op: u64,
        range: RemoteRange,
    },
    /// The body is the operands, then any values to compare with.
    Atomic {
        op: u64,
        range: RemoteRange,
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
    Rts,
    Cts,
    Chunk,
    Reply,
    Ack,
    Write,
    Read,
    Atomic,
    Resume,
    Resumed,
    AckRequest,
    Abort,
    Decline,
    Disconnect,
    DisconnectReply,
}

bitflags::bitflags! {
    /// They lie above the kind, in the second byte of a header.
 #[derive(Clone, Copy)]
 struct Flags: u16 {
        const CONGESTED = 1 << 8;
        const TAG = Label::TAG;
        const DATA = Label::DATA;
        const ACK = 1 << 11;
        const OFFER = 1 << 12;
        const FETCHES = 1 << 13;
        const UNCACHED = 1 << 14;
    }
}

impl FrameHeader {
    #[inline(always)]
    fn label(self) -> Label {
        let Self([control, tag, data]) = self;
        Label::from_words([tag, data], control as u16)
    }

    /// The label of an `Eager` frame that has no `ack` and no grant, and so needs no decoding.
    #[inline(always)]
    pub(crate) fn bare_label(self) -> Option<Label> {
        let label_bits = u64::from((Flags::TAG | Flags::DATA).bits());
        (self.0[0] & !label_bits == Kind::Eager as u64).then(|| self.label())
    }

    /// Splits off a grant of credit alone, which is the usual one.
    #[inline(always)]
    pub(crate) fn without_credit(self) -> (Self, Grant) {
        let Self([control, first, second]) = self;
        (
            Self([control & u64::from(u32::MAX), first, second]),
            Grant { credit: (control >> 32) as u32, ..Grant::default() },
        )
    }
}

const TYPES: [EndpointType; 3] = [EndpointType::Rdm, EndpointType::Msg, EndpointType::Dgram];
const FAULTS: [Option<AccessFault>; 4] =
    [None, Some(AccessFault::Key), Some(AccessFault::Range), Some(AccessFault::Rights)];

const ROLES: [Role; 2] = [Role::Dialer, Role::Acceptor];
/// A `TurnAway` from another version has the first.
const CAUSES: [CauseKind; 4] =
    [CauseKind::Incompatible, CauseKind::Restarted, CauseKind::Ended, CauseKind::Removed];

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
        let mut words_of = |label: Label| {
            flags |= Flags::from_bits_retain(label.presence());
            label.words()
        };
        let (kind, words): (Kind, &[u64]) = match self {
            Self::Hello {
                version,
                endpoint_type,
                lane,
                address_len,
                incarnation,
                wanted,
                session,
                awaits_answer,
            } => {
                flags.set(Flags::ACK, awaits_answer);
                let packed = code(&TYPES, endpoint_type) << 32
                    | u64::from(lane) << 16
                    | u64::from(address_len);
                (Kind::Hello, &[version, packed, incarnation.0, wanted.0, session.0])
            }
            Self::TurnAway { kind } => (Kind::TurnAway, &[code(&CAUSES, kind), 0]),
            Self::Resume { session, from, received: Received { frames, missing } } => {
                (Kind::Resume, &[frames, missing as u64, session.0, code(&ROLES, from)])
            }
            Self::Resumed { received: Received { frames, missing } } => {
                (Kind::Resumed, &[frames, missing as u64])
            }
            Self::AckRequest => (Kind::AckRequest, &[0, 0]),
            Self::Abort => (Kind::Abort, &[0, 0]),
            Self::Disconnect => (Kind::Disconnect, &[0, 0]),
            Self::DisconnectReply { is_agreed } => (Kind::DisconnectReply, &[is_agreed.into(), 0]),
            Self::Decline { op, kind } => (Kind::Decline, &[op, code(&CAUSES, kind)]),
            Self::Accept { is_full } => (Kind::Accept, &[is_full.into(), 0]),
            Self::Reject => (Kind::Reject, &[0, 0]),
            Self::Credit => (Kind::Credit, &[0, 0]),
            Self::Eager { label, ack: None } => (Kind::Eager, &words_of(label)),
            Self::Eager { label, ack: Some(op) } => {
                let [tag, data] = words_of(label);
                flags |= Flags::ACK;
                (Kind::Eager, &[tag, data, op])
            }
            Self::Rts { label, op, len, offer } => {
                let [tag, data] = words_of(label);
                flags.set(Flags::OFFER, offer.is_some());
                let [a, b, c] = offer.map_or([0; 3], |offer| offer.0);
                (Kind::Rts, &[tag, data, op, len as u64, a, b, c])
            }
            Self::Cts { op, recv, len, caching } => {
                flags.set(Flags::UNCACHED, caching == Caching::Bypass);
                (Kind::Cts, &[op, recv, len as u64])
            }
            Self::Chunk { recv, at } => (Kind::Chunk, &[recv, at as u64]),
            Self::Reply { op, at } => (Kind::Reply, &[op, at as u64]),
            Self::Ack { op, fault } => (Kind::Ack, &[op, code(&FAULTS, fault)]),
            Self::Write { op, range: RemoteRange { key, offset, len }, at, data } => (
                Kind::Write,
                &[op, words_of(Label::new(None, data))[1], key, offset, len as u64, at as u64],
            ),
            Self::Read { op, range: RemoteRange { key, offset, len } } => {
                (Kind::Read, &[op, 0, key, offset, len as u64])
            }
            Self::Atomic {
                op,
                range: RemoteRange { key, offset, len },
                action,
                element,
                fetches,
            } => {
                flags.set(Flags::FETCHES, fetches);
                (
                    Kind::Atomic,
                    &[op, (action as u64) << 8 | element as u64, key, offset, len as u64],
                )
            }
        };
        let control = kind as u64
            | u64::from(flags.bits())
            | u64::from(grant.received) << 16
            | u64::from(grant.credit) << 32;
        let mut extra = [U64::ZERO; EXTRA_WORDS];
        extra.iter_mut().zip(&words[2..]).for_each(|(slot, word)| slot.set(*word));
        let header = FrameHeader([control, words[0], words[1]]);
        send(Outgoing::new(header, extra[..words.len() - 2].as_bytes(), body))
    }

    /// The same frame without the first `len` bytes of its body, if it is of a kind that can be split.
    pub fn skip(mut self, len: usize) -> Option<Self> {
        let (Self::Chunk { at, .. } | Self::Reply { at, .. } | Self::Write { at, .. }) = &mut self
        else {
            return None;
        };
        *at = at.checked_add(len)?;
        Some(self)
    }

    /// The version in a greeting, whatever that version makes of the rest of it.
    pub fn greeting_version(FrameHeader([control, version, _]): FrameHeader) -> Option<u64> {
        (control as u8 == Kind::Hello as u8).then_some(version)
    }

    /// The frame, its grant and its body; `None` if it is malformed.
    pub fn decode(header: FrameHeader, mut rest: Span<'_>) -> Option<(Self, Grant, Span<'_>)> {
        let FrameHeader([control, first, second]) = header;
        let flags = Flags::from_bits(control as u16 & 0xff00)?;
        let mut next = || {
            let word: U64;
            (word, rest) = rest.split_off()?;
            Some(word.get())
        };
        let size = |word: u64| isize::try_from(word).ok().map(|size| size as usize);
        let mut range = || Some(RemoteRange { key: next()?, offset: next()?, len: size(next()?)? });
        let (label, data) = (header.label(), header.label().data());
        let grant = Grant {
            credit: (control >> 32) as u32,
            congested: flags.contains(Flags::CONGESTED),
            received: (control >> 16) as u16,
        };
        let received = size(second).map(|missing| Received { frames: first, missing });
        let frame = match Kind::try_read_from_bytes(&[control as u8]).ok()? {
            Kind::Eager if !flags.contains(Flags::ACK) => Self::Eager { label, ack: None },
            Kind::Eager => Self::Eager { label, ack: Some(next()?) },
            Kind::Hello => Self::Hello {
                version: first,
                endpoint_type: *TYPES.get((second >> 32) as usize)?,
                lane: (second >> 16) as u16,
                address_len: second as u16,
                incarnation: Incarnation(next()?),
                wanted: Incarnation(next()?),
                session: SessionId(next()?),
                awaits_answer: flags.contains(Flags::ACK),
            },
            Kind::TurnAway => {
                Self::TurnAway { kind: *CAUSES.get(size(first)?).unwrap_or(&CAUSES[0]) }
            }
            Kind::Resume => Self::Resume {
                session: SessionId(next()?),
                from: *ROLES.get(size(next()?)?)?,
                received: received?,
            },
            Kind::Resumed => Self::Resumed { received: received? },
            Kind::AckRequest => Self::AckRequest,
            Kind::Abort => Self::Abort,
            Kind::Disconnect => Self::Disconnect,
            Kind::DisconnectReply => Self::DisconnectReply { is_agreed: first != 0 },
            Kind::Decline => Self::Decline { op: first, kind: *CAUSES.get(size(second)?)? },
            Kind::Accept => Self::Accept { is_full: first != 0 },
            Kind::Reject => Self::Reject,
            Kind::Credit => Self::Credit,
            Kind::Rts => {
                let (op, len, offer) =
                    (next()?, size(next()?)?, Offer([next()?, next()?, next()?]));
                Self::Rts { label, op, len, offer: flags.contains(Flags::OFFER).then_some(offer) }
            }
            Kind::Cts => {
                let caching =
                    if flags.contains(Flags::UNCACHED) { Caching::Bypass } else { Caching::Usual };
                Self::Cts { op: first, recv: second, len: size(next()?)?, caching }
            }
            Kind::Chunk => Self::Chunk { recv: first, at: size(second)? },
            Kind::Reply => Self::Reply { op: first, at: size(second)? },
            Kind::Ack => Self::Ack { op: first, fault: *FAULTS.get(size(second)?)? },
            Kind::Write => Self::Write { op: first, range: range()?, at: size(next()?)?, data },
            Kind::Read => Self::Read { op: first, range: range()? },
            Kind::Atomic => Self::Atomic {
                op: first,
                range: range()?,
                action: *AtomicOp::ALL.get(usize::from((second >> 8) as u8))?,
                element: *ElementType::ALL.get(usize::from(second as u8))?,
                fetches: flags.contains(Flags::FETCHES),
            },
        };
        Some((frame, grant, rest))
    }
}
