//! Frames written word by word, as a peer with no engine would.

use selvedge_core::{Address, EndpointType};
use selvedge_engine::FrameHeader;

use crate::link::Frame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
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
}

pub const TAG: u64 = 1 << 9;
pub const DATA: u64 = 1 << 10;
pub const ACK: u64 = 1 << 11;
pub const OFFER: u64 = 1 << 12;
pub const FETCHES: u64 = 1 << 13;
pub const ONE_CREDIT: u64 = 1 << 32;
/// An atomic's second word.
pub const SUM_OF_U64: u64 = 2 << 8 | 7;
pub const MAX_BODY: usize = 384;

impl Kind {
    /// `control` holds the flags and credit. There are at least two `words`.
    pub fn frame(self, control: u64, words: &[u64], body: &[u8]) -> Frame {
        let prefix = words[2..].iter().flat_map(|word| word.to_le_bytes());
        let header = FrameHeader([self as u64 | control, words[0], words[1]]);
        (header, prefix.chain(body.iter().copied()).collect())
    }

    pub fn is_of(self, (header, _): &Frame) -> bool {
        header.0[0] as u8 == self as u8
    }
}

/// The header's words, and then the payload's. Those that are missing are 0.
pub fn words((header, payload): &Frame) -> [u64; 8] {
    let prefix = payload.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    let mut words = header.0.into_iter().chain(prefix);
    [0; 8].map(|_| words.next().unwrap_or(0))
}

pub fn hello(kind: EndpointType, address: &Address, identity: u64) -> Frame {
    let code = EndpointType::ALL.iter().position(|other| *other == kind).unwrap() as u64;
    let address = address.as_str().as_bytes();
    Kind::Hello.frame(0, &[3, code << 32 | address.len() as u64, identity, 0, 0], address)
}

fn pieces(kind: Kind, id: u64, len: u64) -> impl Iterator<Item = Frame> {
    let piece = move |at| kind.frame(0, &[id, at], &[7; MAX_BODY][..MAX_BODY.min((len - at) as _)]);
    (0..len).step_by(MAX_BODY).map(piece)
}

/// What an honest peer would say to `heard`.
pub fn answers(heard: &Frame, expects_accept: bool) -> Vec<Frame> {
    let ([control, a, b, c, d, e, f, _], len) = (words(heard), heard.1.len() as u64);
    let (is, has) = (|kind: Kind| kind.is_of(heard), |flag| control & flag != 0);
    let done = |op| Kind::Ack.frame(0, &[op, 0], &[]);
    if is(Kind::Hello) && expects_accept {
        vec![Kind::Accept.frame(0, &[0, 0], &[0; 8])]
    } else if is(Kind::Eager) && has(ACK) {
        vec![Kind::Ack.frame((len - 8 + 192) * ONE_CREDIT, &[c, 0], &[])]
    } else if is(Kind::Eager) {
        vec![Kind::Credit.frame((len + 192) * ONE_CREDIT, &[0, 0], &[])]
    } else if is(Kind::Rts) {
        vec![Kind::Cts.frame(0, &[c, 0, d], &[]), done(c)]
    } else if is(Kind::Cts) {
        pieces(Kind::Chunk, b, c).collect()
    } else if is(Kind::Read) || is(Kind::Atomic) && has(FETCHES) {
        pieces(Kind::Reply, a, e).chain([done(a)]).collect()
    } else if is(Kind::Write) && f + (len - 32) == e {
        vec![done(a)]
    } else {
        Vec::new()
    }
}

/// Values at which a check on a length, an offset or an id could be wrong.
pub const EDGES: [u64; 14] = [
    0,
    1,
    2,
    8,
    4088,
    4096,
    4097,
    u32::MAX as u64,
    1 << 32,
    1 << 44,
    i64::MAX as u64,
    1 << 63,
    u64::MAX - 7,
    u64::MAX,
];

/// One change to a frame.
#[derive(Clone, Copy, Debug)]
pub enum Lie {
    Set { word: usize, value: u64 },
    Add { word: usize, amount: i8 },
    Flip { bit: usize },
    Kind(u8),
    Resize(usize),
    Omit,
    Repeat,
}

impl Lie {
    /// Tells it of the `choice`th frame.
    pub fn tell(self, frames: &mut Vec<Frame>, choice: usize) {
        let Some(index) = choice.checked_rem(frames.len()) else { return };
        let frame = &mut frames[index];
        let mut change = |word: usize, change: &dyn Fn(u64) -> u64| {
            let value = change(words(frame)[word]);
            match word.checked_sub(3) {
                None => frame.0.0[word] = value,
                Some(word) => {
                    let place = frame.1.as_chunks_mut().0.get_mut(word);
                    place.into_iter().for_each(|place| *place = value.to_le_bytes());
                }
            }
        };
        match self {
            Self::Set { word, value } => change(word, &|_| value),
            Self::Add { word, amount } => change(word, &|old| old.wrapping_add(amount as u64)),
            Self::Flip { bit } => change(bit / 64, &|old| old ^ 1 << (bit % 64)),
            Self::Kind(kind) => change(0, &|old| old & !0xff | u64::from(kind)),
            Self::Resize(len) => frame.1.resize(len, 0),
            Self::Omit => drop(frames.remove(index)),
            Self::Repeat => frames.insert(index, frames[index].clone()),
        }
    }
}
