//! Lets the devices of a bond's rails move bytes by themselves.
//!
//! An offer holds only on the rail that made it, so it bears that rail's id. Once that rail is lost, the offer is declined
//! and its message goes in frames.

use super::Bond;
use super::note::RailId;
use crate::auto::member::Member;
use crate::transport::{Cause, CauseKind, Far, Move, Ticket};
use crate::wire::Offer;
use selvedge_core::Buffer;

pub(in crate::auto) const RAIL_LOST: Cause =
    Cause::fixed(CauseKind::Unreachable, "the rail that was moving the bytes failed");
/// The id takes the top of an offer's second word.
const ID_SHIFT: u32 = 48;

fn split(Offer([first, second, third]): Offer) -> (RailId, Offer) {
    (RailId((second >> ID_SHIFT) as u16), Offer([first, second & ((1 << ID_SHIFT) - 1), third]))
}

impl Bond {
    fn joined_as(&self, id: RailId) -> Option<usize> {
        self.rails.iter().position(|rail| rail.id == id && rail.is_joined())
    }

    /// A faster rail is rid of its offers sooner, and so gets more.
    pub fn offer(&mut self, members: &mut [Member], buffer: &Buffer) -> Option<Offer> {
        let active = self.rails.iter().enumerate().filter(|(_, rail)| self.is_active(rail));
        let (index, _) = active.min_by_key(|(_, rail)| (rail.offers, rail.place))?;
        let rail = &mut self.rails[index];
        let mut offer = members[rail.link.member].transport.offer(rail.link.link, buffer)?;
        debug_assert_eq!(split(offer).1, offer);
        offer.0[1] |= u64::from(rail.id.0) << ID_SHIFT;
        rail.offers += 1;
        Some(offer)
    }

    pub fn retract(&mut self, members: &mut [Member], offer: Offer) {
        let (id, offer) = split(offer);
        if let Some(rail) = self.rails.iter_mut().find(|rail| rail.id == id && rail.offers > 0) {
            members[rail.link.member].transport.retract(rail.link.link, offer);
            rail.offers -= 1;
        }
    }

    pub fn revoke(&mut self, members: &mut [Member]) -> bool {
        let mut lenders = self.rails.iter().filter(|rail| rail.offers + rail.moves.len() > 0);
        lenders.all(|rail| members[rail.link.member].transport.revoke(rail.link.link))
    }

    /// A token holds the key of its owner's first device alone.
    pub fn start(&mut self, members: &mut [Member], mut job: Move<'_>) -> bool {
        let index = match job.far {
            Far::Offered(offer) => {
                let (id, offer) = split(offer);
                job.far = Far::Offered(offer);
                self.joined_as(id)
            }
            Far::Region { .. } => {
                self.rails.iter().rposition(|rail| rail.place == 0 && rail.is_joined())
            }
        };
        let Some(rail) = index.map(|index| &mut self.rails[index]) else { return false };
        let ticket = job.ticket;
        let has_started = members[rail.link.member].transport.start(rail.link.link, job);
        rail.moves.extend(has_started.then_some(ticket));
        has_started
    }

    /// Returns whether the move's rail is still there.
    pub fn forget_move(&mut self, ticket: Ticket) -> bool {
        self.rails.iter_mut().any(|rail| {
            rail.moves
                .iter()
                .position(|own| *own == ticket)
                .and_then(|index| rail.moves.remove(index))
                .is_some()
        })
    }

    pub fn moves(&self) -> impl Iterator<Item = Ticket> {
        self.rails.iter().flat_map(|rail| rail.moves.iter().copied())
    }
}
