//! Combines the members' values, element by element.
//!
//! Short arrays are swapped whole, so that everyone has the result after the last round. Long ones are halved in each round,
//! so that each member combines only its own segment, which it then sends to those who want it. In a small group, the
//! shortest skip the rounds and go straight to everyone.

use std::ops::Range;
use std::slice;

use selvedge_core::{AtomicOp, Buffer, Element, Error, Result, SharedBuffer};

use super::butterfly::{self, Phase};
use super::lane::{Lane, Part, Sleeper};

/// With fewer bytes in a segment, the messages cost more than the halving saves.
const SHORTEST_SEGMENT: usize = 8 << 10;
/// With more bytes, the extra copies cost more than the rounds that they save.
const LONGEST_DIRECT: usize = 512;

pub(super) fn check<T: Element>(op: AtomicOp) -> Result<()> {
    let is_update =
        op.compares() || matches!(op, AtomicOp::Read | AtomicOp::Write | AtomicOp::Diff);
    if is_update || !op.applies_to(T::TYPE) {
        return Err(Error::invalid(format!("{op:?} is no reduction on {:?}", T::TYPE)));
    }
    Ok(())
}

/// A run of the result, from the element with this index on.
struct Piece {
    first: usize,
    bytes: Buffer,
}

/// What a member wanted of the result, and perhaps more. In a group of one it is empty.
#[derive(Default)]
pub(super) struct Reduced {
    own: Option<Piece>,
    others: Vec<Piece>,
}

impl Reduced {
    /// Copies it to `values`, which start at the element with index `first`.
    pub fn copy_to<T: Element>(&self, values: &mut [T], first: usize) {
        for piece in self.own.iter().chain(&self.others) {
            let held = piece.first..piece.first + piece.bytes.len() / size_of::<T>();
            if let Some(shared) = overlap(&held, &(first..first + values.len())) {
                T::bytes_of_mut(values)[bytes::<T>(&shared, first)]
                    .copy_from_slice(&piece.bytes[bytes::<T>(&shared, piece.first)]);
            }
        }
    }
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|shared| !shared.is_empty())
}

/// Where these elements lie in bytes that start at the element with index `first`.
fn bytes<T>(elements: &Range<usize>, first: usize) -> Range<usize> {
    (elements.start - first) * size_of::<T>()..(elements.end - first) * size_of::<T>()
}

/// The half of `whole` that `rank` keeps in the swap of `bit`.
fn half(whole: &Range<usize>, rank: usize, bit: usize) -> Range<usize> {
    let middle = whole.start.midpoint(whole.end);
    if rank & bit == 0 { whole.start..middle } else { middle..whole.end }
}

fn checked<T>(bytes: Buffer, elements: &Range<usize>) -> Result<Buffer> {
    match bytes.len() == elements.len() * size_of::<T>() {
        true => Ok(bytes),
        false => Err(Error::invalid("the members passed different numbers of values")),
    }
}

/// `wanted` gives the elements of the result that each rank is to have.
pub(super) async fn reduce<T: Element>(
    lane: &mut Lane<impl Sleeper>,
    op: AtomicOp,
    values: &[T],
    wanted: impl Fn(usize) -> Range<usize>,
) -> Result<Reduced> {
    let (rank, size) = (lane.rank, lane.size());
    if lane.is_small() && size_of_val(values) <= LONGEST_DIRECT {
        let own = reduce_directly(lane, op, values).await?.map(|bytes| Piece { first: 0, bytes });
        return Ok(Reduced { own, others: Vec::new() });
    }
    let is_long = size_of_val(values) / butterfly::core(size) >= SHORTEST_SEGMENT;
    let pairings = is_long.then(|| lane.pairings());
    let (mut range, mut held) = (0..values.len(), None::<Buffer>);
    for round in butterfly::rounds(rank, size) {
        let (given, kept) = match round.phase {
            Phase::Swap(bit) if is_long => {
                (half(&range, round.partner, bit), half(&range, rank, bit))
            }
            Phase::Unfold if is_long => {
                lane.play(round, Part::EMPTY).await?;
                continue;
            }
            _ => (range.clone(), range.clone()),
        };
        let own = held.as_deref().unwrap_or(T::bytes_of(values));
        let Some(theirs) =
            lane.play(round, Part::Copy(&own[bytes::<T>(&given, range.start)])).await?
        else {
            continue;
        };
        let mut theirs = checked::<T>(theirs, &kept)?;
        if round.phase != Phase::Unfold {
            combine::<T>(
                op,
                &mut theirs,
                &own[bytes::<T>(&kept, range.start)],
                round.partner < rank,
            );
        }
        (range, held) = (kept, Some(theirs));
    }
    let own = held.map(|bytes| Piece { first: range.start, bytes });
    match pairings {
        Some(pairings) => deal::<T>(lane, pairings, own, values.len(), wanted).await,
        None => Ok(Reduced { own, others: Vec::new() }),
    }
}

