//! A group's own endpoint: blocking messages between ranks, and how a failure spreads.

use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_core::{
    Address, Buffer, Completion, CompletionQueue, Domain, Endpoint, EndpointOptions, EndpointType,
    Error, EventKind, EventQueue, Message, Peek, PeerId, Receive, Result, SharedBuffer,
};

/// How long a failing member tries to tell its neighbours why.
const FAREWELL: Duration = Duration::from_millis(200);

/// A message's tag: the call that it belongs to.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Hello,
    Members,
    Barrier,
    FanIn,
    Broadcast,
    Allgather,
    Allreduce,
    /// The sender has failed. The body is the address of the member at fault.
    Abort,
}

pub(super) struct Lane {
    pub endpoint: Arc<dyn Endpoint>,
    pub queue: Arc<dyn CompletionQueue>,
    events: Arc<dyn EventQueue>,
    pub rank: usize,
    pub addresses: Vec<Address>,
    pub peers: Vec<PeerId>,
    /// Members that have gone. That is no fault until one is needed.
    left: Vec<PeerId>,
    deadline: Option<Instant>,
    failure: Option<Error>,
}

impl Lane {
    pub fn open(
        domain: &Arc<dyn Domain>,
        beside: &Arc<dyn Endpoint>,
        lane: u16,
        rank: usize,
    ) -> Result<Self> {
        let (queue, events) = (domain.completion_queue(usize::MAX)?, domain.event_queue()?);
        let options =
            EndpointOptions::new(&queue).endpoint_type(EndpointType::Rdm).lane(beside, lane);
        let endpoint = domain.endpoint(options.events(&events))?;
        let (addresses, peers, left) = Default::default();
        Ok(Self {
            endpoint,
            queue,
            events,
            rank,
            addresses,
            peers,
            left,
            deadline: None,
            failure: None,
        })
    }

    /// Runs one operation. If it fails the lane closes, which in turn fails those who wait on it.
    pub fn run<R>(
        &mut self,
        timeout: Option<Duration>,
        operation: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        self.failure.clone().map_or(Ok(()), Err)?;
        self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        operation(self).inspect_err(|error| {
            let culprit = match error {
                Error::PeerGone { address, .. } => address,
                _ => self.endpoint.address(),
            };
            let note = culprit.as_str().as_bytes();
            // Rank 0 and each member also wait on one another, in a fan-in.
            let direct = 0..if self.rank == 0 { self.peers.len() } else { 1 };
            for rank in super::neighbours(self.rank, self.peers.len())
                .chain(direct)
                .filter(|rank| *rank != self.rank)
            {
                if let Some(peer) = self.peers.get(rank) {
                    let _ = self
                        .endpoint
                        .inject(Message::borrowed(note).to(*peer).tag(Step::Abort as u64));
                }
            }
            let _ = self.endpoint.close(FAREWELL);
            self.failure = Some(error.clone());
        })
    }

    fn note_departures(&mut self) -> Result<()> {
        while let Some(event) = self.events.read()? {
            if let EventKind::PeerLeft { peer, .. } = event.kind {
                self.left.extend(peer);
            }
        }
        Ok(())
    }

    pub fn forget_departures(&mut self) -> Result<()> {
        self.note_departures().map(|()| self.left.clear())
    }

    pub fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// The next entry, whether or not it succeeded. `awaited` is named if time runs out.
    pub fn next(&self, awaited: impl FnOnce() -> String) -> Result<Completion> {
        let timed_out =
            || Error::TimedOut(format!("waiting for {} of the group", awaited()).into());
        self.queue.next(self.time_left())?.ok_or_else(timed_out)
    }

    /// Sends to each of `ranks` at once, and waits for the sends to complete.
    pub fn send(
        &mut self,
        ranks: impl IntoIterator<Item = usize>,
        step: Step,
        bytes: &SharedBuffer,
    ) -> Result<()> {
        self.note_departures()?;
        let mut waiting = Vec::new();
        for rank in ranks {
            if self.left.contains(&self.peers[rank]) {
                return Err(self.blame(rank));
            }
            let message = Message::new(bytes.view()).to(self.peers[rank]).tag(step as u64);
            self.endpoint.send(message.context(rank as u64))?;
            waiting.push(rank);
        }
        while let Some(first) = waiting.first() {
            let entry = self.next(|| format!("rank {first}"))?;
            let rank = entry.context() as usize;
            if entry.error().is_some() {
                return Err(self.blame(rank));
            }
            waiting.retain(|other| *other != rank);
        }
        Ok(())
    }

    /// The next message from `rank`, which must belong to `step`.
    pub fn receive(&mut self, rank: usize, step: Step) -> Result<Buffer> {
        let mut entry = loop {
            self.endpoint
                .recv(Receive::pooled(usize::MAX).from(self.peers[rank]).ignore(u64::MAX))?;
            // Whoever has the lane of a member that left belongs to another group, and won't answer.
            self.note_departures()?;
            if self.left.contains(&self.peers[rank]) {
                self.endpoint.cancel(0)?;
            }
            let entry = self.next(|| format!("rank {rank}"))?;
            match entry.error() {
                Some(Error::Cancelled) => return Err(self.reported(&[], rank)),
                // A member that could not tell whether its greeting arrived has repeated it.
                None if entry.tag() == Some(Step::Hello as u64) => {}
                _ => break entry.into_result()?,
            }
        };
        if entry.tag() == Some(Step::Abort as u64) {
            return Err(self.reported(entry.bytes(), rank));
        }
        let buffer = entry.take_buffer().filter(|_| entry.tag() == Some(step as u64));
        buffer.ok_or_else(|| {
            Error::invalid(format!("rank {rank} made another group call than {step:?}"))
        })
    }

    /// Why `rank` has gone: what it said as it left, or else its own death.
    fn blame(&self, rank: usize) -> Error {
        let last_words = || {
            let note = Peek::new().from(self.peers[rank]).tag(Step::Abort as u64).claim();
            let claim = self.endpoint.peek(note).ok()??.claim()?;
            self.endpoint.recv(Receive::pooled(Address::MAX_LEN).claimed(claim)).ok()?;
            let mut entries = std::iter::from_fn(|| self.queue.next(Some(FAREWELL)).ok()?);
            entries.find(|entry| entry.tag() == Some(Step::Abort as u64))
        };
        self.reported(last_words().as_ref().map_or(&[], Completion::bytes), rank)
    }

    fn reported(&self, note: &[u8], rank: usize) -> Error {
        let named = str::from_utf8(note).ok().and_then(|text| text.parse().ok());
        let address = named.unwrap_or_else(|| self.addresses[rank].clone());
        Error::peer_gone(
            address,
            crate::Cause::fixed(crate::CauseKind::Ended, "it died, failed or left its group"),
        )
    }
}
