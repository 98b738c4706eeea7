//! A send, RMA or atomic between its acceptance and its completion.

use selvedge_core::provider::Span;
use selvedge_core::{Buffer, CompletionLevel, Error, Label, Post};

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
    /// Bytes of its reply that have come.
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
        !matches!(self.work, Work::Send { class: Class::Short, level, .. } if level != CompletionLevel::Delivery)
    }

    pub fn is_send(&self) -> bool {
        self.class().is_some()
    }

    /// Bytes that the engines hold for it, here or in a reply.
    pub fn copied_bytes(&self) -> usize {
        if self.is_copy() || matches!(self.work, Work::Atomic(_)) { self.len } else { 0 }
    }

    /// Whether some of it has left, though it is still queued.
    pub fn has_begun(&self) -> bool {
        matches!(&self.work, Work::Rma(rma) if rma.written() > 0)
    }

    pub fn expects_reply(&self) -> bool {
        match &self.work {
            Work::Send { .. } => false,
            Work::Rma(rma) => rma.direction() == Direction::Read,
            Work::Atomic(request) => request.fetches(),
        }
    }

    /// Where a part of its reply goes, if one is due at `at`.
    pub fn room_for_reply(&mut self, at: usize) -> Option<*mut [u8]> {
        let is_due = self.expects_reply() && at == self.replied;
        Some(self.buffer.as_mut().filter(|_| is_due)?.room_at(at))
    }

    pub fn handle_reply(&mut self, at: usize, body: Span<'_>) -> Result<(), Violation> {
        if !self.expects_reply() || at != self.replied || body.len() > self.len - at {
            return Err("a reply that does not fit its request");
        }
        self.buffer.iter_mut().for_each(|buffer| buffer.write_at(at, body));
        self.replied += body.len();
        Ok(())
    }

    /// Checks that it may now end as a success.
    pub fn check_replied(&self) -> Result<(), Violation> {
        if self.expects_reply() && self.replied != self.len {
            Err("too short a reply")
        } else {
            Ok(())
        }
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
