//! A group's calls. They are futures, which with a [`Blocking`](super::Blocking) sleeper are never pending.

use std::iter;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use selvedge_core::{Address, AtomicOp, Domain, Element, Endpoint, Error, Result, SharedBuffer};

use super::call::{Call, Step};
use super::lane::{Lane, Sleeper};
use super::reduction::{self, Reduced};
use super::split::{self, Choice};
use super::{GroupOptions, formation, movement, reach};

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
        let formed = formation::form(&mut lane, size, first, options.join_timeout).await;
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

    fn check_root(&self, root: usize) -> Result<()> {
        match root < self.size() {
            true => Ok(()),
            false => Err(Error::invalid(format!("a group of {} has no rank {root}", self.size()))),
        }
    }

    fn check_parts(&self, count: usize) -> Result<()> {
        match count == self.size() {
            true => Ok(()),
            false => Err(Error::invalid(format!(
                "a group of {} needs as many parts, not {count}",
                self.size()
            ))),
        }
    }

    /// Checks that the root passes something, and no other member does.
    fn check_source(&self, root: usize, is_given: bool) -> Result<()> {
        self.check_root(root)?;
        match is_given == (root == self.rank()) {
            true => Ok(()),
            false => Err(Error::invalid("the root passes `Some`, and every other member `None`")),
        }
    }

    pub async fn barrier(&mut self) -> Result<()> {
        self.lane.begin(Call::plain(Step::Barrier), self.timeout)?;
        let met = movement::barrier(&mut self.lane).await;
        self.lane.end(met)
    }

    pub async fn fan_in(&mut self) -> Result<()> {
        self.lane.begin(Call::plain(Step::FanIn), self.timeout)?;
        let met = movement::fan_in(&mut self.lane).await;
        self.lane.end(met)
    }

    pub async fn broadcast(
        &mut self,
        root: usize,
        bytes: Option<SharedBuffer>,
    ) -> Result<SharedBuffer> {
        self.check_source(root, bytes.is_some())?;
        self.lane.begin(Call::plain(Step::Broadcast).at(root), self.timeout)?;
        let bytes = movement::broadcast(&mut self.lane, root, bytes).await;
        self.lane.end(bytes)
    }

    pub async fn allgather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.lane.begin(Call::plain(Step::Allgather), self.timeout)?;
        let all = movement::allgather(&mut self.lane, bytes).await;
        self.lane.end(all)
    }

    async fn exchange<'a, T: Element>(
        &mut self,
        call: Call,
        part_for: impl Fn(usize) -> Option<&'a [T]>,
        is_awaited: impl Fn(usize) -> bool,
    ) -> Result<Vec<Vec<T>>> {
        self.lane.begin(call.on::<T>(), self.timeout)?;
        let parts = movement::exchange(&mut self.lane, part_for, is_awaited).await;
        self.lane.end(parts)
    }

    pub async fn alltoall<T: Element>(&mut self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        self.check_parts(parts.len())?;
        self.exchange(Call::plain(Step::Alltoall), |rank| Some(parts[rank].as_ref()), |_| true)
            .await
    }

    pub async fn gather<T: Element>(
        &mut self,
        root: usize,
        values: &[T],
    ) -> Result<Option<Vec<Vec<T>>>> {
        self.check_root(root)?;
        let (call, is_root) = (Call::plain(Step::Gather).at(root), root == self.rank());
        let parts =
            self.exchange(call, |rank| (rank == root).then_some(values), |_| is_root).await?;
        Ok(is_root.then_some(parts))
    }

    pub async fn scatter<T: Element>(
        &mut self,
        root: usize,
        parts: Option<&[Vec<T>]>,
    ) -> Result<Vec<T>> {
        self.check_source(root, parts.is_some())?;
        parts.map_or(Ok(()), |parts| self.check_parts(parts.len()))?;
        let call = Call::plain(Step::Scatter).at(root);
        Ok(self
            .exchange(call, |rank| Some(&parts?[rank][..]), |rank| rank == root)
            .await?
            .swap_remove(root))
    }

    async fn combine<T: Element>(
        &mut self,
        call: Call,
        (op, values): (AtomicOp, &[T]),
        wanted: impl Fn(usize) -> Range<usize>,
    ) -> Result<Reduced> {
        reduction::check::<T>(op)?;
        self.lane.begin(call.on::<T>().reducing(op, values.len()), self.timeout)?;
        let reduced = reduction::reduce(&mut self.lane, op, values, wanted).await;
        self.lane.end(reduced)
    }

    pub async fn allreduce<T: Element>(&mut self, op: AtomicOp, values: &mut [T]) -> Result<()> {
        let len = values.len();
        self.combine(Call::plain(Step::Allreduce), (op, values), |_| 0..len)
            .await?
            .copy_to(values, 0);
        Ok(())
    }

    pub async fn reduce<T: Element>(
        &mut self,
        root: usize,
        op: AtomicOp,
        values: &mut [T],
    ) -> Result<()> {
        self.check_root(root)?;
        let (call, len) = (Call::plain(Step::Reduce).at(root), values.len());
        let wanted = |rank: usize| 0..if rank == root { len } else { 0 };
        self.combine(call, (op, values), wanted)
            .await?
            .copy_to(&mut values[wanted(self.rank())], 0);
        Ok(())
    }

    pub async fn reduce_scatter<T: Element>(
        &mut self,
        op: AtomicOp,
        values: &[T],
    ) -> Result<Vec<T>> {
        let (len, size) = (values.len(), self.size());
        let start = |rank: usize| rank * (len / size) + rank.min(len % size);
        let block = |rank: usize| start(rank)..start(rank + 1);
        let reduced = self.combine(Call::plain(Step::ReduceScatter), (op, values), block).await?;
        let mut own = values[block(self.rank())].to_vec();
        reduced.copy_to(&mut own, start(self.rank()));
        Ok(own)
    }

    pub async fn split(&mut self, color: Option<u32>, key: usize) -> Result<Option<Self>> {
        self.lane.begin(Call::plain(Step::Split), self.timeout)?;
        let lane = split::split(&mut self.lane, color.map(|color| Choice { color, key })).await;
        Ok(self.lane.end(lane)?.map(|lane| Self { lane, timeout: self.timeout }))
    }
}
