//! An address vector. Tables and maps are the same: an `fi_addr_t` is the peer's index.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use selvedge::{AddressVector, PeerId};

use super::{Domain, Shared};
use crate::abi::{AvAttr, AvType, Flags, PeerIndex};
use crate::code::{Code, Result, require};
use crate::discovery::resolve;
use crate::naming::Name;

pub struct Vector {
    pub inner: Arc<dyn AddressVector>,
    /// An address that was inserted twice has one index, which lasts until it is removed twice.
    insertions: Mutex<HashMap<PeerId, usize>>,
    has_removed: AtomicBool,
    /// One of its ids, from which the others follow. It is 0 before an insertion and after a removal.
    sample: AtomicU64,
    pub domain: Shared<Domain>,
}

impl Vector {
    pub fn open(domain: Shared<Domain>, attr: &mut AvAttr) -> Result<Self> {
        let is_plain =
            attr.name == 0 && attr.rx_ctx_bits == 0 && (attr.flags - Flags::SYMMETRIC).is_empty();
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
            sample: AtomicU64::new(0),
            domain,
        })
    }

    pub fn insert(&self, name: &Name) -> Result<PeerIndex> {
        let address = self.domain.naming.address(name)?;
        let mut insertions = self.insertions.lock();
        let peer = self.inner.insert(&address)?;
        *insertions.entry(peer).or_default() += 1;
        if !self.has_removed.load(Acquire) {
            self.sample.store(PeerId::word(Some(peer)), Release);
        }
        Ok(PeerIndex::of(Some(peer)))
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
        self.has_removed.store(true, Release);
        self.sample.store(0, Release);
        Ok(self.inner.remove(peer)?)
    }

    pub fn lookup(&self, index: PeerIndex) -> Result<Name> {
        Ok(self.domain.naming.name(&self.inner.lookup(self.peer(index)?)?))
    }
}
