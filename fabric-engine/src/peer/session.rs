//! What lets a link go on over a new connection, with no frame lost or doubled.
//!
//! Each side counts the frames that it has received, and every frame that it sends carries that count. A sent frame
//! is kept until the peer's count covers it. After a break the two swap their counts, and send the rest again.

use std::collections::VecDeque;

use selvedge_core::AccessFault;
use selvedge_core::provider::Span;

use crate::util::OpKey;
use crate::wire::{Frame, Grant, Received, RemoteRange, Role, SessionId, Violation};

/// After so many frames, an acknowledgement goes even with no frame to ride on. Messages bring one sooner, with credit.
const FRAMES_PER_ACK: u64 = 256;
/// What an idle link keeps of the room that a burst took.
const IDLE_BYTES: usize = 4 << 10;

/// Where a kept frame's body is. Long ones stay in place, since their operation outlasts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keep {
    Copy,
    InOp { op: OpKey, at: usize },
    InRegion { range: RemoteRange, at: usize },
}

#[derive(Clone, Copy)]
pub(crate) struct Kept {
    pub frame: Frame,
    pub grant: Grant,
    pub place: Keep,
    pub len: usize,
    /// The bytes that were copied before it, since the session began.
    copied_before: usize,
}

impl Kept {
    fn is_message(&self) -> bool {
        matches!(self.frame, Frame::Eager { ack: None, .. })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Live,
    /// The connection broke, and a `Resume` must be the next one's first frame.
    Broken,
    AwaitingAnswer,
    /// The dialer's `Resume` has come.
    OwingAnswer,
}

pub(crate) struct Session {
    id: SessionId,
    role: Role,
    state: State,
    received: Received,
    /// How many of those frames the peer has been told of.
    told: u64,
    is_ack_wanted: bool,
    /// How many frames the peer has, and so which is the first in `kept`.
    acked: u64,
    kept: VecDeque<Kept>,
    /// How many at the back of `kept` have yet to go on this connection.
    unsent: usize,
    /// If the peer has part of the first of those, the bytes that it lacks.
    missing: usize,
    /// The bodies that were copied, from byte `bytes_dropped` of the session on.
    bytes: Vec<u8>,
    bytes_dropped: usize,
}

impl Session {
    pub fn new(id: SessionId, role: Role) -> Self {
        // An acceptor has had the greeting.
        let received = Received { frames: (role == Role::Acceptor).into(), missing: 0 };
        let (told, is_ack_wanted, acked, kept, unsent, missing, bytes, bytes_dropped) =
            Default::default();
        Self {
            id,
            role,
            state: State::Live,
            received,
            told,
            is_ack_wanted,
            acked,
            kept,
            unsent,
            missing,
            bytes,
            bytes_dropped,
        }
    }

    pub fn name(&self) -> (SessionId, Role) {
        (self.id, self.role)
    }

    /// Whether a new frame may go.
    #[inline]
    pub fn is_caught_up(&self) -> bool {
        self.state == State::Live && self.unsent == 0
    }

    pub fn is_broken(&self) -> bool {
        matches!(self.state, State::Broken | State::AwaitingAnswer)
    }

    pub fn acked(&self) -> u64 {
        self.acked
    }

    /// The eager messages that the peer is not known to have, apart from those that it will answer.
    pub fn unacked_messages(&self) -> usize {
        self.kept.iter().filter(|kept| kept.is_message()).count()
    }

    pub fn has_unacked_messages(&self) -> bool {
        self.kept.iter().any(Kept::is_message)
    }

    /// The count for the next frame to carry. It moves by less than its 16 bits could be mistaken for.
    #[inline]
    pub fn next_ack(&self) -> u64 {
        self.received.frames.min(self.told + i16::MAX as u64)
    }

    #[inline]
    fn ack_sent(&mut self) {
        self.told = self.next_ack();
        self.is_ack_wanted &= self.told < self.received.frames;
    }

    pub fn want_ack(&mut self) {
        self.is_ack_wanted = true;
    }

    pub fn is_ack_due(&self) -> bool {
        self.is_ack_wanted || self.received.frames - self.told >= FRAMES_PER_ACK
    }

