//! The rounds that every call but a fan-in begins with. In each, a member trades a message with one other, and
//! after the last it has heard from everyone, through others.
//!
//! Whatever the call, a member waits for the same partners in the same order. So those who make
//! different calls still hear from each other, and nobody gets through unless all agreed.

/// The ranks that swap: as many as the largest power of two. Each of the rest has a twin among them.
pub(super) fn core(size: usize) -> usize {
    1 << size.max(1).ilog2()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// A rank outside the core sends to its twin.
    Fold,
    /// Two ranks that differ in this bit send to each other.
    Swap(usize),
    /// The twin answers.
    Unfold,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    pub phase: Phase,
    pub partner: usize,
    pub sends: bool,
    pub receives: bool,
}

pub(super) fn rounds(rank: usize, size: usize) -> impl Iterator<Item = Round> {
    let (twin, is_core) = (rank ^ core(size), rank < core(size));
    let with_twin = |phase, sends: bool| {
        (twin < size).then_some(Round { phase, partner: twin, sends, receives: !sends })
    };
    let swap = move |bit| Round {
        phase: Phase::Swap(bit),
        partner: rank ^ bit,
        sends: true,
        receives: true,
    };
    let swaps = bits(if is_core { size } else { 1 }).map(swap);
    with_twin(Phase::Fold, !is_core)
        .into_iter()
        .chain(swaps)
        .chain(with_twin(Phase::Unfold, is_core))
}

/// Those of the swaps, in their order.
pub(super) fn bits(size: usize) -> impl Iterator<Item = usize> {
    (0..core(size).ilog2()).map(|place| 1 << place)
}

impl Phase {
    /// Whether what started at `root` has come to `rank` before this round.
    pub fn has_reached(self, rank: usize, root: usize, size: usize) -> bool {
        match self {
            Self::Fold => rank == root,
            Self::Swap(bit) => rank ^ (root % core(size)) < bit,
            Self::Unfold => rank == root || rank < core(size),
        }
    }
}

#[test]
fn every_send_has_its_receive_and_a_broadcast_reaches_each_rank_once() {
    for size in 1..20 {
        for (rank, round) in
            (0..size).flat_map(|rank| rounds(rank, size).map(move |round| (rank, round)))
        {
            let theirs =
                rounds(round.partner, size).find(|theirs| theirs.phase == round.phase).unwrap();
            assert_eq!(
                (theirs.partner, theirs.sends, theirs.receives),
                (rank, round.receives, round.sends)
            );
        }
        for (root, rank) in (0..size).flat_map(|root| (0..size).map(move |rank| (root, rank))) {
            let brings = |round: &Round| {
                let has = |rank| round.phase.has_reached(rank, root, size);
                round.receives && has(round.partner) && !has(rank)
            };
            assert_eq!(rounds(rank, size).filter(brings).count(), usize::from(rank != root));
        }
    }
}
