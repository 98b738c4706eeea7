//! Looks at stored messages, and claims them.

use super::queues::Queues;
use super::stored::{Body, Spot, Stored};
use super::{Endpoint, Protocol};
use crate::Transport;
use crate::matching::Addressed;
use crate::table::Id;
use selvedge_core::{Claim, Completion, CompletionKind, Error, Peek, Result};

impl Stored {
    fn describe(&self, peek: Peek) -> Completion {
        self.envelope.clone().entry(CompletionKind::Peek, peek.context, self.envelope.len, None)
    }
}

impl Endpoint {
    pub(super) fn check_claim(&self, claim: Claim) -> Result<()> {
        self.check_open()?;
        if !self.claimed.contains_key(&claim) {
            return Err(Error::invalid("the claim was used already, or is another endpoint's"));
        }
        Ok(())
    }

    fn claim(&mut self, entry: Completion, stored: Stored, serial: u64) -> Completion {
        self.claimed.insert(Claim::new(serial), stored);
        entry.with_claim(Claim::new(serial))
    }

    /// Completes the standing peeks that see a new message, and returns it unless one claims it.
    pub(super) fn show_to_watches(
        &mut self,
        queues: &mut Queues,
        stored: Stored,
        serial: u64,
    ) -> Option<Stored> {
        let sees = |peek: &Peek, stored: &Stored| peek.filter.admits(stored.tag(), stored.sender());
        while let Some(index) = self.watches.iter().position(|peek| sees(peek, &stored)) {
            let peek = self.watches.remove(index);
            if peek.claim {
                let entry = self.claim(stored.describe(peek), stored, serial);
                self.end_watch(queues, entry);
                return None;
            }
            self.end_watch(queues, stored.describe(peek));
        }
        Some(stored)
    }

    fn end_watch(&mut self, queues: &mut Queues, entry: Completion) {
        self.receives -= 1;
        queues.complete(self.bindings.recv_queue, entry);
    }

    pub(super) fn fail_watch(&mut self, queues: &mut Queues, peek: Peek, error: Error) {
        let entry = Completion::new(CompletionKind::Peek, peek.context, 0, None);
        self.end_watch(queues, entry.with_peer(peek.filter.source).with_error(error));
    }
}

impl Protocol {
    pub fn peek(&mut self, id: Id<Endpoint>, peek: Peek) -> Result<Option<Completion>> {
        self.endpoints[id].check_open()?;
        self.check_source(id, &peek.filter)?;
        let (serial, endpoint) = (self.next_serial(), &mut self.endpoints[id]);
        Ok(endpoint.unexpected.find(&peek.filter).and_then(|place| {
            let entry = endpoint.unexpected.get(place)?.describe(peek);
            if !peek.claim {
                return Some(entry);
            }
            let stored = endpoint.unexpected.remove(place)?;
            Some(endpoint.claim(entry, stored, serial))
        }))
    }

    pub fn watch(
        &mut self,
        transport: &mut impl Transport,
        id: Id<Endpoint>,
        peek: Peek,
    ) -> Result<()> {
        self.admit_filter(transport, id, &peek.filter)?;
        let found = self.peek(id, peek)?;
        let endpoint = &mut self.endpoints[id];
        endpoint.receives += 1;
        match found {
            Some(entry) => endpoint.end_watch(&mut self.queues, entry),
            None => endpoint.watches.push(peek),
        }
        Ok(())
    }

    pub fn discard(&mut self, id: Id<Endpoint>, claim: Claim) -> Result<()> {
        self.endpoints[id].check_claim(claim)?;
        if let Some(Stored { body: Body::Announced(announcement), .. }) =
            self.unstore(id, Spot::Claimed(claim))
        {
            self.links.answer(announcement.link, announcement.op, None);
        }
        Ok(())
    }
}
