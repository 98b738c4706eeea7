use std::fmt;
use std::num::NonZeroU32;

use crate::{Address, ObjectId, Result};

/// A peer's place in an [`AddressVector`].
///
/// A removed peer's index is used again, under a new generation. A stale id is therefore refused,
/// until the same index has been reused 256 times.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(NonZeroU32);

impl PeerId {
    /// The most peers in one address vector.
    #[doc(hidden)]
    pub const CAPACITY: usize = 1 << 23;

    /// The id for a place, as an address vector gives it out. `index` is below [`Self::CAPACITY`].
    #[doc(hidden)]
    pub fn new(index: usize, generation: u8) -> Self {
        // The low bit is always set, so that an optional id is no larger.
        Self(NonZeroU32::MIN | (index as u32) << 9 | u32::from(generation) << 1)
    }

    /// The id of the first peer to be given `index`. Until a vector has removed a peer, this
    /// finds its ids without the lock that [`AddressVector::peer_at`] takes.
    #[inline]
    #[doc(hidden)]
    pub fn first_at(index: usize) -> Option<Self> {
        (index < Self::CAPACITY).then(|| Self::new(index, 0))
    }

    /// An optional id as one word, which is quicker to compare and to hash.
    #[inline(always)]
    #[doc(hidden)]
    pub fn word(id: Option<Self>) -> u32 {
        id.map_or(0, |id| id.0.get())
    }

    /// The dense index: 0 for the first peer inserted, 1 for the next.
    #[inline]
    pub fn index(self) -> usize {
        (self.0.get() >> 9) as usize
    }
}

impl fmt::Display for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.index())
    }
}

impl fmt::Debug for PeerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerId({}, generation {})", self.index(), (self.0.get() >> 1) as u8)
    }
}

/// Gives small ids to the peers of connectionless endpoints.
pub trait AddressVector: Send + Sync {
    /// Its identity within its domain.
    fn id(&self) -> ObjectId;

    /// Adds a peer at the lowest free index, or returns the id that it already has.
    /// Nothing is sent: the first operation that names the peer connects.
    ///
    /// # Errors
    /// [`Error::BadAddress`](crate::Error::BadAddress) if this provider can't use the address.
    fn insert(&self, address: &Address) -> Result<PeerId>;

    /// A peer's address.
    fn lookup(&self, peer: PeerId) -> Result<Address>;

    /// The peer now at `index`, if any.
    fn peer_at(&self, index: usize) -> Result<Option<PeerId>>;

    /// Forgets a peer. Before this returns, every operation on it has completed as
    /// [`Error::PeerGone`](crate::Error::PeerGone), even if the peer is stopped.
    fn remove(&self, peer: PeerId) -> Result<()>;
}
