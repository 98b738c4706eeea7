//! RMA and atomics at their target. Every frame's key, range and rights are checked anew.

use rustc_hash::FxHashMap;
use selvedge_core::provider::{Span, random_u64};
use selvedge_core::{
    Access, AccessFault, AtomicOp, CompletionKind, Counted, ElementType, Error, KeyChoice, Memory,
    Result, Token,
};

use super::link::Stream;
use super::queues::Queues;
use super::{Protocol, Tally, Violation};
use crate::LinkId;
use crate::table::Id;
use crate::wire::{Frame, Label, Reach};

struct Registered {
    token: Token,
    memory: Memory,
    write_counters: Vec<Id<Tally>>,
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

    pub fn remove(&mut self, token: Token) -> Option<Memory> {
        self.0.remove(&token.key()).map(|region| region.memory)
    }

    pub fn count_writes(&mut self, token: Token, tally: Id<Tally>) -> Result<()> {
        let region = self.0.get_mut(&token.key()).filter(|region| region.token == token);
        let region = region.ok_or(Error::invalid("the region belongs to another domain"))?;
        if token.device_key().is_some() {
            return Err(Error::unsupported(
                "counting writes that a device serves; give the region a key",
            ));
        }
        region.write_counters.push(tally);
        Ok(())
    }

    fn written(&self, reach: Reach, queues: &mut Queues) {
        for tally in self.0.get(&reach.key).into_iter().flat_map(|region| &region.write_counters) {
            if queues.is_open(*tally) {
                queues.count(*tally, true, 1);
            }
        }
    }

    /// The memory of an access that is allowed, and where in it the access starts.
    fn open(&self, reach: Reach, access: Access) -> Result<(&Memory, usize), AccessFault> {
        let Registered { token, memory, .. } = self.0.get(&reach.key).ok_or(AccessFault::Key)?;
        token.permits(access, reach.offset, reach.len as u64)?;
        Ok((memory, (reach.offset - token.first_offset()) as usize))
    }

    pub(super) fn span(&self, reach: Reach, access: Access) -> Result<Span<'_>, AccessFault> {
        let (memory, start) = self.open(reach, access)?;
        memory.span(start, reach.len).map_err(|_| AccessFault::Range)
    }
}

/// An element's bytes, in native order, as the low bits of a word.
fn to_bits(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[low_bytes(bytes.len())].copy_from_slice(bytes);
    u64::from_ne_bytes(word)
}

fn low_bytes(size: usize) -> std::ops::Range<usize> {
    if cfg!(target_endian = "little") { 0..size } else { 8 - size..8 }
}

impl Protocol {
    pub(super) fn on_write(
        &mut self,
        id: LinkId,
        op: u64,
        reach: Reach,
        at: usize,
        data: Option<u64>,
        body: Span<'_>,
    ) -> Result<(), Violation> {
        let left =
            reach.len.checked_sub(at + body.len()).ok_or("more bytes than its write holds")?;
        let link = &mut self.links[id];
        if link.write_fault.is_none() {
            let store = |(memory, start): (&Memory, usize)| {
                memory.copy_span_in(start + at, body).map_err(|_| AccessFault::Range)
            };
            link.write_fault = self.regions.open(reach, Access::WRITE).and_then(store).err();
        }
        if left > 0 {
            return Ok(());
        }
        let (fault, endpoint) = (link.write_fault.take(), &self.endpoints[link.endpoint]);
        if fault.is_none() {
            endpoint.count(&mut self.queues, Counted::RemoteWrites, true);
            self.regions.written(reach, &mut self.queues);
        }
        if fault.is_none() && data.is_some() {
            let envelope = self.envelope(id, Label { tag: None, data }, reach.len);
            let entry = envelope.entry(
                CompletionKind::RemoteWrite,
                endpoint.settings.context,
                reach.len,
                None,
            );
            self.hold_entry(id, op, entry);
        } else {
            self.links.answer(id, op, fault);
        }
        Ok(())
    }

    pub(super) fn on_read(&mut self, link: LinkId, op: u64, reach: Reach) {
        self.links[link].streams.push_back(Stream::Region { op, reach, at: 0 });
        self.links.wake(link);
    }

    pub(super) fn on_atomic(
        &mut self,
        link: LinkId,
        op: u64,
        reach: Reach,
        (action, element, fetches): (AtomicOp, ElementType, bool),
        body: Span<'_>,
    ) -> Result<(), Violation> {
        const MALFORMED: Violation = "a malformed atomic";
        let (size, body) = (element.size(), body.to_vec());
        let (operands, compare) = body.split_at_checked(reach.len).ok_or(MALFORMED)?;
        let compared = if action.compares() { reach.len } else { 0 };
        if !reach.len.is_multiple_of(size)
            || compare.len() != compared
            || reach.len > self.shape.max_body
        {
            return Err(MALFORMED);
        }
        // A caller's memory may start anywhere, so an aligned offset can still be a misaligned address.
        let is_aligned = |(memory, start): &(&Memory, usize)| {
            memory.addr().wrapping_add(*start).is_multiple_of(size)
        };
        let opened = self.regions.open(reach, action.access(fetches));
        let (memory, start) = match opened
            .and_then(|place| Some(place).filter(is_aligned).ok_or(AccessFault::Range))
        {
            Ok(place) => place,
            Err(fault) => {
                self.links.answer(link, op, Some(fault));
                return Ok(());
            }
        };
        let mut old = Vec::new();
        for at in (0..reach.len).step_by(size) {
            let [operand, compare] =
                [operands, compare].map(|all| all.get(at..at + size).map_or(0, to_bits));
            let bits = memory.atomic_bits(start + at, action, element, operand, compare);
            let bytes = bits.map_err(|_| MALFORMED)?.to_ne_bytes();
            old.extend_from_slice(if fetches { &bytes[low_bytes(size)] } else { &[] });
        }
        let class = if fetches { Counted::RemoteReads } else { Counted::RemoteWrites };
        self.endpoints[self.links[link].endpoint].count(&mut self.queues, class, true);
        if action != AtomicOp::Read {
            self.regions.written(reach, &mut self.queues);
        }
        if fetches {
            self.links.tell(link, Frame::Reply { op, at: 0 }, old);
        }
        self.links.answer(link, op, None);
        Ok(())
    }
}