    /// Keeps a frame that has just gone for the first time.
    #[inline]
    pub fn keep(&mut self, frame: Frame, grant: Grant, place: Keep, body: Span<'_>) {
        debug_assert!(self.is_caught_up());
        let copied_before = self.bytes_dropped + self.bytes.len();
        if place == Keep::Copy {
            body.append_to(&mut self.bytes);
        }
        self.kept.push_back(Kept { frame, grant, place, len: body.len(), copied_before });
        self.ack_sent();
    }

    /// Counts a frame that has come, and takes the count that it carries.
    #[inline]
    pub fn handle_frame(&mut self, ack: u16) -> Result<(), Violation> {
        if self.state != State::Live {
            return Err("traffic before its answer");
        }
        self.received = Received { frames: self.received.frames + 1, missing: 0 };
        let newly = ack.wrapping_sub(self.acked as u16).into();
        self.forget(newly, self.kept.len() - self.unsent)
    }

    /// Notes that the latest frame lacks so many bytes yet. It counts only once it lacks none.
    pub fn handle_part(&mut self, missing: usize) {
        let whole = self.received.frames - u64::from(self.received.missing == 0);
        self.received = Received { frames: whole + u64::from(missing == 0), missing };
    }

    fn forget(&mut self, frames: usize, most: usize) -> Result<(), Violation> {
        if frames > most {
            return Err("an acknowledgement of frames that were never sent");
        }
        if frames == 0 {
            return Ok(());
        }
        self.kept.drain(..frames);
        self.acked += frames as u64;
        let end = self.bytes_dropped + self.bytes.len();
        let spent = self.kept.front().map_or(end, |first| first.copied_before) - self.bytes_dropped;
        // Only then is moving the rest cheaper than what it frees.
        if 2 * spent >= self.bytes.len() {
            self.bytes.drain(..spent);
            self.bytes_dropped += spent;
        }
        if spent <= IDLE_BYTES && self.kept.is_empty() {
            self.bytes.shrink_to(IDLE_BYTES);
            self.kept.shrink_to(IDLE_BYTES / size_of::<Kept>());
        }
        Ok(())
    }

    pub fn interrupt(&mut self) {
        self.state = State::Broken;
    }

    /// Takes the peer's count, from its `Resume` or `Resumed`.
    pub fn handle_count(
        &mut self,
        Received { frames, missing }: Received,
    ) -> Result<(), Violation> {
        if self.role == Role::Dialer && self.state != State::AwaitingAnswer {
            return Err("an answer to no request");
        }
        self.forget(frames.wrapping_sub(self.acked) as usize, self.kept.len())?;
        let can_split =
            |first: &Kept| missing <= first.len && first.frame.skip(first.len).is_some();
        if missing > 0 && !self.kept.front().is_some_and(can_split) {
            return Err("a request for part of a frame that has none");
        }
        (self.unsent, self.missing) = (self.kept.len(), missing);
        self.state = if self.role == Role::Dialer { State::Live } else { State::OwingAnswer };
        Ok(())
    }

    /// The frame that must open a new connection. Once it has gone, call [`opened`](Self::opened).
    pub fn opening(&self) -> Option<Frame> {
        let received = self.received;
        match self.state {
            State::Broken => Some(Frame::Resume { session: self.id, from: self.role, received }),
            State::OwingAnswer => Some(Frame::Resumed { received }),
            State::Live | State::AwaitingAnswer => None,
        }
    }

    pub fn opened(&mut self) {
        self.state = if self.state == State::Broken { State::AwaitingAnswer } else { State::Live };
        self.told = self.received.frames;
    }

    /// The next frame to send again, less what the peer has of it, and its body if that was copied. Once it has
    /// gone, call [`repeated`](Self::repeated).
    pub fn next_repeat(&self) -> Option<(Kept, Span<'_>)> {
        let mut kept =
            *self.kept.get(self.kept.len() - self.unsent).filter(|_| self.state == State::Live)?;
        let mut copy = Span::from(&self.bytes).skip(kept.copied_before - self.bytes_dropped);
        if self.missing > 0 {
            let taken = kept.len - self.missing;
            // The grant came with the part.
            (kept.grant, kept.len, copy) = (Grant::default(), self.missing, copy.skip(taken));
            kept.frame = kept.frame.skip(taken).unwrap_or(kept.frame);
            if let Keep::InOp { at, .. } | Keep::InRegion { at, .. } = &mut kept.place {
                *at += taken;
            }
        }
        kept.grant.received = self.next_ack() as u16;
        Some((kept, copy.take(kept.len)))
    }

