use std::fmt;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::{Address, Identity, ObjectId, Result};

/// A peer's place in an [`AddressVector`].
///
/// A removed peer's index is used again, but its id is not. So a stale id, or one from another vector, is refused.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(NonZeroU64);

/// Tells apart the ids that have one index. A process draws 2^39 before it repeats one.
#[derive(Clone, Copy, Debug)]
pub struct Stamp(u64);

impl Stamp {
    /// A new one.
    pub fn draw() -> Self {
        static DRAWN: AtomicU64 = AtomicU64::new(1);
        Self(DRAWN.fetch_add(1, Ordering::Relaxed))
    }
}

/// Drawn at random when an address is bound, so that two holders of one address can be told apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Incarnation(pub u64);

impl PeerId {
    /// The most peers in one address vector.
    #[doc(hidden)]
    pub const CAPACITY: usize = 1 << 23;
    const INDEX_SHIFT: u32 = 41;
    /// The lowest bit is always set, so that an optional id is no larger. This is the next.
    const TRANSIENT: u64 = 2;

    /// The id for a place, as an address vector gives it out. `index` is below [`Self::CAPACITY`].
    #[doc(hidden)]
    pub fn new(index: usize, Stamp(stamp): Stamp) -> Self {
        Self::place(index, stamp << 2)
    }

    #[inline(always)]
    fn place(index: usize, rest: u64) -> Self {
        let rest = rest & ((1 << Self::INDEX_SHIFT) - 1);
        Self(NonZeroU64::MIN | (index as u64) << Self::INDEX_SHIFT | rest)
    }

    /// The same, marked as one that its vector forgets when the peer leaves.
    #[doc(hidden)]
    pub fn transient(self) -> Self {
        Self(self.0 | Self::TRANSIENT)
    }

    /// Whether it has that mark.
    #[doc(hidden)]
    pub fn is_transient(self) -> bool {
        self.0.get() & Self::TRANSIENT != 0
    }

    /// The id at `index`, given the [`word`](Self::word) of any other that [`AddressVector::insert`] gave out. Until
    /// a vector has removed a peer, this finds its ids without the lock that [`AddressVector::peer_at`] takes.
    #[inline(always)]
    #[doc(hidden)]
    pub fn beside(other: NonZeroU64, index: usize) -> Option<Self> {
        (index < Self::CAPACITY).then(|| Self::place(index, other.get()))
    }

    /// An optional id as one word, which is quicker to compare and to hash.
    #[inline(always)]
    #[doc(hidden)]
    pub fn word(id: Option<Self>) -> u64 {
        id.map_or(0, |id| id.0.get())
    }

    /// The dense index: 0 for the first peer inserted, 1 for the next.
    #[inline]
    pub fn index(self) -> usize {
        (self.0.get() >> Self::INDEX_SHIFT) as usize
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.index())
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({}, stamp {})", self.index(), Self::place(0, self.0.get()).0.get() >> 2)
    }
}

/// Gives small ids to the peers of connectionless endpoints.
pub trait AddressVector: Send + Sync {
    /// Its identity within its domain.
    fn id(&self) -> ObjectId;

    /// Adds a peer at the lowest free index, or returns the id that it already has.
    /// Nothing is sent: the first operation that names the peer connects. The id stands for whoever
    /// holds the address, so it also reaches a peer that has restarted there.
    ///
    /// # Errors
    /// [`Error::BadAddress`](crate::Error::BadAddress) if this provider can't use the address.
    fn insert(&self, address: &Address) -> Result<PeerId>;

    /// A peer's address.
    fn lookup(&self, peer: PeerId) -> Result<Address>;

    /// The peer now at `index`, if any.
    fn peer_at(&self, index: usize) -> Result<Option<PeerId>>;

    /// Forgets an address. That is no death: what the peer has sent, or sends later, arrives as from a stranger.
    ///
    /// Before this returns, the receives that name it have failed as [`Error::PeerGone`](crate::Error::PeerGone), and so
    /// have RMA, atomics and sends that need its answer, even if the peer is stopped. Other sends of up to
    /// [`max_eager`](crate::Limits::max_eager) bytes, and receives from any source that it has matched, go on. Those that hold a buffer fail
    /// once they have stood still for a second.
    fn remove(&self, peer: PeerId) -> Result<()>;

    /// Says that a peer is known to have started. A receive that names it then fails if nothing is at its address,
    /// and does not wait. That goes without saying for a peer which has been reached.
    fn assume_started(&self, peer: PeerId) -> Result<()> {
        self.lookup(peer).map(drop)
    }

    /// What [`Endpoint::insert_sender`](crate::Endpoint::insert_sender) does for a stranger.
    #[doc(hidden)]
    fn insert_stranger(&self, stranger: &Identity) -> Result<PeerId> {
        self.insert(stranger.address())
    }
}
