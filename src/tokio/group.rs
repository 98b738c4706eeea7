//! Collective operations as futures.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Mutex, OwnedMutexGuard};

use super::watched::runtime_gone;
use super::{Completions, Endpoint};
use crate::group::{Collectives, Sleeper};
use crate::{
    Address, AtomicOp, Completion, CompletionQueue, Domain, Element, Error, GroupOptions, Result,
    SharedBuffer,
};

impl Sleeper for Completions {
    fn new(queue: &Arc<dyn CompletionQueue>) -> Result<Self> {
        Self::new(queue)
    }

    async fn wait(&mut self, entries: &mut Vec<Completion>, limit: Option<Duration>) -> Result<()> {
        if let Ok(entry) = tokio::time::timeout(limit.unwrap_or(Duration::MAX), self.next()).await {
            entries.push(entry.unwrap_or(Err(Error::Closed))?);
        }
        Ok(())
    }
}

/// A [group](crate::Group) whose calls are futures. Members of both kinds can be in one group. It needs the runtime's timers.
///
/// A call that has begun goes on if its future is dropped, since the other members count on it. The next call waits for it.
///
/// ```
/// use selvedge::tokio::{Endpoint, Group};
/// use selvedge::{AtomicOp, GroupOptions, Hints};
///
/// # #[tokio::main] async fn main() -> selvedge::Result<()> {
/// let domain = selvedge::open(&Hints::new())?;
/// let endpoints = [Endpoint::open(&domain)?, Endpoint::open(&domain)?];
/// let member = async |rank: usize| {
///     let first = endpoints[0].address();
///     let mut group = Group::join(&domain, &endpoints[rank], rank, 2, first, &GroupOptions::new()).await?;
///     let mut sum = [rank as u64 + 1];
///     group.allreduce(AtomicOp::Sum, &mut sum).await.map(|()| sum)
/// };
/// assert_eq!(tokio::try_join!(member(0), member(1))?, ([3], [3]));
/// # Ok(()) }
/// ```
pub struct Group {
    calls: Arc<Mutex<Collectives<Completions>>>,
    endpoint: Endpoint,
    rank: usize,
    addresses: Vec<Address>,
}

impl Group {
    fn new(calls: Collectives<Completions>, endpoint: &Endpoint) -> Self {
        let (rank, addresses) = (calls.rank(), calls.addresses().to_vec());
        Self { calls: Arc::new(calls.into()), endpoint: endpoint.clone(), rank, addresses }
    }

    /// See [`Group::from_addresses`](crate::Group::from_addresses). Dropping the future gives the attempt up.
    pub async fn from_addresses(
        domain: &Arc<dyn Domain>,
        endpoint: &Endpoint,
        addresses: &[Address],
        options: &GroupOptions,
    ) -> Result<Self> {
        let calls =
            Collectives::from_addresses(domain, &endpoint.shared().endpoint, addresses, options);
        Ok(Self::new(calls.await?, endpoint))
    }

    /// See [`Group::join`](crate::Group::join). Dropping the future gives the attempt up.
    pub async fn join(
        domain: &Arc<dyn Domain>,
        endpoint: &Endpoint,
        rank: usize,
        size: usize,
        first: &Address,
        options: &GroupOptions,
    ) -> Result<Self> {
        let calls =
            Collectives::join(domain, &endpoint.shared().endpoint, rank, size, first, options);
        Ok(Self::new(calls.await?, endpoint))
    }

    /// This member's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.addresses.len()
    }

    /// The members' addresses, by rank.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    async fn run<T: Send + 'static, F>(
        &self,
        call: impl FnOnce(OwnedMutexGuard<Collectives<Completions>>) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let turn = self.calls.clone().lock_owned().await;
        self.endpoint.runtime().spawn(call(turn)).await.map_err(|_| runtime_gone())?
    }

    /// See [`Group::barrier`](crate::Group::barrier).
    pub async fn barrier(&mut self) -> Result<()> {
        self.run(|mut calls| async move { calls.barrier().await }).await
    }

    /// See [`Group::fan_in`](crate::Group::fan_in).
    pub async fn fan_in(&mut self) -> Result<()> {
        self.run(|mut calls| async move { calls.fan_in().await }).await
    }

    /// See [`Group::broadcast`](crate::Group::broadcast).
    pub async fn broadcast(
        &mut self,
        root: usize,
        bytes: Option<SharedBuffer>,
    ) -> Result<SharedBuffer> {
        self.run(|mut calls| async move { calls.broadcast(root, bytes).await }).await
    }

    /// See [`Group::allgather`](crate::Group::allgather).
    pub async fn allgather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let bytes = bytes.to_vec();
        self.run(|mut calls| async move { calls.allgather(&bytes).await }).await
    }

    /// See [`Group::allreduce`](crate::Group::allreduce). If the future is dropped, the values stay as they were.
    pub async fn allreduce<T: Element>(&mut self, op: AtomicOp, values: &mut [T]) -> Result<()> {
        let mut copy = values.to_vec();
        let all = self
            .run(|mut calls| async move { calls.allreduce(op, &mut copy).await.map(|()| copy) });
        values.copy_from_slice(&all.await?);
        Ok(())
    }

    /// See [`Group::reduce`](crate::Group::reduce). If the future is dropped, the values stay as they were.
    pub async fn reduce<T: Element>(
        &mut self,
        root: usize,
        op: AtomicOp,
        values: &mut [T],
    ) -> Result<()> {
        let mut copy = values.to_vec();
        let all = self
            .run(|mut calls| async move { calls.reduce(root, op, &mut copy).await.map(|()| copy) });
        values.copy_from_slice(&all.await?);
        Ok(())
    }

    /// See [`Group::reduce_scatter`](crate::Group::reduce_scatter).
    pub async fn reduce_scatter<T: Element>(
        &mut self,
        op: AtomicOp,
        values: &[T],
    ) -> Result<Vec<T>> {
        let values = values.to_vec();
        self.run(|mut calls| async move { calls.reduce_scatter(op, &values).await }).await
    }

    /// See [`Group::alltoall`](crate::Group::alltoall).
    pub async fn alltoall<T: Element>(&mut self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        let parts = Vec::from_iter(parts.iter().map(|part| part.as_ref().to_vec()));
        self.run(|mut calls| async move { calls.alltoall(&parts).await }).await
    }

    /// See [`Group::gather`](crate::Group::gather).
    pub async fn gather<T: Element>(
        &mut self,
        root: usize,
        values: &[T],
    ) -> Result<Option<Vec<Vec<T>>>> {
        let values = values.to_vec();
        self.run(|mut calls| async move { calls.gather(root, &values).await }).await
    }

    /// See [`Group::scatter`](crate::Group::scatter).
    pub async fn scatter<T: Element>(
        &mut self,
        root: usize,
        parts: Option<&[Vec<T>]>,
    ) -> Result<Vec<T>> {
        let parts = parts.map(<[_]>::to_vec);
        self.run(|mut calls| async move { calls.scatter(root, parts.as_deref()).await }).await
    }

    /// See [`Group::split`](crate::Group::split). If the future is dropped, this member leaves the new group.
    pub async fn split(&mut self, color: Option<u32>, key: usize) -> Result<Option<Self>> {
        let calls = self.run(|mut calls| async move { calls.split(color, key).await }).await?;
        Ok(calls.map(|calls| Self::new(calls, &self.endpoint)))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank).field("size", &self.size()).finish()
    }
}
