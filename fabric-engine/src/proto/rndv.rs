//! Rendezvous: a payload stays at its sender until a receive has matched it.
//!
//! The sender sends an RTS. The receiver copies the payload by the RTS's offer, or asks for it in
//! chunks with a CTS, or does both from opposite ends. Then it sends an ACK.

use selvedge_core::Label;

use crate::util::{OpKey, RndvKey, Word};
use crate::wire::{Caching, Frame, Offer, Violation};

/// The sender's side.
#[derive(Default)]
pub(crate) struct RndvSend {
    offer: Option<Offer>,
    is_announced: bool,
}

impl RndvSend {
    /// The RTS to send. `offer` is called until it gives one.
    pub fn rts(
        &mut self,
        op: OpKey,
        label: Label,
        len: usize,
        offer: impl FnOnce() -> Option<Offer>,
    ) -> Frame {
        self.offer = self.offer.or_else(offer);
        Frame::Rts { label, op: op.word(), len, offer: self.offer }
    }

    pub fn rts_sent(&mut self) {
        debug_assert!(!self.is_announced);
        self.is_announced = true;
    }

    /// Whether a CTS may come. Another follows if the first was for a receive that has since taken a different message.
    pub fn is_announced(&self) -> bool {
        self.is_announced
    }

    /// The offer, which must be retracted when the send ends.
    pub fn offer(&self) -> Option<Offer> {
        self.offer
    }
}

/// What a receiver keeps of an RTS.
#[derive(Clone, Copy)]
pub(crate) struct Rts {
    pub op: u64,
    pub offer: Option<Offer>,
}

/// The receiver's side, from the match on.
pub(crate) struct RndvRecv {
    /// Its offer is cleared once that is of no more use.
    rts: Rts,
    /// How chunks were asked for, if they were.
    cts: Option<Caching>,
    /// Chunks have brought the bytes before `front`, and pulls those from `back` on.
    front: usize,
    back: usize,
    len: usize,
}

impl RndvRecv {
    /// `len` is the message's length, or the buffer's if that is less.
    pub fn new(rts: Rts, len: usize) -> Self {
        Self { rts, cts: None, front: 0, back: len, len }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The bytes still to come.
    pub fn left(&self) -> usize {
        self.back.saturating_sub(self.front)
    }

    pub fn offer(&self) -> Option<Offer> {
        self.rts.offer
    }

    pub fn give_up_offer(&mut self) {
        self.rts.offer = None;
    }

    pub fn asked_for(&self) -> Option<Caching> {
        self.cts
    }

    /// The CTS to send, unless there has been one.
    pub fn poll_cts(&mut self, key: RndvKey, caching: Caching) -> Option<Frame> {
        let cts = Frame::Cts { op: self.rts.op, recv: key.word(), len: self.back, caching };
        self.cts.is_none().then_some(cts).inspect(|_| self.cts = Some(caching))
    }

    /// Up to `most` bytes to pull next. They are at the back, where chunks come last.
    pub fn tail(&self, most: usize) -> std::ops::Range<usize> {
        self.back.saturating_sub(most).max(self.front)..self.back
    }

    /// Notes that the bytes from `start` on are all in.
    pub fn pulled(&mut self, start: usize) {
        debug_assert!((self.front..=self.back).contains(&start));
        self.back = start;
    }

    /// The most bytes that a chunk at `at` may hold, if one is due there.
    pub fn room_for_chunk(&self, at: usize) -> Option<usize> {
        (self.cts.is_some() && at == self.front).then(|| self.len - at)
    }

    pub fn handle_chunk(&mut self, at: usize, len: usize) -> Result<(), Violation> {
        self.room_for_chunk(at).filter(|room| len <= *room).ok_or(UNASKED)?;
        self.front += len;
        Ok(())
    }

    pub fn rts(&self) -> Rts {
        self.rts
    }
}

pub(crate) const UNASKED: Violation = "bytes that nobody asked for";

#[cfg(test)]
mod tests {
    use super::*;

    fn receive() -> RndvRecv {
        RndvRecv::new(Rts { op: 1, offer: Some(Offer([0; 3])) }, 100)
    }

    #[test]
    fn chunks_come_in_order_and_only_after_one_cts() {
        let (mut recv, key) = (receive(), RndvKey::default());
        assert_eq!(recv.handle_chunk(0, 10), Err(UNASKED));
        assert!(recv.poll_cts(key, Caching::Usual).is_some());
        assert!(recv.poll_cts(key, Caching::Bypass).is_none());
        assert_eq!(recv.handle_chunk(0, 10), Ok(()));
        assert_eq!([recv.handle_chunk(0, 10), recv.handle_chunk(10, 91)], [Err(UNASKED); 2]);
        assert_eq!((recv.handle_chunk(10, 90), recv.left()), (Ok(()), 0));
    }

    #[test]
    fn chunks_and_pulls_meet_and_may_overlap() {
        let mut recv = receive();
        recv.poll_cts(RndvKey::default(), Caching::Usual);
        assert_eq!(recv.tail(30), 70..100);
        recv.pulled(70);
        recv.handle_chunk(0, 50).unwrap();
        assert_eq!((recv.tail(30), recv.left()), (50..70, 20));
        recv.handle_chunk(50, 50).unwrap();
        assert_eq!(recv.left(), 0);
    }

    #[test]
    fn a_sender_offers_once_and_takes_a_cts_only_after_its_rts() {
        let (mut send, offer) = (RndvSend::default(), Some(Offer([1, 2, 3])));
        for given in [offer, None] {
            let rts = send.rts(OpKey::default(), Label::default(), 9, || given);
            assert!(matches!(rts, Frame::Rts { offer: sent, .. } if sent == offer));
        }
        assert!(!send.is_announced());
        send.rts_sent();
        assert!(send.is_announced());
    }
}
