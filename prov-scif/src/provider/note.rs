//! What goes over a link's stream: tokens and wake-ups. Frames never do.

use selvedge_engine::Cause;
use selvedge_engine::cause::{cut_off, other_version};

use super::loans::RegionWindow;
use crate::Token;

/// The version of these notes and of the windows' layout. A greeting's first bytes never change.
const VERSION: u8 = 4;
const GREETING: &[u8] = b"selvedge";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Note {
    /// The first note each way, with the window of the sender's ring.
    Greeting(Token),
    /// The ring has frames or space.
    Bell,
    /// The sender has a frame that is too large for the ring.
    WantBulk,
    /// The answer: the window for such frames.
    Bulk(Token),
    /// The oldest slot of that window is free again.
    Freed,
    /// The sender would read or write a region by itself.
    WantRegion { key: u64 },
    /// The answer, if the region can be a window.
    Region { key: u64, place: RegionWindow },
}

impl Note {
    pub fn append_to(self, out: &mut Vec<u8>) {
        match self {
            Self::Greeting(token) => out.extend([GREETING, &[VERSION], &token.to_bytes()].concat()),
            Self::Bell => out.push(1),
            Self::WantBulk => out.push(2),
            Self::Bulk(token) => out.extend([3].into_iter().chain(token.to_bytes())),
            Self::Freed => out.push(4),
            Self::WantRegion { key } => out.extend([5].into_iter().chain(key.to_le_bytes())),
            Self::Region { key, place: RegionWindow { window, first_offset } } => out.extend(
                [&[6][..], &key.to_le_bytes(), &first_offset.to_le_bytes(), &window.to_bytes()]
                    .concat(),
            ),
        }
    }

    /// The note at the front of `bytes` and its length, once it is whole.
    pub fn read(bytes: &[u8]) -> Result<Option<(Self, usize)>, Cause> {
        let malformed = || cut_off("a malformed note");
        let with_token = |at: usize, note: &dyn Fn(Token) -> Self| {
            let token = bytes.get(at..at + Token::LEN).map(Token::from_bytes).transpose();
            Ok(token.map_err(|_| malformed())?.map(|token| (note(token), at + Token::LEN)))
        };
        let word = |at: usize| bytes.get(at..)?.first_chunk().copied().map(u64::from_le_bytes);
        match (bytes, bytes.strip_prefix(GREETING)) {
            ([1, ..], _) => Ok(Some((Self::Bell, 1))),
            ([2, ..], _) => Ok(Some((Self::WantBulk, 1))),
            ([3, ..], _) => with_token(1, &Self::Bulk),
            ([4, ..], _) => Ok(Some((Self::Freed, 1))),
            ([5, ..], _) => Ok(word(1).map(|key| (Self::WantRegion { key }, 9))),
            ([6, ..], _) => word(1).zip(word(9)).map_or(Ok(None), |(key, first_offset)| {
                with_token(17, &|window| Self::Region {
                    key,
                    place: RegionWindow { window, first_offset },
                })
            }),
            (_, Some([VERSION, ..])) => with_token(GREETING.len() + 1, &Self::Greeting),
            (_, Some([version, ..])) => Err(other_version("scif", *version, VERSION)),
            _ if GREETING.starts_with(bytes) => Ok(None),
            _ => Err(malformed()),
        }
    }

    /// Enough of a greeting for a peer of another version to name ours.
    pub fn append_refusal_to(out: &mut Vec<u8>) {
        out.extend([GREETING, &[VERSION]].concat());
    }
}
