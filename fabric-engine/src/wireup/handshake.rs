//! The state of a link that belongs to an endpoint.

use std::mem;

use selvedge_core::Address;

use crate::util::PendingKey;
use crate::wire::{Incarnation, Violation};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum LinkState {
    #[default]
    Open,
    /// Its greeting awaits an answer.
    Requested,
    /// It is about to be torn down, and its frames are ignored.
    Failed,
}

/// How far the two ends have got in closing a link while both live. Until that is settled, no operation starts on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Disconnect {
    #[default]
    No,
    Asked,
    Agreed,
}

/// Orders links by when they came, since their greetings may be read in another order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Arrival(pub(super) u64);

/// Who said that it holds an address, and when.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Introduction {
    pub incarnation: Incarnation,
    pub arrival: Arrival,
}

#[derive(Default)]
pub(crate) struct Handshake {
    state: LinkState,
    pub disconnect: Disconnect,
    /// Whether the peer is known to have been there.
    is_reached: bool,
    /// Whether this side greeted, and has had no answer yet.
    is_unanswered: bool,
    /// Whether any frame but a greeting or its answer has come.
    is_heard: bool,
    /// Whether this side dialed it only to watch the peer, and has yet to choose a link to send on.
    is_tentative: bool,
    /// The name in this side's greeting, if this side dialed.
    known_as: Option<Address>,
    introduction: Option<Introduction>,
    /// A later incarnation has claimed its address, and it ends after what has arrived.
    is_superseded: bool,
    /// Links from the same address, which wait until this one is answered or lost.
    rivals: Vec<PendingKey>,
}

impl Handshake {
    /// For a link on which this side has greeted.
    pub fn dialed(known_as: Address, awaits_answer: bool) -> Self {
        let state = if awaits_answer { LinkState::Requested } else { LinkState::Open };
        Self { state, known_as: Some(known_as), is_unanswered: true, ..Self::default() }
    }

    /// For a link on which the peer has greeted.
    pub fn greeted(introduction: Introduction) -> Self {
        Self { introduction: Some(introduction), ..Self::default() }
    }

    #[inline(always)]
    pub fn state(&self) -> LinkState {
        self.state
    }

    pub fn is_reached(&self) -> bool {
        self.is_reached
    }

    #[inline]
    pub fn is_heard(&self) -> bool {
        self.is_heard
    }

    #[inline]
    pub fn is_tentative(&self) -> bool {
        self.is_tentative
    }

    pub fn set_tentative(&mut self, is_tentative: bool) {
        self.is_tentative = is_tentative;
    }

    pub fn is_unanswered(&self) -> bool {
        self.is_unanswered
    }

    pub fn is_superseded(&self) -> bool {
        self.is_superseded
    }

    pub fn known_as(&self) -> Option<&Address> {
        self.known_as.as_ref()
    }

    pub(super) fn introduction(&self) -> Option<Introduction> {
        self.introduction
    }

    /// Notes a sign that the peer is there.
    pub fn reach(&mut self) {
        self.is_reached = true;
    }

    pub fn handle_frame(&mut self) {
        (self.is_reached, self.is_heard) = (true, true);
    }

    pub fn handle_turn_away(&mut self) {
        self.is_reached = !self.is_unanswered;
    }

    /// Checks that an `Accept` or a `Reject` answers something.
    pub fn check_answer(&self) -> Result<(), Violation> {
        if self.is_unanswered && self.state != LinkState::Failed {
            Ok(())
        } else {
            Err("an answer to no request")
        }
    }

    /// Takes an `Accept` that passed [`check_answer`](Self::check_answer).
    pub fn handle_accept(&mut self, introduction: Option<Introduction>) {
        debug_assert!(self.is_unanswered);
        (self.is_unanswered, self.is_reached) = (false, true);
        (self.state, self.introduction) = (LinkState::Open, introduction);
    }

    /// Returns whether it had not failed before.
    pub fn fail(&mut self) -> bool {
        mem::replace(&mut self.state, LinkState::Failed) != LinkState::Failed
    }

    /// Returns whether the link must now be hung up. It is still heard until it is reported down.
    pub fn supersede(&mut self) -> bool {
        self.state != LinkState::Failed && !mem::replace(&mut self.is_superseded, true)
    }

    pub fn add_rival(&mut self, rival: PendingKey) {
        self.rivals.push(rival);
    }

    pub fn take_rivals(&mut self) -> Vec<PendingKey> {
        mem::take(&mut self.rivals)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requested() -> Handshake {
        Handshake::dialed("shm://a".parse().unwrap(), true)
    }

    #[test]
    fn a_request_is_answered_once() {
        let mut handshake = requested();
        handshake.check_answer().unwrap();
        handshake.handle_accept(None);
        assert_eq!(handshake.state(), LinkState::Open);
        assert!(handshake.check_answer().is_err());
    }

    #[test]
    fn a_link_is_superseded_once_and_fails_once_and_a_failed_one_takes_no_answer() {
        let mut handshake = requested();
        assert_eq!([handshake.supersede(), handshake.supersede()], [true, false]);
        assert_eq!([handshake.fail(), handshake.fail()], [true, false]);
        assert!(handshake.check_answer().is_err());
    }
}
