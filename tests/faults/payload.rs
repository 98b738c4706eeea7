//! Payloads that a receiver can check from their remote CQ data alone.

use std::sync::LazyLock;

use selvedge::{Buffer, Completion, Domain};

/// A prime, so that a piece which lands a whole number of frames out of place shows.
const PERIOD: usize = 16_381;

/// Two periods, so that one can start anywhere.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut period = vec![0; PERIOD];
    fastrand::Rng::with_seed(0).fill(&mut period);
    period.repeat(2)
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Pool,
    Heap,
    Either,
}

impl Source {
    pub fn alloc(self, domain: &dyn Domain, len: usize, dice: &mut fastrand::Rng) -> Buffer {
        if self == Self::Pool || self == Self::Either && dice.bool() {
            domain.alloc(len).unwrap()
        } else {
            Buffer::zeroed(len)
        }
    }
}

/// Names a payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub number: u32,
    pub len: usize,
}

impl Stamp {
    pub fn word(self) -> u64 {
        u64::from(self.number) << 32 | self.len as u64
    }

    /// The stamp of a message that arrived, whose bytes must agree with it.
    #[track_caller]
    pub fn of(entry: &Completion, buffer: &[u8]) -> Self {
        let word = entry.data().expect("every message has a stamp");
        let stamp = Self { number: (word >> 32) as u32, len: word as u32 as usize };
        stamp.check(&buffer[..entry.len()]);
        stamp
    }

    fn period(self) -> &'static [u8] {
        &NOISE[self.number as usize * 7919 % PERIOD..][..PERIOD]
    }

    pub fn fill(self, mut buffer: Buffer) -> Buffer {
        for piece in buffer.chunks_mut(PERIOD) {
            piece.copy_from_slice(&self.period()[..piece.len()]);
        }
        buffer
    }

    pub fn bytes(self) -> Buffer {
        self.fill(Buffer::zeroed(self.len))
    }

    #[track_caller]
    pub fn check(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len, "{self:?} has another length");
        let wrong = bytes.chunks(PERIOD).position(|piece| !self.period().starts_with(piece));
        assert_eq!(wrong.map(|piece| piece * PERIOD), None, "{self:?} is damaged after this byte");
    }
}