    pub fn repeated(&mut self) {
        (self.unsent, self.missing) = (self.unsent - 1, 0);
        self.ack_sent();
    }

    /// A read's reply can't be sent again, so the next answer that is kept for it must tell of the fault.
    pub fn spoil_read(&mut self, read: u64, why: AccessFault) {
        // A list of ranges has an answer for each.
        let sent = self.kept.len() - self.unsent;
        let answer = self.kept.iter_mut().skip(sent).find_map(|kept| match &mut kept.frame {
            Frame::Ack { op, fault } if *op == read => Some(fault),
            _ => None,
        });
        answer.into_iter().for_each(|fault| *fault = Some(why));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair() -> [Session; 2] {
        let mut dialer = Session::new(SessionId(1), Role::Dialer);
        dialer.keep(Frame::Credit, Grant::default(), Keep::Copy, b"greeting".into());
        [dialer, Session::new(SessionId(1), Role::Acceptor)]
    }

    #[test]
    fn a_spoilt_reply_blames_its_own_range_of_a_list() {
        let [_, mut target] = pair();
        for frame in
            [[Frame::Reply { op: 7, at: 0 }, Frame::Ack { op: 7, fault: None }]; 3].concat()
        {
            target.keep(frame, Grant::default(), Keep::Copy, Span::EMPTY);
        }
        target.unsent = 4;
        target.spoil_read(7, AccessFault::Key);
        let is_spoilt = |kept: &Kept| matches!(kept.frame, Frame::Ack { fault: Some(_), .. });
        assert!(target.kept.iter().map(is_spoilt).eq([false, false, false, true, false, false]));
    }

    fn resume([dialer, acceptor]: &mut [Session; 2]) {
        dialer.interrupt();
        let Some(Frame::Resume { received, .. }) = dialer.opening() else { panic!() };
        dialer.opened();
        acceptor.handle_count(received).unwrap();
        let Some(Frame::Resumed { received }) = acceptor.opening() else { panic!() };
        acceptor.opened();
        dialer.handle_count(received).unwrap();
    }

    #[test]
    fn only_the_end_of_a_frame_that_came_in_part_is_sent_again_however_often_it_breaks() {
        let (mut sides, grant) = (pair(), Grant { credit: 5, ..Grant::default() });
        sides[0].keep(Frame::Chunk { recv: 1, at: 10 }, grant, Keep::Copy, b"abcdef".into());
        sides[1].handle_frame(0).unwrap();
        sides[1].handle_part(4);
        sides[1].handle_part(2);
        for _ in 0..2 {
            resume(&mut sides);
            let (kept, body) = sides[0].next_repeat().unwrap();
            assert_eq!((kept.frame, kept.grant.credit), (Frame::Chunk { recv: 1, at: 14 }, 0));
            assert_eq!(body.to_vec(), b"ef");
            sides[0].repeated();
            assert!(sides[0].is_caught_up());
        }
    }

    #[test]
    fn counts_stay_right_past_their_sixteen_bits() {
        let [mut dialer, mut acceptor] = pair();
        for _ in 0..200_000 {
            dialer.keep(Frame::Credit, Grant::default(), Keep::Copy, Span::EMPTY);
            acceptor.handle_frame(0).unwrap();
        }
        acceptor.want_ack();
        while acceptor.is_ack_due() {
            dialer.handle_frame(acceptor.next_ack() as u16).unwrap();
            acceptor.keep(Frame::Credit, Grant::default(), Keep::Copy, Span::EMPTY);
        }
        assert_eq!((dialer.acked(), dialer.kept.len()), (200_001, 0));
    }

    #[test]
    fn a_count_of_frames_that_were_never_sent_is_refused() {
        let [mut dialer, mut acceptor] = pair();
        assert!(dialer.handle_frame(2).is_err());
        assert!(acceptor.handle_count(Received { frames: 1, missing: 0 }).is_err());
        assert!(acceptor.handle_count(Received { frames: 0, missing: 1 }).is_err());
    }
}
