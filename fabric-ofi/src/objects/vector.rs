//! An address vector. Tables and maps are the same: an `fi_addr_t` is the peer's index.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::{Mutex, RwLock};
use selvedge::{AddressVector, PeerId};

use super::{Domain, Shared};
use crate::abi::{AvAttr, AvType, Flags, PeerIndex};
use crate::code::{Code, Result, require};
use crate::discovery::resolve;
use crate::naming::Name;

/// What entries give as a peer's source in place of its index, for all the vectors of a domain.
#[derive(Default)]
pub struct UserIds {
    is_used: AtomicBool,
    by_peer: RwLock<HashMap<PeerId, PeerIndex>>,
}

impl UserIds {
    #[inline]
    pub fn of(&self, peer: Option<PeerId>) -> PeerIndex {
        let chosen = peer
            .filter(|_| self.is_used.load(Acquire))
            .and_then(|peer| self.by_peer.read().get(&peer).copied());
        chosen.unwrap_or(PeerIndex::of(peer))
    }

    /// Entries wait for it, so that none sees a new peer without its id.
    fn add(&self, id: PeerIndex, find: impl FnOnce() -> Result<PeerId>) -> Result<PeerId> {
        self.is_used.store(true, Release);
        let mut by_peer = self.by_peer.write();
        find().inspect(|peer| _ = by_peer.insert(*peer, id))
    }
}

pub struct Vector {
    pub inner: Arc<dyn AddressVector>,
    /// An address that was inserted twice has one index, which lasts until it is removed twice.
    insertions: Mutex<HashMap<PeerId, usize>>,
    has_removed: AtomicBool,
    /// Whether a peer has no source until it is given a user id.
    awaits_ids: bool,
    /// One of its ids, from which the others follow. It is 0 before an insertion and after a removal.
    sample: AtomicU64,
    pub domain: Shared<Domain>,
}

impl Vector {
    pub fn open(domain: Shared<Domain>, attr: &mut AvAttr) -> Result<Self> {
        let is_plain = attr.name == 0
            && attr.rx_ctx_bits == 0
            && (attr.flags - Flags::SYMMETRIC - Flags::AV_USER_ID).is_empty();
        require(
            is_plain,
            Code::ENOSYS,
            "address vectors are private, synchronous and not scalable",
        )?;
        if attr.r#type == AvType::AV_UNSPEC {
            attr.r#type = AvType::AV_TABLE;
        }
        let inner = domain.inner.address_vector()?;
        Ok(Self {
            inner,
            insertions: Mutex::default(),
            has_removed: AtomicBool::new(false),
            awaits_ids: attr.flags.contains(Flags::AV_USER_ID),
            sample: AtomicU64::new(0),
            domain,
        })
    }

    pub fn insert(&self, name: &Name, user_id: Option<PeerIndex>) -> Result<PeerIndex> {
        let address = self.domain.naming.address(name)?;
        let mut insertions = self.insertions.lock();
        let insert = || Ok(self.inner.insert(&address)?);
        let peer = match user_id.or(self.awaits_ids.then_some(PeerIndex::NONE)) {
            Some(id) => self.domain.user_ids.add(id, insert)?,
            None => insert()?,
        };
        *insertions.entry(peer).or_default() += 1;
        if !self.has_removed.load(Acquire) {
            self.sample.store(PeerId::word(Some(peer)), Release);
        }
        Ok(PeerIndex::of(Some(peer)))
    }

    pub fn set_user_id(&self, index: PeerIndex, id: PeerIndex) -> Result<()> {
        let (insertions, peer) = (self.insertions.lock(), self.peer(index)?);
        require(
            insertions.contains_key(&peer),
            Code::EINVAL,
            "the fi_addr_t is not in the address vector",
        )?;
        self.domain.user_ids.add(id, || Ok(peer)).map(drop)
    }

    /// The peer at a node and service.
    pub fn resolve(&self, node: Option<&str>, service: Option<&str>) -> Result<Name> {
        let mut names = resolve(node, service, Flags::empty()).into_iter().flatten();
        names.find(|name| self.domain.naming.destination(name).is_some()).ok_or_else(|| {
            Code::EINVAL.because(format_args!("can't reach node {node:?}, service {service:?}"))
        })
    }

    /// The id at an index. If the index is free, selvedge refuses the id.
    #[inline(always)]
    pub fn peer(&self, PeerIndex(index): PeerIndex) -> Result<PeerId> {
        let index = index as usize;
        let peer = match NonZeroU64::new(self.sample.load(Acquire)) {
            Some(sample) => PeerId::beside(sample, index),
            None => self.inner.peer_at(index)?,
        };
        peer.ok_or_else(|| Code::EINVAL.because("the fi_addr_t is not in the address vector"))
    }

    pub fn remove(&self, index: PeerIndex) -> Result<()> {
        let (mut insertions, peer) = (self.insertions.lock(), self.peer(index)?);
        if let Some(count @ 2..) = insertions.get_mut(&peer) {
            *count -= 1;
            return Ok(());
        }
        insertions.remove(&peer);
        self.domain.user_ids.by_peer.write().remove(&peer);
        self.has_removed.store(true, Release);
        self.sample.store(0, Release);
        Ok(self.inner.remove(peer)?)
    }

    pub fn lookup(&self, index: PeerIndex) -> Result<Name> {
        Ok(self.domain.naming.name(&self.inner.lookup(self.peer(index)?)?))
    }
}

impl Drop for Vector {
    fn drop(&mut self) {
        let own = self.insertions.get_mut();
        self.domain.user_ids.by_peer.write().retain(|peer, _| !own.contains_key(peer));
    }
}
