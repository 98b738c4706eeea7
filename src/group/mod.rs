//! Collective operations among a fixed set of processes.

mod call;
mod formation;
mod lane;
mod reach;
mod tree;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, iter};

use call::{Call, Step};
use lane::Lane;
use selvedge_core::{
    Address, AtomicOp, Buffer, Domain, Element, Endpoint, Error, Result, SharedBuffer,
};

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
/// survivor: at once in a call that waits for everyone, and otherwise in a later call. Members
/// that differ in the call, or in its root, operation, type or length, likewise get an
/// [`Error::Invalid`] that names two ranks and what each called. Every call but a fan-in waits for everyone.
///
/// A call that is refused for its own arguments is not made, and the group goes on.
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
        if !iter::zip(group.addresses(), addresses).all(|(a, b)| reach::stands_for(a, b)) {
            return Err(Error::invalid("the members were given different lists of addresses"));
        }
        Ok(group)
    }

    /// Forms a group knowing only rank 0's address. The members may start in any order.
    ///
    /// # Errors
    /// [`Error::Invalid`] if members on several hosts include one that listens on loopback.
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
        let (call, timeout) = (Call::plain(Step::Members), Some(options.join_timeout));
        lane.run(call, timeout, |lane| formation::form(lane, size, first))?;
        Ok(Self { lane, timeout: options.timeout })
    }

    /// This member's rank.
    pub fn rank(&self) -> usize {
        self.lane.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.lane.size()
    }

    /// The members' addresses, by rank, at which every member reaches them. One that listens on
    /// `0.0.0.0` is listed with an address of its host.
    pub fn addresses(&self) -> &[Address] {
        &self.lane.addresses
    }

    /// Returns once every member has called it.
    pub fn barrier(&mut self) -> Result<()> {
        let meet = |lane: &mut Lane| tree::combine(lane, Vec::new(), |_, _| Ok(()));
        self.lane.run(Call::plain(Step::Barrier), self.timeout, meet).map(drop)
    }

    /// On rank 0, returns once every member has called it. The others do not wait.
    pub fn fan_in(&mut self) -> Result<()> {
        self.lane.run(Call::plain(Step::FanIn), self.timeout, |lane| match lane.rank {
            0 => (1..lane.size()).try_for_each(|rank| lane.receive(rank).map(drop)),
            _ => lane.send([(0, Buffer::zeroed(0))]),
        })
    }

    /// Gives every member the bytes that rank `root` passes; the others pass `None`.
    /// They travel along a tree, and each member forwards them from one shared buffer. That lies in the
    /// domain's pool, so copy out what is to be kept for long.
    pub fn broadcast(&mut self, root: usize, bytes: Option<SharedBuffer>) -> Result<SharedBuffer> {
        if root >= self.size() || bytes.is_some() != (root == self.rank()) {
            return Err(Error::invalid(
                "a broadcast's root is a member, and the only one to pass bytes",
            ));
        }
        self.lane.run(Call::broadcast(root), self.timeout, |lane| tree::spread(lane, root, bytes))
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
        self.lane.run(Call::plain(Step::Allgather), self.timeout, |lane| {
            let all = tree::combine(lane, own, append)?;
            unpack(&all, lane.size()).ok_or(Error::invalid("a member sent a malformed allgather"))
        })
    }

    /// Replaces each value by `op` applied across the members. All get the very same result.
    /// A failure leaves the values as they were.
    pub fn allreduce<T: Element>(&mut self, op: AtomicOp, values: &mut [T]) -> Result<()> {
        if op.compares()
            || matches!(op, AtomicOp::Read | AtomicOp::Write | AtomicOp::Diff)
            || !op.applies_to(T::TYPE)
        {
            return Err(Error::invalid(format!("{op:?} is no reduction on {:?}", T::TYPE)));
        }
        let own = T::bytes_of(values).to_vec();
        let (mut ours, mut theirs) = (values.to_vec(), values.to_vec());
        let len = own.len();
        let check = |other: &[u8]| match other.len() == len {
            true => Ok(()),
            false => Err(Error::invalid("the members passed different numbers of values")),
        };
        let combine = |own: &mut Vec<u8>, other: &[u8]| {
            check(other)?;
            T::bytes_of_mut(&mut theirs).copy_from_slice(other);
            iter::zip(&mut ours, &theirs)
                .for_each(|(own, other)| *own = op.apply(*own, *other, *other));
            own.copy_from_slice(T::bytes_of(&ours));
            Ok(())
        };
        let call = Call::allreduce(op, T::TYPE, values.len());
        let all = self.lane.run(call, self.timeout, |lane| {
            let all = tree::combine(lane, own, combine)?;
            check(&all).map(|()| all)
        })?;
        T::bytes_of_mut(values).copy_from_slice(&all);
        Ok(())
    }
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
