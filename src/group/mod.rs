//! Collective operations among a fixed set of processes.

mod butterfly;
mod call;
mod collectives;
mod formation;
mod lane;
mod movement;
mod reach;
mod reduction;
mod split;

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

pub(crate) use collectives::Collectives;
use lane::Blocking;
#[cfg(feature = "tokio")]
pub(crate) use lane::Sleeper;
use selvedge_core::{Address, AtomicOp, Domain, Element, Endpoint, Result, SharedBuffer};

/// How to form a [`Group`].
#[derive(Clone, Debug)]
#[must_use]
pub struct GroupOptions {
    pub(crate) lane: u16,
    pub(crate) join_timeout: Duration,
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
    /// [`Group::split`] takes lanes from 32,768 up.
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
/// A failure ends the group. A member's death is an [`PeerGone`](crate::Error::PeerGone) that names it on every
/// survivor: at once in a call that waits for everyone, and otherwise in a later call. Members
/// that differ in the call, or in its root, operation, type or length, likewise get an
/// [`Invalid`](crate::Error::Invalid) that names two ranks and what each called. Every call but a fan-in waits for everyone.
///
/// A call that is refused for its own arguments is not made, and the group goes on.
pub struct Group(Collectives<Blocking>);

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
        finish(Collectives::from_addresses(domain, endpoint, addresses, options)).map(Self)
    }

    /// Forms a group knowing only rank 0's address. The members may start in any order.
    ///
    /// # Errors
    /// [`Invalid`](crate::Error::Invalid) if members on several hosts include one that listens on loopback.
    pub fn join(
        domain: &Arc<dyn Domain>,
        endpoint: &Arc<dyn Endpoint>,
        rank: usize,
        size: usize,
        first: &Address,
        options: &GroupOptions,
    ) -> Result<Self> {
        finish(Collectives::join(domain, endpoint, rank, size, first, options)).map(Self)
    }

    /// This member's rank.
    pub fn rank(&self) -> usize {
        self.0.rank()
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.0.size()
    }

    /// The members' addresses, by rank, at which every member reaches them. One that listens on
    /// `0.0.0.0` is listed with an address of its host.
    pub fn addresses(&self) -> &[Address] {
        self.0.addresses()
    }

    /// Returns once every member has called it.
    pub fn barrier(&mut self) -> Result<()> {
        finish(self.0.barrier())
    }

    /// On rank 0, returns once every member has called it. The others do not wait.
    pub fn fan_in(&mut self) -> Result<()> {
        finish(self.0.fan_in())
    }

    /// Gives every member the bytes that rank `root` passes; the others pass `None`.
    /// They travel along a tree, and each member forwards them from one shared buffer. That lies in the
    /// domain's pool, so copy out what is to be kept for long.
    pub fn broadcast(&mut self, root: usize, bytes: Option<SharedBuffer>) -> Result<SharedBuffer> {
        finish(self.0.broadcast(root, bytes))
    }

    /// Gives every member each member's bytes, by rank. Their lengths may differ.
    pub fn allgather(&mut self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        finish(self.0.allgather(bytes))
    }

    /// Replaces each value by `op` applied across the members. All get the very same result.
    /// A failure leaves the values as they were.
    pub fn allreduce<T: Element>(&mut self, op: AtomicOp, values: &mut [T]) -> Result<()> {
        finish(self.0.allreduce(op, values))
    }

    /// Like [`allreduce`](Self::allreduce), but only the values of rank `root` are replaced.
    pub fn reduce<T: Element>(
        &mut self,
        root: usize,
        op: AtomicOp,
        values: &mut [T],
    ) -> Result<()> {
        finish(self.0.reduce(root, op, values))
    }

    /// Applies `op` across the members, cuts the result into a block for each, and returns this member's.
    /// If the values don't divide evenly, the first blocks have one more.
    pub fn reduce_scatter<T: Element>(&mut self, op: AtomicOp, values: &[T]) -> Result<Vec<T>> {
        finish(self.0.reduce_scatter(op, values))
    }

    /// Sends `parts[rank]` to each rank, and returns what each sent here, by rank. The lengths may all differ.
    pub fn alltoall<T: Element>(&mut self, parts: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        finish(self.0.alltoall(parts))
    }

    /// Gives rank `root` each member's values, by rank; the others get `None`. The lengths may differ.
    pub fn gather<T: Element>(&mut self, root: usize, values: &[T]) -> Result<Option<Vec<Vec<T>>>> {
        finish(self.0.gather(root, values))
    }

    /// Gives each member its own of the parts that rank `root` passes; the others pass `None`. The lengths may differ.
    pub fn scatter<T: Element>(&mut self, root: usize, parts: Option<&[Vec<T>]>) -> Result<Vec<T>> {
        finish(self.0.scatter(root, parts))
    }

    /// Makes a new group of the members that pass the same `color`, ranked by `key` and then by their ranks here.
    /// A member that passes `None` joins none. This group goes on, and the new one has its time limit.
    pub fn split(&mut self, color: Option<u32>, key: usize) -> Result<Option<Self>> {
        Ok(finish(self.0.split(color, key))?.map(Self))
    }
}

fn finish<T>(call: impl Future<Output = T>) -> T {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("its sleeper blocks"),
    }
}