/// Every member combines all the values, in the order of the ranks. Since it sends before it waits, it
/// holds up nobody who has made another call.
async fn reduce_directly<T: Element>(
    lane: &mut Lane<impl Sleeper>,
    op: AtomicOp,
    values: &[T],
) -> Result<Option<Buffer>> {
    let (rank, own) = (lane.rank, T::bytes_of(values));
    lane.pairings().try_for_each(|(to, _)| lane.post(to, Part::Copy(own)))?;
    let mut held = None::<Buffer>;
    for from in 0..lane.size() {
        if from == rank {
            held.iter_mut().for_each(|held| combine::<T>(op, held, own, true));
        } else if let Some(theirs) = lane.finish(Some(from)).await? {
            let mut theirs = checked::<T>(theirs, &(0..values.len()))?;
            if from > 0 {
                combine::<T>(op, &mut theirs, held.as_deref().unwrap_or(own), false);
            }
            held = Some(theirs);
        }
    }
    Ok(held)
}

/// Sends each segment of `len` elements to those who want it.
async fn deal<T>(
    lane: &mut Lane<impl Sleeper>,
    pairings: impl Iterator<Item = (usize, usize)>,
    own: Option<Piece>,
    len: usize,
    wanted: impl Fn(usize) -> Range<usize>,
) -> Result<Reduced> {
    let (rank, size) = (lane.rank, lane.size());
    let moved = |from: usize, to: usize| {
        let segment = butterfly::bits(size).fold(0..len, |whole, bit| half(&whole, from, bit));
        overlap(&segment, &wanted(to)).filter(|_| from < butterfly::core(size))
    };
    let own = own.map(|Piece { first, bytes }| (first, SharedBuffer::new(bytes)));
    let mut others = Vec::new();
    for (to, from) in pairings {
        if let Some(((first, segment), given)) = own.as_ref().zip(moved(rank, to)) {
            lane.post(to, Part::Owned(segment.slice(bytes::<T>(&given, *first))?))?;
        }
        let coming = moved(from, rank);
        if let Some((theirs, coming)) =
            lane.finish(coming.as_ref().map(|_| from)).await?.zip(coming)
        {
            others.push(Piece { first: coming.start, bytes: checked::<T>(theirs, &coming)? });
        }
    }
    Ok(Reduced { own: own.map(|(first, segment)| Piece { first, bytes: segment.view() }), others })
}

/// Leaves the result in `theirs`. The lower rank's value goes first, so that both partners get the same bits.
fn combine<T: Element>(op: AtomicOp, theirs: &mut [u8], own: &[u8], are_theirs_first: bool) {
    #[inline(always)]
    fn each<T: Element>(theirs: &mut [u8], own: &[u8], apply: impl Fn(T, T) -> T) {
        let read = |bytes: &[u8]| {
            let mut value = T::truth(false);
            T::bytes_of_mut(slice::from_mut(&mut value)).copy_from_slice(bytes);
            value
        };
        for (theirs, own) in
            theirs.chunks_exact_mut(size_of::<T>()).zip(own.chunks_exact(size_of::<T>()))
        {
            theirs.copy_from_slice(T::bytes_of(&[apply(read(theirs), read(own))]));
        }
    }
    // With the operation known, the compiler can use vector instructions.
    macro_rules! with {
        ($op:expr) => {
            match are_theirs_first {
                true => each::<T>(theirs, own, |theirs, own| $op.apply(theirs, own, own)),
                false => each::<T>(theirs, own, |theirs, own| $op.apply(own, theirs, theirs)),
            }
        };
    }
    match op {
        AtomicOp::Sum => with!(AtomicOp::Sum),
        AtomicOp::Min => with!(AtomicOp::Min),
        AtomicOp::Max => with!(AtomicOp::Max),
        other => with!(other),
    }
}
