//! A group's own endpoint: messages between ranks, each checked against the call in progress.

mod notes;
mod trade;

use std::sync::Arc;
use std::time::{Duration, Instant};

use notes::Notes;
use selvedge_core::provider::{Legend, time_left};
use selvedge_core::{
    Address, Completion, CompletionQueue, Domain, Endpoint, EndpointOptions, EndpointType, Error,
    EventKind, EventQueue, PeerId, Result,
};

pub(super) use trade::Part;

use super::call::{Call, Step, Tag};

// The context of a call's own posts is the other member's rank.
const UNAWAITED: u64 = u64::MAX;
const NEXT_NOTE: u64 = u64::MAX - 1;

/// How a call waits for its queue.
pub(crate) trait Sleeper: Sized + Send + Sync {
    fn new(queue: &Arc<dyn CompletionQueue>) -> Result<Self>;

    /// Appends the next entries, if any come within `limit`.
    fn wait(
        &mut self,
        entries: &mut Vec<Completion>,
        limit: Option<Duration>,
    ) -> impl Future<Output = Result<()>> + Send;
}

pub(crate) struct Blocking(Arc<dyn CompletionQueue>);

impl Sleeper for Blocking {
    fn new(queue: &Arc<dyn CompletionQueue>) -> Result<Self> {
        Ok(Self(queue.clone()))
    }

    async fn wait(&mut self, entries: &mut Vec<Completion>, limit: Option<Duration>) -> Result<()> {
        self.0.wait(entries, usize::MAX, limit).map(drop)
    }
}

pub(super) struct Lane<S> {
    sleeper: S,
    domain: Arc<dyn Domain>,
    pub endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    events: Arc<dyn EventQueue>,
    /// Those that have been read and not yet dealt with. Moving them about would double the cost of a short call.
    entries: Vec<Completion>,
    pub rank: usize,
    /// As published. A peer's own address may differ, if that is how it was first reached.
    pub addresses: Vec<Address>,
    peers: Vec<PeerId>,
    /// Members that have gone. That is no fault until one is needed.
    left: Vec<PeerId>,
    /// Tells this group's messages from those of an earlier one on the lane. It is 0 while forming.
    id: u32,
    /// The calls before this one. Forming is the first.
    calls_made: u64,
    pub call: Call,
    deadline: Option<Instant>,
    /// The ranks to which a send has yet to complete.
    sending: Vec<usize>,
    /// Whether any member may be waiting for this one, and not only its partners.
    is_direct: bool,
    /// The bytes that the call in progress has taken from the pool.
    pooled: usize,
    notes: Notes,
    failure: Option<Error>,
}

impl<S: Sleeper> Lane<S> {
    pub fn open(
        domain: &Arc<dyn Domain>,
        beside: &Arc<dyn Endpoint>,
        lane: u16,
        rank: usize,
    ) -> Result<Self> {
        let (queue, events) = (domain.completion_queue(usize::MAX)?, domain.event_queue()?);
        let mut options = EndpointOptions::new(&queue)
            .endpoint_type(EndpointType::Rdm)
            .lane(beside, lane)
            .events(&events)
            .context(UNAWAITED)
            // A call has one send to each member, and a note must get past that.
            .peer_bytes(usize::MAX);
        let name = format!("rank {rank} of the group on lane {lane}");
        options.legend = Some(Legend { name, tag: Some(Step::call_of) });
        Ok(Self {
            sleeper: S::new(&queue)?,
            endpoint: domain.endpoint(options)?,
            domain: domain.clone(),
            queue,
            events,
            entries: Vec::new(),
            rank,
            addresses: Vec::new(),
            peers: Vec::new(),
            left: Vec::new(),
            id: 0,
            calls_made: 0,
            call: Call::plain(Step::Members),
            deadline: None,
            sending: Vec::new(),
            is_direct: false,
            pooled: 0,
            notes: Notes::default(),
            failure: None,
        })
    }

    /// Another lane of the same address.
    pub fn open_beside(&self, lane: u16, rank: usize) -> Result<Self> {
        Self::open(&self.domain, &self.endpoint, lane, rank)
    }

    pub fn size(&self) -> usize {
        self.addresses.len()
    }

    /// Whether it costs little for every member to send to every other.
    pub fn is_small(&self) -> bool {
        self.size() <= 4
    }

