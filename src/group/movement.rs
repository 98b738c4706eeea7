//! The calls that move bytes and combine none.

use selvedge_core::{Element, Error, Result, SharedBuffer};

use super::butterfly::{Phase, rounds};
use super::lane::{Lane, Part, Sleeper};

pub(super) async fn barrier(lane: &mut Lane<impl Sleeper>) -> Result<()> {
    for round in rounds(lane.rank, lane.size()) {
        lane.play(round, Part::EMPTY).await?;
    }
    Ok(())
}

pub(super) async fn fan_in(lane: &mut Lane<impl Sleeper>) -> Result<()> {
    if lane.rank > 0 {
        lane.post(0, Part::EMPTY)?;
        return lane.finish(None).await.map(drop);
    }
    for rank in 1..lane.size() {
        lane.finish(Some(rank)).await?;
    }
    Ok(())
}

/// The bytes come to each member once. All other messages are empty.
pub(super) async fn broadcast(
    lane: &mut Lane<impl Sleeper>,
    root: usize,
    mut bytes: Option<SharedBuffer>,
) -> Result<SharedBuffer> {
    let size = lane.size();
    for round in rounds(lane.rank, size) {
        let partner_has = round.phase.has_reached(round.partner, root, size);
        let given = bytes.as_ref().filter(|_| !partner_has).map(SharedBuffer::view);
        let heard = lane.play(round, given.map_or(Part::EMPTY, Part::Owned)).await?;
        bytes = bytes.or(heard.filter(|_| partner_has).map(SharedBuffer::new));
    }
    Ok(bytes.expect("the rounds reach every rank"))
}

pub(super) async fn allgather(lane: &mut Lane<impl Sleeper>, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
    let lead = [lane.rank as u64, bytes.len() as u64].map(u64::to_le_bytes);
    let mut records = [lead.as_flattened(), bytes].concat();
    for round in rounds(lane.rank, lane.size()) {
        if let Some(heard) = lane.play(round, Part::Copy(&records)).await? {
            if round.phase == Phase::Unfold {
                records.clear();
            }
            records.extend_from_slice(&heard);
        }
    }
    unpack(&records, lane.size()).ok_or(Error::invalid("a member sent a malformed allgather"))
}

/// Splits records of rank, length and bytes. There must be one for each rank, and nothing more.
fn unpack(mut all: &[u8], size: usize) -> Option<Vec<Vec<u8>>> {
    let mut parts = vec![None; size];
    for _ in 0..size {
        let (rank, rest) = all.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let bytes;
        (bytes, all) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
        *parts.get_mut(u64::from_le_bytes(*rank) as usize)? = Some(bytes.to_vec());
    }
    if all.is_empty() { parts.into_iter().collect() } else { None }
}

/// Once all have agreed, sends `part_for(rank)` straight to each rank that has one. Returns what came from the
/// ranks that are `awaited`, by rank.
pub(super) async fn exchange<'a, T: Element>(
    lane: &mut Lane<impl Sleeper>,
    part_for: impl Fn(usize) -> Option<&'a [T]>,
    is_awaited: impl Fn(usize) -> bool,
) -> Result<Vec<Vec<T>>> {
    let pairings = lane.pairings();
    barrier(lane).await?;
    let mut parts = vec![Vec::new(); lane.size()];
    parts[lane.rank] = part_for(lane.rank).unwrap_or_default().to_vec();
    for (to, from) in pairings {
        if let Some(part) = part_for(to) {
            lane.post(to, Part::Copy(T::bytes_of(part)))?;
        }
        if let Some(heard) = lane.finish(is_awaited(from).then_some(from)).await? {
            if !heard.len().is_multiple_of(size_of::<T>()) {
                return Err(Error::invalid(format!("rank {from} sent part of a value")));
            }
            parts[from] = vec![T::truth(false); heard.len() / size_of::<T>()];
            T::bytes_of_mut(&mut parts[from]).copy_from_slice(&heard);
        }
    }
    Ok(parts)
}
