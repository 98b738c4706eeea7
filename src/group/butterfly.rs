//! The binary tree, with rank 0 at the top, that every call but a fan-in goes up and then down.
//!
//! Whatever the call, a member waits for the same neighbours in the same order. So those who make
//! different calls still hear from each other, and nothing comes down unless all agreed.

use selvedge_core::{Buffer, Result, SharedBuffer};

use super::lane::{Lane, Sleeper};

fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|rank| rank / 2)
}

fn children(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    2 * rank + 1..size.min(2 * rank + 3)
}

pub(super) fn neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    parent(rank).into_iter().chain(children(rank, size))
}

/// Combines the members' bytes on their way up, and gives every member the result.
pub(super) async fn combine(
    lane: &mut Lane<impl Sleeper>,
    mut own: Vec<u8>,
    mut add: impl FnMut(&mut Vec<u8>, &[u8]) -> Result<()>,
) -> Result<SharedBuffer> {
    for child in children(lane.rank, lane.size()) {
        add(&mut own, &lane.receive(child).await?)?;
    }
    let own = SharedBuffer::new(own);
    let all = ask_parent(lane, own.view()).await?.unwrap_or(own);
    lane.send(children(lane.rank, lane.size()).map(|child| (child, all.view()))).await?;
    Ok(all)
}

/// Gives every member the root's bytes. They cross each edge once, and an empty message the other way.
pub(super) async fn spread(
    lane: &mut Lane<impl Sleeper>,
    root: usize,
    mut bytes: Option<SharedBuffer>,
) -> Result<SharedBuffer> {
    let empty = || Buffer::zeroed(0);
    let leads_to_root =
        |child| std::iter::successors(Some(root), |rank| parent(*rank)).any(|rank| rank == child);
    for child in children(lane.rank, lane.size()) {
        let heard = lane.receive(child).await?;
        if leads_to_root(child) {
            bytes = Some(SharedBuffer::new(heard));
        }
    }
    let answer = ask_parent(lane, bytes.as_ref().map_or_else(empty, SharedBuffer::view)).await?;
    let bytes = bytes.or(answer).expect("the root is rank 0 or below it");
    let share = |child| (child, if leads_to_root(child) { empty() } else { bytes.view() });
    lane.send(children(lane.rank, lane.size()).map(share)).await?;
    Ok(bytes)
}

/// Sends `bytes` up, and returns what comes down. Rank 0 has nobody to ask.
async fn ask_parent(lane: &mut Lane<impl Sleeper>, bytes: Buffer) -> Result<Option<SharedBuffer>> {
    let Some(parent) = parent(lane.rank) else { return Ok(None) };
    lane.send([(parent, bytes)]).await?;
    lane.receive(parent).await.map(|answer| Some(SharedBuffer::new(answer)))
}
