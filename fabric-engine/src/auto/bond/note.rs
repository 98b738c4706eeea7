//! The frames that the two ends of a bond exchange for themselves. No engine frame is of these kinds.

use selvedge_core::Address;
use selvedge_core::provider::{Span, random_u64};

use super::order::{Generation, Position};
use crate::wire::{FrameHeader, VERSION};

/// The dialer numbers a bond's connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::auto) struct RailId(pub u16);

/// Drawn at random by one end of a bond.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::auto) struct Nonce(pub u64);

impl Nonce {
    pub fn draw() -> selvedge_core::Result<Self> {
        // On the wire, 0 stands for none.
        random_u64().map(|word| Self(word | 1))
    }
}

/// A connection's first frame.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::auto) struct Join {
    pub dialer: Nonce,
    /// Known once any rail has joined. No new bond is then made.
    pub acceptor: Option<Nonce>,
    pub rail: RailId,
    /// Whom it calls, and on which of that address's rails.
    pub address: Address,
    pub place: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::auto) enum Note {
    Join(Join),
    Joined(Nonce),
    /// There is no such endpoint or bond here, or else the versions differ.
    Refused {
        version: u16,
    },
    /// The place of this rail's next frame. Those after it follow on.
    At(Position),
    /// So many more stripes have come on this rail.
    Got(usize),
    /// The sender has dropped a rail, and sends no more frames of this generation.
    Lost(Generation, RailId),
    /// Part of a frame that is too long for its rail.
    Fragment {
        bytes: Vec<u8>,
        is_last: bool,
    },
}

const JOIN: u8 = 0xf0;
const JOINED: u8 = 0xf1;
const REFUSED: u8 = 0xf2;
const AT: u8 = 0xf3;
const GOT: u8 = 0xf4;
const LOST: u8 = 0xf5;
const FRAGMENT: u8 = 0xf6;

impl Note {
    pub const REFUSAL: Self = Self::Refused { version: VERSION as u16 };

    #[inline]
    pub fn is_one(header: FrameHeader) -> bool {
        header.0[0] as u8 >= JOIN
    }

    /// The first word holds the kind, a small number, the version and a rail.
    pub fn encode(&self) -> (FrameHeader, &[u8]) {
        let none = RailId::default();
        let (kind, small, rail, words, payload): (_, u8, _, _, &[u8]) = match self {
            Self::Join(Join { dialer, acceptor, rail, address, place }) => {
                let words = [dialer.0, acceptor.map_or(0, |nonce| nonce.0)];
                (JOIN, *place as u8, *rail, words, address.as_str().as_bytes())
            }
            Self::Joined(nonce) => (JOINED, 0, none, [nonce.0, 0], &[]),
            Self::Refused { .. } => (REFUSED, 0, none, [0, 0], &[]),
            Self::At(Position { generation, frame }) => (AT, 0, none, [generation.0, *frame], &[]),
            Self::Got(stripes) => (GOT, 0, none, [*stripes as u64, 0], &[]),
            Self::Lost(generation, rail) => (LOST, 0, *rail, [generation.0, 0], &[]),
            Self::Fragment { bytes, is_last } => (FRAGMENT, (*is_last).into(), none, [0, 0], bytes),
        };
        let control =
            u64::from(kind) | u64::from(small) << 8 | VERSION << 16 | u64::from(rail.0) << 32;
        (FrameHeader([control, words[0], words[1]]), payload)
    }

    /// `None` if it is malformed, or of another version and no refusal.
    pub fn decode(
        FrameHeader([control, first, second]): FrameHeader,
        payload: Span<'_>,
    ) -> Option<Self> {
        let (small, version, rail) =
            ((control >> 8) as u8, (control >> 16) as u16, RailId((control >> 32) as u16));
        Some(match control as u8 {
            REFUSED => Self::Refused { version },
            _ if u64::from(version) != VERSION => return None,
            JOIN => Self::Join(Join {
                dialer: Nonce(first),
                acceptor: (second != 0).then_some(Nonce(second)),
                rail,
                address: String::from_utf8(payload.to_vec()).ok()?.parse().ok()?,
                place: small.into(),
            }),
            JOINED => Self::Joined(Nonce(first)),
            AT => Self::At(Position { generation: Generation(first), frame: second }),
            GOT => Self::Got(first as usize),
            LOST => Self::Lost(Generation(first), rail),
            FRAGMENT => Self::Fragment { bytes: payload.to_vec(), is_last: small != 0 },
            _ => return None,
        })
    }
}

#[test]
fn every_note_survives_the_wire_and_only_a_refusal_crosses_versions() {
    let (address, rail, generation) = ("auto://a:1/b".parse().unwrap(), RailId(3), Generation(4));
    for note in [
        Note::Join(Join { dialer: Nonce(1), acceptor: Some(Nonce(2)), rail, address, place: 5 }),
        Note::Joined(Nonce(6)),
        Note::REFUSAL,
        Note::At(Position { generation, frame: 7 }),
        Note::Got(8),
        Note::Lost(generation, rail),
        Note::Fragment { bytes: vec![9], is_last: true },
    ] {
        let (mut header, payload) = note.encode();
        assert!(Note::is_one(header));
        assert_eq!(Note::decode(header, payload.into()).as_ref(), Some(&note));
        header.0[0] += 1 << 16;
        assert_eq!(Note::decode(header, payload.into()).is_some(), note == Note::REFUSAL);
    }
}