    /// Adds the next rank, which is taken for dead if nothing is at its address.
    pub fn enrol(&mut self, address: &Address) -> Result<PeerId> {
        let peer = self.endpoint.peers().insert(address)?;
        self.endpoint.peers().assume_started(peer)?;
        self.peers.push(peer);
        self.addresses.push(address.clone());
        Ok(peer)
    }

    /// Gives the group the id that rank 0 drew for it.
    pub fn adopt_id(&mut self, id: u32) -> Result<()> {
        self.id = id;
        self.await_note()
    }

    /// Starts a call. Unless that fails, [`end`](Self::end) must follow.
    pub fn begin(&mut self, call: Call, timeout: Option<Duration>) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)?;
        (self.call, self.is_direct, self.pooled) = (call, self.is_small(), 0);
        self.set_timeout(timeout);
        self.heed_notes().inspect_err(|error| self.give_up(error))
    }

    pub fn set_timeout(&mut self, timeout: Option<Duration>) {
        self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    }

    /// If the call has failed the lane closes, which in turn fails those who wait on it.
    pub fn end<R>(&mut self, outcome: Result<R>) -> Result<R> {
        match &outcome {
            Ok(_) => self.calls_made += 1,
            Err(error) => self.give_up(error),
        }
        outcome
    }

    /// What tells the call in progress from all others.
    pub fn serial(&self) -> u32 {
        self.id.wrapping_add(self.calls_made as u32)
    }

    /// The tag of `rank`'s messages in the call in progress.
    fn tag(&self, rank: usize, step: Step) -> u64 {
        Tag::join(self.serial(), rank, step)
    }

    fn has_left(&mut self, rank: usize) -> Result<bool> {
        while let Some(event) = self.events.read()? {
            if let EventKind::PeerLeft { peer, .. } = event.kind {
                self.left.extend(peer);
            }
        }
        Ok(self.left.contains(&self.peers[rank]))
    }

    /// Lets rank 0 be tried again, while the group forms.
    pub fn forget_failures(&mut self) -> Result<()> {
        self.has_left(0)?;
        self.left.clear();
        self.notes = Notes::default();
        Ok(())
    }

    pub fn time_left(&self) -> Option<Duration> {
        time_left(self.deadline)
    }

    /// Waits up to `limit` for entries. Returns whether any are the call's.
    #[inline]
    pub async fn fill(&mut self, limit: Option<Duration>) -> Result<bool> {
        let limit = limit.into_iter().chain(self.time_left()).min();
        self.sleeper.wait(&mut self.entries, limit).await?;
        if self.entries.iter().any(|entry| entry.context() >= NEXT_NOTE) {
            self.sift()?;
            self.heed_notes()?;
        }
        Ok(!self.entries.is_empty())
    }

    /// The call's next entry, whether or not it succeeded. `awaited` is named if time runs out.
    pub async fn next(&mut self, awaited: impl Fn() -> String) -> Result<Completion> {
        while self.entries.is_empty() && !self.fill(None).await? {
            self.check_deadline(&awaited)?;
        }
        Ok(self.entries.remove(0))
    }

    fn check_deadline(&self, awaited: impl Fn() -> String) -> Result<()> {
        match self.time_left() {
            Some(Duration::ZERO) => {
                Err(Error::TimedOut(format!("waiting for {} of the group", awaited()).into()))
            }
            _ => Ok(()),
        }
    }

    /// Deals with the entries that no call waits for, and leaves the others.
    #[cold]
    fn sift(&mut self) -> Result<()> {
        for entry in
            Vec::from_iter(self.entries.extract_if(.., |entry| entry.context() >= NEXT_NOTE))
        {
            match (entry.context(), entry.error()) {
                (NEXT_NOTE, _) => {
                    self.take_note(&entry);
                    self.await_note()?;
                }
                (_, Some(Error::Undelivered { .. })) => self.left.extend(entry.peer()),
                _ => {}
            }
        }
        Ok(())
    }

    fn disagreement(&self, rank: usize, theirs: Call) -> Error {
        let (own_rank, own) = (self.rank, self.call);
        Error::invalid(format!(
            "the group's members disagree: rank {rank} called {theirs}, and rank {own_rank} called {own}"
        ))
    }
}
