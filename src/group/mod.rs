//! Collective operations among a fixed set of processes.

mod formation;
mod lane;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use lane::{Lane, Step};
use selvedge_core::{Address, AtomicOp, Domain, Element, Endpoint, Error, Result, SharedBuffer};

/// How to form a [`Group`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupOptions {
    lane: u16,
    join_timeout: Duration,
    timeout: Option<Duration>,
}

impl Default for GroupOptions {
    fn default() -> Self {
        Self { lane: 1, join_timeout: Duration::from_secs(60), timeout: None }
    }
}

impl GroupOptions {
    /// Lane 1, a minute to form, and no time limit on operations.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the [lane](crate::EndpointOptions::lane). Each group on an endpoint needs its own.
    pub fn lane(self, lane: u16) -> Self {
        Self { lane, ..self }
    }

    /// Sets how long to wait for the other members to start.
    pub fn join_timeout(self, join_timeout: Duration) -> Self {
        Self { join_timeout, ..self }
    }

    /// Limits each operation, so that a member that is stuck but alive is an error too.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

/// A fixed set of processes, ranked from 0, that make the same calls in the same order.
///
/// A group runs on a lane of a reliable connectionless endpoint. It has a queue and an address
/// vector of its own, so it never matches the program's receives or takes its entries.
///
/// A failure ends the group. A member's death is an [`Error::PeerGone`] that names it on every
/// survivor: at once in a call that waits for everyone, and otherwise in a later call.
pub struct Group {
    lane: Lane,
    timeout: Option<Duration>,
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

impl Group {
    /// Forms a group in which each member's rank is the place of its endpoint in `addresses`.
    pub fn from_addresses(
        domain: &Arc<dyn Domain>,
        endpoint: &Arc<dyn Endpoint>,
        addresses: &[Address],
        options: &GroupOptions,
    ) -> Result<Self> {
        let own = endpoint.address();
        let rank = addresses.iter().position(|address| address == own);
        let rank =
            rank.ok_or_else(|| Error::invalid(format!("{own} is not in the group's list")))?;
        let group = Self::join(domain, endpoint, rank, addresses.len(), &addresses[0], options)?;
        if group.addresses() != addresses {
            return Err(Error::invalid("the members were given different lists of addresses"));
        }
        Ok(group)
    }

    /// Forms a group knowing only rank 0's address. The members may start in any order.
    pub fn join(
        domain: &Arc<dyn Domain>,
        endpoint: &Arc<dyn Endpoint>,
        rank: usize,
        size: usize,
        first: &Address,
        options: &GroupOptions,
    ) -> Result<Self> {
        if rank >= size {
            return Err(Error::invalid(format!("a group of {size} has no rank {rank}")));
        }
        let mut lane = Lane::open(domain, endpoint, options.lane, rank)?;
        lane.run(Some(options.join_timeout), |lane| formation::form(lane, size, first))?;
        Ok(Self { lane, timeout: options.timeout })
    }

    /// This member's rank.
    pub fn rank(&self) -> usize {
        self.lane.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.lane.addresses.len()
    }

    /// The members' addresses, by rank.
    pub fn addresses(&self) -> &[Address] {
        &self.lane.addresses
    }

    /// Returns once every member has called it.
    pub fn barrier(&mut self) -> Result<()> {
        self.lane
            .run(self.timeout, |lane| up_and_down(lane, Step::Barrier, Vec::new(), |_, _| Ok(())))
            .map(drop)
    }

    /// On rank 0, returns once every member has called it. The others do not wait.
    pub fn fan_in(&mut self) -> Result<()> {
        self.lane.run(self.timeout, |lane| match lane.rank {
            0 => (1..lane.addresses.len())
                .try_for_each(|rank| lane.receive(rank, Step::FanIn).map(drop)),
            _ => lane.send([0], Step::FanIn, &SharedBuffer::new(Vec::new())),
        })
    }

