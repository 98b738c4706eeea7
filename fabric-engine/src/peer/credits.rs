//! Flow control for eager messages, in both directions.
//!
//! A sender spends credit on each message. The receiver owes it back at once, unless the message
//! has to be stored past the endpoint's cap: then it withholds it, and says that it is congested.

use crate::transport::Shape;
use crate::wire::{Grant, Violation};

pub(crate) struct Credits {
    /// What this side may spend, with the sign bit set while that alone does not decide.
    budget: isize,
    is_peer_congested: bool,
    /// What the peer has spent and can have back.
    owed: usize,
    withheld: usize,
    told_congested: bool,
    share: usize,
    /// With so much owed, a grant rides on the next frame. Less is not worth decoding.
    ride_at: usize,
    /// With so much owed, a grant falls due or the peer has overspent.
    alarm_at: usize,
    is_suspended: bool,
    /// Whether the peer came while this side was past its cap, and has yet to get its share.
    is_share_withheld: bool,
}

impl Credits {
    pub fn new(shape: Shape) -> Self {
        let mut credits = Self {
            budget: shape.first_credit().cast_signed(),
            is_peer_congested: false,
            owed: 0,
            withheld: 0,
            told_congested: false,
            share: shape.share,
            ride_at: 0,
            alarm_at: 0,
            is_suspended: false,
            is_share_withheld: false,
        };
        credits.set_marks();
        credits
    }

    #[inline(always)]
    fn set_marks(&mut self) {
        debug_assert!(self.owed + self.withheld <= self.share);
        let is_calm = self.withheld == 0 && !self.told_congested;
        self.ride_at = if is_calm { self.share / 8 } else { 0 };
        let overspent = self.share - self.withheld + 1;
        let alarm_at =
            if self.owed < self.share / 4 { overspent.min(self.share / 4) } else { overspent };
        self.alarm_at = if self.is_suspended { 0 } else { alarm_at };
    }

    /// While it is suspended, [`try_charge`](Self::try_charge) takes nothing.
    #[inline]
    pub fn suspend(&mut self, is_suspended: bool) {
        self.is_suspended = is_suspended;
        self.set_marks();
    }

    #[inline(always)]
    pub fn available(&self) -> usize {
        (self.budget & isize::MAX).cast_unsigned()
    }

    /// Says whether anything but credit may hold a message up.
    #[inline]
    pub fn set_hindered(&mut self, is_hindered: bool) {
        self.budget = self.budget & isize::MAX | if is_hindered { isize::MIN } else { 0 };
    }

    /// Whether the credit is there, and nothing hinders.
    #[inline(always)]
    pub fn covers(&self, cost: usize) -> bool {
        cost.cast_signed() <= self.budget
    }

    #[inline(always)]
    pub fn spend(&mut self, cost: usize) {
        debug_assert!(cost <= self.available());
        self.budget -= cost.cast_signed();
    }

    /// Whether credit will come back only as messages match.
    pub fn is_peer_congested(&self) -> bool {
        self.is_peer_congested
    }

    #[inline]
    pub fn handle_grant(&mut self, grant: Grant) -> Result<(), Violation> {
        if grant.credit > 0 || grant.congested {
            self.budget += grant.credit as isize;
            self.is_peer_congested = grant.congested;
        }
        if self.available() > self.share { Err("more credit than it was given") } else { Ok(()) }
    }

    /// The most that [`try_charge`](Self::try_charge) takes.
    #[inline(always)]
    pub fn allowance(&self) -> usize {
        self.alarm_at.saturating_sub(self.owed + 1)
    }

    /// Counts an arriving message's cost as owed, unless that would make a grant due or be too much.
    #[inline(always)]
    pub fn try_charge(&mut self, cost: usize) -> bool {
        let is_quiet = self.owed + cost < self.alarm_at;
        if is_quiet {
            self.owed += cost;
        }
        is_quiet
    }

