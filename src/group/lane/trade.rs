//! The sends and receives of a call.

use std::time::Duration;

use selvedge_core::{Buffer, Completion, CompletionKind, Error, Message, Peek, Receive, Result};

use super::{Lane, Sleeper, UNAWAITED};
use crate::group::butterfly::Round;
use crate::group::call::{Call, Step, Tag};

/// How often a wait looks for a reason why it can never end.
const PATIENCE: Duration = Duration::from_millis(100);
/// A pooled receive waits for room, so a longer message is announced and gets a buffer beforehand.
const LONGEST_POOLED: usize = 1 << 20;
/// A call takes no more from the pool than this, so that it never waits for room which it holds itself.
const MOST_POOLED: usize = 128 << 20;

/// What one message carries.
pub(in crate::group) enum Part<'a> {
    Copy(&'a [u8]),
    Owned(Buffer),
}

impl Part<'_> {
    pub const EMPTY: Self = Self::Copy(&[]);

    fn len(&self) -> usize {
        match self {
            Self::Copy(bytes) => bytes.len(),
            Self::Owned(buffer) => buffer.len(),
        }
    }
}

impl<S: Sleeper> Lane<S> {
    /// Sends `part` if the round says so, and returns what came if it says that.
    #[inline]
    pub async fn play(&mut self, round: Round, part: Part<'_>) -> Result<Option<Buffer>> {
        if round.sends {
            self.post(round.partner, part)?;
        }
        self.finish(round.receives.then_some(round.partner)).await
    }

    /// Whom to send to and whom to receive from, step by step, so that every member meets every other. Call it
    /// before the rounds, since others may be past those and waiting for this member when it fails.
    pub fn pairings(&mut self) -> impl Iterator<Item = (usize, usize)> + use<S> {
        let (rank, size) = (self.rank, self.size());
        self.is_direct = true;
        (1..size).map(move |step| ((rank + step) % size, (rank + size - step) % size))
    }

    /// Counts `len` bytes against the call's share of the pool, if they fit.
    fn may_pool(&mut self, len: usize) -> bool {
        let fits = len <= MOST_POOLED - self.pooled;
        self.pooled += if fits { len } else { 0 };
        fits
    }

