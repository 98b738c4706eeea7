//! The memory that peers may reach.

use rustc_hash::FxHashMap;
use selvedge_core::provider::{Span, random_u64};
use selvedge_core::{Access, AccessFault, Error, KeyChoice, Memory, Result, Token};

use crate::util::CounterKey;
use crate::wire::RemoteRange;

struct Registered {
    token: Token,
    memory: Memory,
    write_counters: Vec<CounterKey>,
}

#[derive(Default)]
pub(crate) struct Regions(FxHashMap<u64, Registered>);

impl Regions {
    pub fn choose_key(&self, choice: KeyChoice) -> Result<u64> {
        loop {
            let key = match choice {
                KeyChoice::Given(key) if self.0.contains_key(&key) => {
                    return Err(Error::KeyInUse(key));
                }
                KeyChoice::Given(key) => key,
                KeyChoice::Short => random_u64()? >> u32::BITS,
                _ => random_u64()?,
            };
            if !self.0.contains_key(&key) {
                return Ok(key);
            }
        }
    }

    pub fn insert(&mut self, token: Token, memory: Memory) {
        self.0.insert(token.key(), Registered { token, memory, write_counters: Vec::new() });
    }

    pub fn all(&self) -> impl Iterator<Item = (Token, &Memory)> {
        self.0.values().map(|region| (region.token, &region.memory))
    }

    pub fn remove(&mut self, token: Token) -> Option<Memory> {
        self.0.remove(&token.key()).map(|region| region.memory)
    }

    pub fn count_writes(&mut self, token: Token, counter: CounterKey) -> Result<()> {
        let region = self.0.get_mut(&token.key()).filter(|region| region.token == token);
        let region = region.ok_or(Error::invalid("the region belongs to another domain"))?;
        if token.device_key().is_some() {
            return Err(Error::unsupported(
                "counting writes that a device serves; give the region a key",
            ));
        }
        region.write_counters.push(counter);
        Ok(())
    }

    pub fn write_counters(&self, range: RemoteRange) -> &[CounterKey] {
        self.0.get(&range.key).map_or(&[], |region| &region.write_counters)
    }

    /// The memory of an access that is allowed, and where in it the access starts.
    pub(super) fn open(
        &self,
        range: RemoteRange,
        access: Access,
    ) -> Result<(&Memory, usize), AccessFault> {
        let Registered { token, memory, .. } = self.0.get(&range.key).ok_or(AccessFault::Key)?;
        token.permits(access, range.offset, range.len as u64)?;
        Ok((memory, (range.offset - token.first_offset()) as usize))
    }

    pub fn span(&self, range: RemoteRange, access: Access) -> Result<Span<'_>, AccessFault> {
        let (memory, start) = self.open(range, access)?;
        memory.span(start, range.len).map_err(|_| AccessFault::Range)
    }

    #[cfg(test)]
    pub(super) fn with_one(key: u64, len: usize) -> (Self, Memory) {
        let (mut regions, memory) = (Self::default(), Memory::new(len).unwrap());
        regions.insert(Token::new(key, len as u64, Access::all()), memory.clone());
        (regions, memory)
    }
}