    /// Gives every member the bytes that rank `root` passes; the others pass `None`.
    /// They travel along a tree, and each member forwards them from one shared buffer.
    pub fn broadcast(&mut self, root: usize, bytes: Option<SharedBuffer>) -> Result<SharedBuffer> {
        if root >= self.size() || bytes.is_some() != (root == self.rank()) {
            return Err(Error::invalid(
                "a broadcast's root is a member, and the only one to pass bytes",
            ));
        }
        self.lane.run(self.timeout, |lane| spread(lane, Step::Broadcast, root, bytes))
    }

    /// Gives every member each member's bytes, by rank. Their lengths may differ.
    pub fn allgather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let own =
            [[self.rank() as u64, bytes.len() as u64].map(u64::to_le_bytes).as_flattened(), bytes]
                .concat();
        let append = |all: &mut Vec<u8>, more: &[u8]| {
            all.extend_from_slice(more);
            Ok(())
        };
        self.lane.run(self.timeout, |lane| {
            let all = up_and_down(lane, Step::Allgather, own, append)?;
            unpack(&all, lane.addresses.len())
                .ok_or(Error::invalid("a member sent a malformed allgather"))
        })
    }

    /// Replaces each value by `op` applied across the members. All get the very same result.
    pub fn allreduce<T: Element>(&mut self, op: AtomicOp, values: &mut [T]) -> Result<()> {
        if op.compares()
            || matches!(op, AtomicOp::Read | AtomicOp::Write | AtomicOp::Diff)
            || !op.applies_to(T::TYPE)
        {
            return Err(Error::invalid(format!("{op:?} is no reduction on {:?}", T::TYPE)));
        }
        let (own, mut theirs) = (T::bytes_of(values).to_vec(), values.to_vec());
        let len = own.len();
        let check = |other: &[u8]| match other.len() == len {
            true => Ok(()),
            false => Err(Error::invalid("the members passed different numbers of values")),
        };
        let combine = |own: &mut Vec<u8>, other: &[u8]| {
            check(other)?;
            T::bytes_of_mut(&mut theirs).copy_from_slice(other);
            iter::zip(&mut *values, &theirs)
                .for_each(|(own, other)| *own = op.apply(*own, *other, *other));
            own.copy_from_slice(T::bytes_of(values));
            Ok(())
        };
        let all = self.lane.run(self.timeout, |lane| {
            let all = up_and_down(lane, Step::Allreduce, own, combine)?;
            check(&all).map(|()| all)
        })?;
        T::bytes_of_mut(values).copy_from_slice(&all);
        Ok(())
    }
}

// Every operation but fan-in uses one binary tree, with rank 0 at the top.

fn parent(rank: usize) -> Option<usize> {
    rank.checked_sub(1).map(|rank| rank / 2)
}

fn children(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    2 * rank + 1..size.min(2 * rank + 3)
}

fn neighbours(rank: usize, size: usize) -> impl Iterator<Item = usize> {
    parent(rank).into_iter().chain(children(rank, size))
}

/// Combines the members' bytes on their way up the tree, and spreads the result.
fn up_and_down(
    lane: &mut Lane,
    step: Step,
    mut own: Vec<u8>,
    mut combine: impl FnMut(&mut Vec<u8>, &[u8]) -> Result<()>,
) -> Result<SharedBuffer> {
    for child in children(lane.rank, lane.addresses.len()) {
        combine(&mut own, &lane.receive(child, step)?)?;
    }
    let own = SharedBuffer::new(own);
    lane.send(parent(lane.rank), step, &own)?;
    spread(lane, step, 0, (lane.rank == 0).then_some(own))
}

/// Passes bytes along the tree's edges, away from `root`.
fn spread(
    lane: &mut Lane,
    step: Step,
    root: usize,
    bytes: Option<SharedBuffer>,
) -> Result<SharedBuffer> {
    let rank = lane.rank;
    let below = iter::successors(Some(root), |rank| parent(*rank))
        .find(|above| parent(*above) == Some(rank));
    let source = below.or(parent(rank)).unwrap_or(root);
    let (bytes, source) = match bytes {
        Some(bytes) => (bytes, None),
        None => (SharedBuffer::new(lane.receive(source, step)?), Some(source)),
    };
    lane.send(
        neighbours(rank, lane.addresses.len()).filter(|next| Some(*next) != source),
        step,
        &bytes,
    )?;
    Ok(bytes)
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