    /// A full pool only makes it slower.
    fn buffer(&mut self, len: usize) -> Result<Buffer> {
        if self.may_pool(len)
            && let Ok(buffer) = self.domain.alloc(len)
        {
            return Ok(buffer);
        }
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| {
            Error::invalid(format!("there is no memory for a message of {len} bytes"))
        })?;
        bytes.resize(len, 0);
        Ok(bytes.into())
    }

    /// Starts a send, which [`finish`](Self::finish) waits for.
    pub fn post(&mut self, rank: usize, part: Part<'_>) -> Result<()> {
        let (tag, data) = (self.tag(self.rank, self.call.step), self.call.arguments);
        let message =
            Message::borrowed(&[]).tag(tag).data(data).to(self.peers[rank]).context(rank as u64);
        if part.len() > LONGEST_POOLED {
            let length = Message::borrowed(&[]).tag(self.tag(self.rank, Step::Length));
            self.endpoint.send_copy(
                length.data(part.len() as u64).to(self.peers[rank]).context(UNAWAITED),
            )?;
        }
        match part {
            Part::Copy(bytes) if bytes.len() <= self.domain.info().limits.max_inject => {
                self.endpoint.send_copy(message.map(|_| bytes))?
            }
            Part::Copy(bytes) => {
                let mut copy = self.buffer(bytes.len())?;
                copy.copy_from_slice(bytes);
                self.endpoint.send(message.map(|_| copy))?
            }
            Part::Owned(buffer) => self.endpoint.send(message.map(|_| buffer))?,
        }
        self.sending.push(rank);
        Ok(())
    }

    /// Takes what `rank` sends in its call of the same number, whichever call that is.
    #[inline]
    fn receive(&self, rank: usize, receive: Receive) -> Result<()> {
        let receive = receive.from(self.peers[rank]).context(rank as u64);
        Ok(self.endpoint.recv(receive.tag(self.tag(rank, self.call.step)).ignore(Tag::STEP))?)
    }

    /// Waits for the sends, and for what `from` sends in this call, provided that it makes the same one.
    #[inline]
    pub async fn finish(&mut self, mut from: Option<usize>) -> Result<Option<Buffer>> {
        if let Some(rank) = from {
            self.receive(rank, Receive::pooled(usize::MAX))?;
        }
        let (mut heard, mut is_reminded, mut is_announced) = (None, false, false);
        while let Some(awaited) = from.or(self.sending.first().copied()) {
            if !self.fill(Some(PATIENCE)).await? {
                self.look_into_silence(awaited, from.is_some(), &mut is_reminded)?;
            }
            for index in 0..self.entries.len() {
                let entry = &mut self.entries[index];
                let rank = entry.context() as usize;
                match (entry.kind(), entry.error()) {
                    (CompletionKind::Send, None) => self.sending.retain(|other| *other != rank),
                    (_, None) if Call::of(entry).is_some_and(|theirs| self.call.agree(theirs)) => {
                        let len = entry.len();
                        (heard, from) = (entry.take_buffer(), None);
                        if is_announced {
                            heard.iter_mut().for_each(|bytes| bytes.truncate(len));
                        } else if !self.may_pool(len) {
                            heard = heard.map(|bytes| bytes.to_vec().into());
                        }
                    }
                    (_, None) if Step::of(entry) == Some(Step::Length) => {
                        let len = entry.data().unwrap_or_default() as usize;
                        let buffer = self.buffer(len)?;
                        self.receive(rank, Receive::new(buffer))?;
                        is_announced = true;
                    }
                    _ => return Err(self.explain(index)),
                }
            }
            self.entries.clear();
        }
        Ok(heard)
    }

    /// Why an entry is not what the call waited for.
    #[cold]
    fn explain(&mut self, index: usize) -> Error {
        let entry = self.entries.remove(index);
        let rank = entry.context() as usize;
        match (entry.error(), Call::of(&entry)) {
            (Some(error @ (Error::Cancelled | Error::PeerGone { .. })), _) => {
                // It may have done its part under another address, and gone on.
                self.check_alias(rank).err().unwrap_or_else(|| self.blame(rank, Some(error)))
            }
            (Some(error), _) => error.clone(),
            (None, Some(Call { step: Step::Abort | Step::Dispute | Step::Timeout, .. })) => {
                self.take_note(&entry);
                self.blame(rank, None)
            }
            (None, Some(call)) => self.disagreement(rank, call),
            (None, None) => Error::invalid(format!("rank {rank} sent a malformed message")),
        }
    }

    /// Fails if the wait for `rank` can never end, or has lasted too long.
    #[cold]
    fn look_into_silence(
        &mut self,
        rank: usize,
        is_receiving: bool,
        is_reminded: &mut bool,
    ) -> Result<()> {
        self.check_alias(rank)?;
        // Whoever has the lane of a member that left belongs to another group. A receive that has matched will end by itself.
        if self.has_left(rank)? && (self.endpoint.cancel(rank as u64)? || !is_receiving) {
            return Err(self.blame(rank, None));
        }
        self.look_for_strays(rank)?;
        // If it is in another call, it waits for partners who have gone on.
        if is_receiving && self.call.step == Step::FanIn && !std::mem::replace(is_reminded, true) {
            self.tell(rank, Step::Reminder, &[]);
        }
        self.check_deadline(|| format!("rank {rank}"))
    }

    /// Fails if this call has a message that none of its receives will take.
    fn look_for_strays(&self, awaited: usize) -> Result<()> {
        if self.call.step != Step::FanIn
            && let Some(fan_in) = self.find(awaited, Step::FanIn, Tag::RANK)?
        {
            return Err(self.disagreement(Tag::rank_of(&fan_in), Call::plain(Step::FanIn)));
        }
        Ok(())
    }

    fn find(&self, rank: usize, step: Step, ignored: u64) -> Result<Option<Completion>> {
        self.endpoint.peek(Peek::new().tag(self.tag(rank, step)).ignore(ignored).passive())
    }

    /// Fails if the message that is awaited has come from an address other than its sender's.
    fn check_alias(&self, awaited: usize) -> Result<()> {
        match self.find(awaited, self.call.step, 0)?.as_ref().and_then(Completion::unknown_sender) {
            Some(alias) => Err(Error::invalid(format!(
                "rank {awaited} calls from {alias}, but is known as {}; bind its endpoint to one address",
                self.addresses[awaited]
            ))),
            None => Ok(()),
        }
    }
}
