//! The sends and receives of a call.

use std::time::Duration;

use selvedge_core::{Buffer, Completion, CompletionKind, Error, Message, Peek, Receive, Result};

use super::{Lane, Sleeper};
use crate::group::butterfly::Round;
use crate::group::call::{Call, Step, Tag};

/// How often a wait looks for a reason why it can never end.
const PATIENCE: Duration = Duration::from_millis(100);

/// What one message carries.
pub(in crate::group) enum Part<'a> {
    Copy(&'a [u8]),
    Owned(Buffer),
}

impl Part<'_> {
    pub const EMPTY: Self = Self::Copy(&[]);
}

impl<S: Sleeper> Lane<S> {
    /// Sends `part` if the round says so, and returns what came if it says that.
    pub async fn play(&mut self, round: Round, part: Part<'_>) -> Result<Option<Buffer>> {
        if round.sends {
            self.post(round.partner, part)?;
        }
        self.finish(round.receives.then_some(round.partner)).await
    }

    /// Whom to send to and whom to receive from, step by step, so that every member meets every other.
    pub fn pairings(&mut self) -> impl Iterator<Item = (usize, usize)> + use<S> {
        let (rank, size) = (self.rank, self.size());
        self.is_direct = true;
        (1..size).map(move |step| ((rank + step) % size, (rank + size - step) % size))
    }

    /// Starts a send, which [`finish`](Self::finish) waits for.
    pub fn post(&mut self, rank: usize, part: Part<'_>) -> Result<()> {
        self.post_with(rank, part, self.call.arguments)
    }

    pub fn post_with(&mut self, rank: usize, part: Part<'_>, data: u64) -> Result<()> {
        let tag = self.tag(self.rank, self.call.step);
        let message =
            Message::borrowed(&[]).tag(tag).data(data).to(self.peers[rank]).context(rank as u64);
        match part {
            Part::Copy(bytes) if bytes.len() <= self.domain.info().limits.max_inject => {
                self.endpoint.send_copy(message.map(|_| bytes))?
            }
            Part::Copy(bytes) => {
                // A full pool only makes it slower.
                let mut copy =
                    self.domain.alloc(bytes.len()).unwrap_or_else(|_| Buffer::zeroed(bytes.len()));
                copy.copy_from_slice(bytes);
                self.endpoint.send(message.map(|_| copy))?
            }
            Part::Owned(buffer) => self.endpoint.send(message.map(|_| buffer))?,
        }
        self.sending.push(rank);
        Ok(())
    }

    /// Waits for the sends, and for what `from` sends in this call, provided that it makes the same one.
    pub async fn finish(&mut self, from: Option<usize>) -> Result<Option<Buffer>> {
        let mut heard = None;
        if let Some(rank) = from {
            let mut entry = self.hear(rank).await?;
            heard = match Call::of(&entry) {
                Some(call) if call == self.call => entry.take_buffer(),
                Some(call) => return Err(self.disagreement(rank, call)),
                None => {
                    return Err(Error::invalid(format!("rank {rank} sent a malformed message")));
                }
            };
        }
        while let Some(&rank) = self.sending.first() {
            match self.next_within(Some(PATIENCE)).await? {
                Some(entry) => self.end_send(&entry)?,
                // Whoever has the lane of a member that left belongs to another group.
                None if self.has_left(rank)? => return Err(self.blame(rank, None)),
                None => self.check_deadline(|| format!("rank {rank}"))?,
            }
        }
        Ok(heard)
    }

    fn end_send(&mut self, entry: &Completion) -> Result<()> {
        let rank = entry.context() as usize;
        self.sending.retain(|other| *other != rank);
        entry.error().map_or(Ok(()), |error| Err(self.blame(rank, Some(error))))
    }

    /// What `rank` sends in its call of the same number, whichever call that is.
    pub async fn hear(&mut self, rank: usize) -> Result<Completion> {
        let receive = Receive::pooled(usize::MAX).from(self.peers[rank]).context(rank as u64);
        self.endpoint.recv(receive.tag(self.tag(rank, self.call.step)).ignore(Tag::STEP))?;
        let mut is_reminded = false;
        let entry = loop {
            match self.next_within(Some(PATIENCE)).await? {
                Some(entry) if entry.kind() == CompletionKind::Send => self.end_send(&entry)?,
                Some(entry) => break entry,
                None if self.has_left(rank)? && self.endpoint.cancel(rank as u64)? => {}
                None => {
                    self.look_for_strays(rank)?;
                    self.check_deadline(|| format!("rank {rank}"))?;
                    // If it is in another call, it waits for partners who have gone on.
                    if self.call.step == Step::FanIn && !std::mem::replace(&mut is_reminded, true) {
                        self.tell(rank, Step::Reminder, &[]);
                    }
                }
            }
        };
        match entry.error() {
            None if matches!(
                Step::of(&entry),
                Some(Step::Abort | Step::Dispute | Step::Timeout)
            ) =>
            {
                self.take_note(&entry);
                Err(self.blame(rank, None))
            }
            None => Ok(entry),
            Some(error @ (Error::Cancelled | Error::PeerGone { .. })) => {
                Err(self.blame(rank, Some(error)))
            }
            Some(error) => Err(error.clone()),
        }
    }

    /// Fails if this call has a message that none of its receives will take.
    fn look_for_strays(&self, awaited: usize) -> Result<()> {
        let find = |step, ignored| {
            self.endpoint.peek(Peek::new().tag(self.tag(awaited, step)).ignore(ignored).passive())
        };
        if self.call.step != Step::FanIn
            && let Some(fan_in) = find(Step::FanIn, Tag::RANK)?
        {
            return Err(self.disagreement(Tag::rank_of(&fan_in), Call::plain(Step::FanIn)));
        }
        match find(self.call.step, 0)?.as_ref().and_then(Completion::unknown_sender) {
            Some(alias) => Err(Error::invalid(format!(
                "rank {awaited} calls from {alias}, but is known as {}; bind its endpoint to one address",
                self.addresses[awaited]
            ))),
            None => Ok(()),
        }
    }
}
