//! Reads of bytes that are known, and writes that are checked by reading them back.
//!
//! A region is a row of slots, each as long as the longest access. The first holds the known bytes.

use selvedge::{Buffer, CompletionKind, Error, Memory, Rma};

use super::flows::Work;
use super::ledger::{Purpose, Step};
use super::station::Station;
use super::traffic::Traffic;
use crate::payload::Stamp;

const SLOTS: usize = 4;

pub fn memory(slot_len: usize) -> Memory {
    let memory = Memory::new(SLOTS * slot_len).unwrap();
    memory.copy_in(0, &Stamp { number: 0, len: slot_len }.bytes()[..]).unwrap();
    memory
}

impl Traffic {
    pub(super) fn start_rma(&mut self, station: &mut Station, index: usize) -> Result<(), Error> {
        let (stamp, buffer) = self.payload(station, index, self.flows[index].started + 1);
        if self.flows[index].work == Work::Read {
            let step = Step::Read(Stamp { number: 0, ..stamp });
            return self.access(station, index, step, buffer);
        }
        let is_free = |slot: &usize| {
            !station.ledger.open().any(|(_, purpose)| {
                matches!(purpose, Purpose::Flow(_, Step::Write(used, _) | Step::ReadBack(used, _)) if used == *slot)
            })
        };
        let slot = (1..SLOTS).find(is_free).expect("the window is no wider than the row");
        self.access(station, index, Step::Write(slot, stamp), stamp.fill(buffer))
    }

    fn access(
        &mut self,
        station: &mut Station,
        index: usize,
        step: Step,
        buffer: Buffer,
    ) -> Result<(), Error> {
        let (kind, slot) = match step {
            Step::Write(slot, _) => (CompletionKind::Write, slot),
            Step::ReadBack(slot, _) => (CompletionKind::Read, slot),
            _ => (CompletionKind::Read, 0),
        };
        let place = self.token().at((slot * self.flows[index].longest) as u64);
        station.ledger.post(Purpose::Flow(index, step), kind, buffer, |buffer, context| {
            let rma = Rma::new(buffer, place).to(self.peer).context(context);
            match kind {
                CompletionKind::Write => station.endpoint.write(rma),
                _ => station.endpoint.read(rma),
            }
        })
    }

    pub(super) fn on_rma_success(
        &mut self,
        station: &mut Station,
        index: usize,
        step: Step,
        buffer: &Buffer,
    ) {
        match step {
            Step::Write(slot, stamp) if !self.flows[index].is_halted => {
                let room =
                    self.flows[index].source.alloc(&*station.domain, stamp.len, &mut self.dice);
                let posted = self.access(station, index, Step::ReadBack(slot, stamp), room);
                self.on_post(index, posted);
            }
            Step::Read(stamp) | Step::ReadBack(_, stamp) => stamp.check(buffer),
            _ => {}
        }
    }
}
