//! Damage to valid input, and plain garbage.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};

pub fn seeded(cases: u32) -> ProptestConfig {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(6), None);
    // A case that hangs takes a watchdog's time, and so would each attempt to shrink it.
    ProptestConfig {
        cases,
        rng_seed,
        failure_persistence,
        max_shrink_time: 60_000,
        ..Default::default()
    }
}

#[derive(Clone, Copy, Debug)]
enum Edit {
    Flip(u8),
    Set(u8),
    Insert(u8),
    Remove,
    Truncate,
}

/// A few edits, or none.
#[derive(Clone, Debug, Default)]
pub struct Damage(Vec<(Index, Edit)>);

pub fn damage() -> impl Strategy<Value = Damage> {
    let byte = || prop_oneof![any::<u8>(), select(&b"\0\x01\x02\x7f\x80\xff\n:/0"[..])];
    let edit = prop_oneof![
        4 => (0..8u8).prop_map(Edit::Flip),
        4 => byte().prop_map(Edit::Set),
        1 => byte().prop_map(Edit::Insert),
        1 => Just(Edit::Remove),
        1 => Just(Edit::Truncate),
    ];
    prop::collection::vec((any::<Index>(), edit), 0..4).prop_map(Damage)
}

impl Damage {
    pub fn to(&self, valid: impl AsRef<[u8]>) -> Vec<u8> {
        let mut bytes = valid.as_ref().to_vec();
        for (place, edit) in &self.0 {
            let at = place.index(bytes.len() + 1);
            match (*edit, bytes.get_mut(at)) {
                (Edit::Flip(bit), Some(byte)) => *byte ^= 1 << bit,
                (Edit::Set(value), Some(byte)) => *byte = value,
                (Edit::Insert(value), _) => bytes.insert(at, value),
                (Edit::Remove, Some(_)) => drop(bytes.remove(at)),
                _ => bytes.truncate(at),
            }
        }
        bytes
    }

    pub fn to_text(&self, valid: &str) -> String {
        String::from_utf8_lossy(&self.to(valid)).into_owned()
    }
}

/// What a stray write leaves. It is never all zeroes, which in shared memory mean silence.
#[derive(Clone, Copy, Debug)]
pub enum Garbage {
    Noise([u8; 16]),
    Byte(u8),
    /// One small number in every word.
    Word(u32),
}

pub fn garbage() -> impl Strategy<Value = Garbage> {
    prop_oneof![
        2 => any::<[u8; 16]>().prop_map(Garbage::Noise),
        1 => (1..=u8::MAX).prop_map(Garbage::Byte),
        1 => (1..5u32).prop_map(Garbage::Word),
    ]
}

impl Garbage {
    pub fn bytes(self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        match self {
            Self::Noise(seed) => {
                TestRng::from_seed(RngAlgorithm::XorShift, &seed).fill_bytes(&mut bytes)
            }
            Self::Byte(byte) => bytes.fill(byte),
            Self::Word(word) => bytes.as_chunks_mut().0.fill(word.to_ne_bytes()),
        }
        bytes
    }
}
