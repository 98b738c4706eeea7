//! A group's calls. They are futures, which with a [`Blocking`](super::Blocking) sleeper are never pending.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use selvedge_core::{
    Address, AtomicOp, Buffer, Domain, Element, Endpoint, Error, Result, SharedBuffer,
};

use super::call::{Call, Step};
use super::lane::{Lane, Sleeper};
use super::{GroupOptions, formation, reach, tree};

pub(crate) struct Collectives<S> {
    lane: Lane<S>,
    timeout: Option<Duration>,
}

impl<S: Sleeper> Collectives<S> {
    pub async fn from_addresses(
        domain: &Arc<dyn Domain>,
        endpoint: &Arc<dyn Endpoint>,
        addresses: &[Address],
        options: &GroupOptions,
    ) -> Result<Self> {
        let own = endpoint.address();
        let rank = addresses.iter().position(|address| address == own);
        let rank =
            rank.ok_or_else(|| Error::invalid(format!("{own} is not in the group's list")))?;
        let group =
            Self::join(domain, endpoint, rank, addresses.len(), &addresses[0], options).await?;
        if !iter::zip(group.addresses(), addresses).all(|(a, b)| reach::stands_for(a, b)) {
            return Err(Error::invalid("the members were given different lists of addresses"));
        }
        Ok(group)
    }
    pub async fn join(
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
        lane.begin(call, timeout)?;
        let formed = formation::form(&mut lane, size, first).await;
        lane.end(formed)?;
        Ok(Self { lane, timeout: options.timeout })
    }
    pub fn rank(&self) -> usize {
        self.lane.rank
    }
    pub fn size(&self) -> usize {
        self.lane.size()
    }
    pub fn addresses(&self) -> &[Address] {
        &self.lane.addresses
    }
    pub async fn barrier(&mut self) -> Result<()> {
        self.lane.begin(Call::plain(Step::Barrier), self.timeout)?;
        let met = tree::combine(&mut self.lane, Vec::new(), |_, _| Ok(())).await;
        self.lane.end(met).map(drop)
    }

    pub async fn fan_in(&mut self) -> Result<()> {
        let lane = &mut self.lane;
        lane.begin(Call::plain(Step::FanIn), self.timeout)?;
        let met = async {
            if lane.rank > 0 {
                return lane.send([(0, Buffer::zeroed(0))]).await;
            }
            for rank in 1..lane.size() {
                lane.receive(rank).await?;
            }
            Ok(())
        };
        let met = met.await;
        lane.end(met)
    }

    pub async fn broadcast(
        &mut self,
        root: usize,
        bytes: Option<SharedBuffer>,
    ) -> Result<SharedBuffer> {
        if root >= self.size() || bytes.is_some() != (root == self.rank()) {
            return Err(Error::invalid(
                "a broadcast's root is a member, and the only one to pass bytes",
            ));
        }
        self.lane.begin(Call::broadcast(root), self.timeout)?;
        let bytes = tree::spread(&mut self.lane, root, bytes).await;
        self.lane.end(bytes)
    }
    pub async fn allgather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let own =
            [[self.rank() as u64, bytes.len() as u64].map(u64::to_le_bytes).as_flattened(), bytes]
                .concat();
        let append = |all: &mut Vec<u8>, more: &[u8]| {
            all.extend_from_slice(more);
            Ok(())
        };
        self.lane.begin(Call::plain(Step::Allgather), self.timeout)?;
        let (all, size) = (tree::combine(&mut self.lane, own, append).await, self.size());
        self.lane.end(all.and_then(|all| {
            unpack(&all, size).ok_or(Error::invalid("a member sent a malformed allgather"))
        }))
    }

    pub async fn allreduce<T: Element>(&mut self, op: AtomicOp, values: &mut [T]) -> Result<()> {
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
        self.lane.begin(call, self.timeout)?;
        let all = tree::combine(&mut self.lane, own, combine).await;
        let all = self.lane.end(all.and_then(|all| check(&all).map(|()| all)))?;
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
