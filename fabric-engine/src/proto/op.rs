//! A send, RMA or atomic between its acceptance and its completion.

use selvedge_core::provider::Span;
use selvedge_core::{AccessFault, Buffer, CompletionLevel, Error, Label, Post};

use super::atomic::AtomicRequest;
use super::rma::RmaInitiator;
use super::rndv::RndvSend;
use crate::transport::{Direction, Shape};
use crate::util::PeerKey;
use crate::wire::Violation;

pub(crate) enum Work {
    Send {
        label: Label,
        level: CompletionLevel,
        /// Whether the buffer is the engine's copy of borrowed bytes.
        is_copy: bool,
        class: Class,
        rndv: RndvSend,
    },
    Rma(RmaInitiator),
    Atomic(AtomicRequest),
}

impl Work {
    /// That of a short send whose frame has gone, and has yet to settle.
    #[inline(always)]
    pub fn settling(label: Label) -> Self {
        let (level, rndv) = (CompletionLevel::Transmit, RndvSend::default());
        Self::Send { label, level, is_copy: false, class: Class::Short, rndv }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    /// In its peer's backlog. Part of a write may have left.
    Queued,
    /// With the transport, which has yet to vouch for it.
    Settling,
    /// The device is moving it.
    Moving,
    /// The peer will answer.
    Sent,
}

/// Short and long messages each have their own limit in bytes, so that a few long ones never keep a short one out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Class {
    Short,
    Long,
}

impl Class {
    #[inline]
    pub fn of(len: usize, shape: Shape) -> Self {
        if len <= shape.max_eager { Self::Short } else { Self::Long }
    }
}

pub(crate) struct Op {
    pub peer: PeerKey,
    pub post: Post,
    pub work: Work,
    pub buffer: Option<Buffer>,
    pub len: usize,
    /// Whether it was posted with a fence. `post.fence` says whether it still waits, for its own or an earlier one's.
    pub is_fence: bool,
    /// Whether it repeats a send that has completed, and so ends without a trace.
    pub is_repeat: bool,
    /// How it fails when its turn comes.
    pub doom: Option<Box<Error>>,
    /// Bytes that have come of the reply that is due next.
    replied: usize,
}

impl Op {
    #[inline]
    pub fn new(peer: PeerKey, post: Post, work: Work, len: usize, buffer: Option<Buffer>) -> Self {
        Self {
            peer,
            post,
            work,
            buffer,
            len,
            is_fence: post.fence,
            is_repeat: false,
            doom: None,
            replied: 0,
        }
    }

    /// The buffer's contiguous bytes from `at` on.
    pub fn span_at(&self, at: usize) -> Span<'_> {
        self.buffer.as_ref().map_or(Span::EMPTY, |buffer| buffer.span_at(at))
    }

    pub fn is_copy(&self) -> bool {
        matches!(self.work, Work::Send { is_copy: true, .. })
    }

    /// The program's buffer. The engine's own copy is plain heap memory, which is safe to free under the lock.
    pub fn take_own_buffer(&mut self) -> Option<Buffer> {
        self.buffer.take().filter(|_| !self.is_copy())
    }

    /// `None` for an RMA or an atomic.
    pub fn class(&self) -> Option<Class> {
        if let Work::Send { class, .. } = self.work { Some(class) } else { None }
    }

    /// Whether it can't complete without the peer, even given credit.
    pub fn needs_answer(&self) -> bool {
        !matches!(self.work, Work::Send { class: Class::Short, level, .. } if level < CompletionLevel::Delivery)
    }

    pub fn is_send(&self) -> bool {
        self.class().is_some()
    }

    /// Bytes that the engines hold for it, here or in a reply.
    pub fn copied_bytes(&self) -> usize {
        match &self.work {
            Work::Send { is_copy: true, .. } | Work::Atomic(_) => self.len,
            Work::Send { .. } => 0,
            Work::Rma(rma) => rma.footprint(),
        }
    }

    /// Whether, once it has left, it has yet to take effect at the target.
    pub fn is_served_by_target(&self) -> bool {
        match &self.work {
            Work::Send { .. } => false,
            Work::Rma(rma) => rma.is_handed_over(),
            Work::Atomic(_) => true,
        }
    }

    /// Whether a part of it is waiting for an answer, though the rest is still queued.
    pub fn awaits_answer_early(&self) -> bool {
        matches!(&self.work, Work::Rma(rma) if rma.awaits_answer())
    }

    /// Whether some of it has left, though it is still queued.
    pub fn has_begun(&self) -> bool {
        matches!(&self.work, Work::Rma(rma) if rma.has_begun())
    }

    pub fn expects_reply(&self) -> bool {
        match &self.work {
            Work::Send { .. } => false,
            Work::Rma(rma) => rma.direction() == Direction::Read,
            Work::Atomic(request) => request.fetches(),
        }
    }

    /// Where in the buffer the next reply starts, and its length.
    fn next_reply(&self) -> (usize, usize) {
        if let Work::Rma(rma) = &self.work { rma.answered_next() } else { (0, self.len) }
    }

    /// Where a part of its reply goes, if one is due at `at`.
    pub fn room_for_reply(&mut self, at: usize) -> Option<*mut [u8]> {
        let (is_due, (start, _)) = (self.expects_reply() && at == self.replied, self.next_reply());
        Some(self.buffer.as_mut().filter(|_| is_due)?.room_at(start + at))
    }

    pub fn handle_reply(&mut self, at: usize, body: Span<'_>) -> Result<(), Violation> {
        let (start, len) = self.next_reply();
        if !self.expects_reply() || at != self.replied || body.len() > len - at {
            return Err("a reply that does not fit its request");
        }
        self.buffer.iter_mut().for_each(|buffer| buffer.write_at(start + at, body));
        self.replied += body.len();
        Ok(())
    }

    /// Takes the peer's answer. Returns the outcome, if no other answer is due.
    pub fn handle_ack(
        &mut self,
        fault: Option<AccessFault>,
    ) -> Result<Option<Option<AccessFault>>, Violation> {
        if fault.is_none() && self.expects_reply() && self.replied != self.next_reply().1 {
            return Err("too short a reply");
        }
        self.replied = 0;
        Ok(if let Work::Rma(rma) = &mut self.work { rma.handle_ack(fault) } else { Some(fault) })
    }

    /// Checks a CTS for the first `len` bytes.
    pub fn check_cts(&self, len: usize) -> Result<(), Violation> {
        let is_expected = matches!(&self.work, Work::Send { rndv, .. } if rndv.is_announced());
        if is_expected && len <= self.len {
            Ok(())
        } else {
            Err("a request for bytes that were not announced")
        }
    }
}