    /// Counts it in any case, if the peer had the credit. Returns whether a grant is now due.
    pub fn charge(&mut self, cost: usize) -> Result<bool, Violation> {
        if self.owed + cost + self.withheld > self.share {
            return Err("more than its credit");
        }
        self.owed += cost;
        self.set_marks();
        Ok(self.owed >= self.share / 4)
    }

    /// Keeps back a cost that was just [charged](Self::charge).
    pub fn withhold(&mut self, cost: usize) {
        (self.owed, self.withheld) = (self.owed - cost, self.withheld + cost);
        self.set_marks();
    }

    /// Gives a new peer no credit. The `Accept` tells it so.
    pub fn withhold_share(&mut self) {
        debug_assert_eq!(self.owed + self.withheld, 0);
        (self.withheld, self.told_congested, self.is_share_withheld) = (self.share, true, true);
        self.set_marks();
    }

    /// The other side of that.
    pub fn start_with_none(&mut self) {
        self.budget &= isize::MIN;
        self.is_peer_congested = true;
    }

    /// What [`withhold_share`](Self::withhold_share) kept back, which must then be released.
    pub fn take_withheld_share(&mut self) -> Option<usize> {
        std::mem::take(&mut self.is_share_withheld).then_some(self.share)
    }

    pub fn release(&mut self, cost: usize) {
        (self.owed, self.withheld) = (self.owed + cost, self.withheld - cost);
        self.set_marks();
    }

    /// Whether there is news that can't wait for another frame to ride on.
    pub fn is_grant_due(&self) -> bool {
        self.owed >= self.share / 4 || self.told_congested != (self.withheld > 0)
    }

    /// What the next frame should carry. Once that has gone, call [`granted`](Self::granted).
    #[inline(always)]
    pub fn grant(&self) -> Option<Grant> {
        (self.owed >= self.ride_at).then_some(Grant {
            credit: self.owed as u32,
            congested: self.withheld > 0,
            received: 0,
        })
    }

    #[inline(always)]
    pub fn granted(&mut self) {
        // An empty grant says nothing, so the end of congestion must bring credit.
        debug_assert!(self.owed > 0 || self.withheld > 0 || !self.told_congested);
        (self.owed, self.told_congested) = (0, self.withheld > 0);
        self.set_marks();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SHAPE: Shape = Shape::new(1040).share(4000);

    #[test]
    fn a_peer_may_neither_overspend_nor_give_back_what_it_never_had() {
        let mut credits = Credits::new(SHAPE);
        assert!(credits.handle_grant(Grant { credit: 1, ..Grant::default() }).is_err());
        assert_eq!([credits.charge(999), credits.charge(2501)], [Ok(false), Ok(true)]);
        credits.withhold(3500);
        assert_eq!(credits.charge(500), Ok(false));
        assert!(credits.charge(1).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn credit_is_conserved_and_a_sender_never_waits_in_vain(
            steps in prop::collection::vec((192..1193usize, any::<[bool; 3]>()), 0..200)
        ) {
            let (mut sender, mut receiver, mut stored) = (Credits::new(SHAPE), Credits::new(SHAPE), Vec::new());
            for (cost, [is_stored, matches, replies]) in steps {
                if cost <= sender.available() {
                    sender.spend(cost);
                    receiver.charge(cost).unwrap();
                    if is_stored {
                        receiver.withhold(cost);
                        stored.push(cost);
                    }
                }
                stored.pop_if(|_| matches).into_iter().for_each(|cost| receiver.release(cost));
                prop_assert!(!receiver.is_grant_due() || receiver.grant().is_some());
                if let Some(grant) = receiver.grant().filter(|_| replies || receiver.is_grant_due()) {
                    receiver.granted();
                    sender.handle_grant(grant).unwrap();
                }
                prop_assert_eq!(sender.available() + receiver.owed + receiver.withheld, 4000);
                prop_assert_eq!(sender.is_peer_congested(), !stored.is_empty());
                prop_assert!(sender.is_peer_congested() || sender.available() >= 1192);
            }
        }
    }
}
