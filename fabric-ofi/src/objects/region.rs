//! Memory regions, and how a token fits in libfabric's 64-bit key.

use selvedge::{Access, Error, KeyChoice, Memory, RegionOptions, Remote, Token};
use selvedge_core::provider::random_u64;

use super::{Counter, Domain, Shared};
use crate::abi::{Flags, MrAttr, MrMode, Version};
use crate::code::{Code, Result, require};
use crate::discovery::{ORDER_IN_FRAMES, has_device_keys, is_served_by_device};

pub struct Region {
    /// `None` if peers have no access, since local buffers need no registration.
    inner: Option<selvedge::Region>,
    pub key: u64,
    /// What peers call its first byte.
    pub first_offset: u64,
    domain: Shared<Domain>,
}

/// The place that a key and an address or offset name. Only its owner knows its range and rights.
pub fn remote(has_device_keys: bool, key: u64, offset: u64) -> Remote {
    if !has_device_keys {
        return Token::from_key(key).at(offset);
    }
    let device_key = Some((key >> u32::BITS) as u32).filter(|key| *key != 0);
    Token::from_key((key as u32).into()).with_device_key(device_key).at(offset)
}

impl Domain {
    fn register(
        &self,
        memory: &Memory,
        options: RegionOptions,
        requested: u64,
    ) -> Result<selvedge::Region> {
        let (info, has_device) = (&self.info, is_served_by_device(self.inner.info()));
        let under = |key| self.inner.register_with(memory.clone(), options.clone().key(key));
        let spare_bits =
            if has_device_keys(self.inner.info(), info.domain.mr_mode) { u32::BITS } else { 0 };
        let fits = requested.leading_zeros() >= spare_bits;
        if !info.domain.mr_mode.intersects(MrMode::PROV_KEY | MrMode::BASIC) {
            require(fits, Code::EKEYREJECTED, "the key is over mr_key_size")?;
            return Ok(under(KeyChoice::Given(requested))?);
        }
        // A device counts nothing, keeps no order with frames, and pins all of the memory.
        let suits_device = !info.caps.contains(Flags::RMA_EVENT)
            && !info.tx.msg_order.intersects(ORDER_IN_FRAMES)
            && info.domain.mr_mode.intersects(MrMode::ALLOCATED | MrMode::BASIC);
        if has_device && suits_device {
            return Ok(under(KeyChoice::Short)?);
        }
        // Some programs allow our keys, and still count on getting the one that they ask for.
        let mut wish = Some(requested).filter(|key| fits && *key != 0);
        loop {
            match under(KeyChoice::Given(wish.take().unwrap_or(random_u64()? >> spare_bits))) {
                Err(Error::KeyInUse(_)) => {}
                registered => return Ok(registered?),
            }
        }
    }
}

impl Region {
    pub fn register(
        domain: Shared<Domain>,
        memory: Memory,
        attr: &MrAttr,
        flags: Flags,
    ) -> Result<Self> {
        require(
            (flags - Flags::RMA_EVENT).is_empty(),
            Code::EBADFLAGS,
            "the only flag of a region is FI_RMA_EVENT",
        )?;
        // Without `FI_HMEM` the kind of memory is ignored, and so is this field before 1.5.
        let has_key = domain.fabric.version >= Version::new(1, 5) && attr.auth_key_size != 0;
        require(!has_key, Code::ENOSYS, "regions have no authorization key")?;
        let mut access = Access::empty();
        access.set(Access::READ, attr.access.contains(Flags::REMOTE_READ));
        access.set(Access::WRITE, attr.access.contains(Flags::REMOTE_WRITE));

        let is_virtual = domain.info.domain.mr_mode.intersects(MrMode::VIRT_ADDR | MrMode::BASIC);
        let first_offset = if is_virtual { memory.addr() as u64 } else { 0 };
        if access.is_empty() {
            return Ok(Self { inner: None, key: attr.requested_key, first_offset, domain });
        }
        let options = RegionOptions::new(access).first_offset(first_offset);
        let inner = domain.register(&memory, options, attr.requested_key)?;
        let token = inner.token();
        let key = u64::from(token.device_key().unwrap_or(0)) << u32::BITS | token.key();
        Ok(Self { inner: Some(inner), key, first_offset, domain })
    }

    pub fn bind_counter(&self, counter: &Counter, flags: Flags) -> Result<()> {
        require(
            flags == Flags::REMOTE_WRITE,
            Code::EBADFLAGS,
            "a region counts only FI_REMOTE_WRITE",
        )?;
        let Some(region) = &self.inner else { return Ok(()) };
        Ok(self.domain.inner.count_writes(region, &counter.inner)?)
    }
}
