//! A group's own endpoint: messages between ranks, each checked against the call in progress.

mod notes;

use std::sync::Arc;
use std::time::{Duration, Instant};

use notes::Notes;
use selvedge_core::{
    Address, Buffer, Completion, CompletionQueue, Domain, Endpoint, EndpointOptions, EndpointType,
    Error, EventKind, EventQueue, Message, Peek, PeerId, Receive, Result,
};

use super::call::{Call, Step, Tag};

/// How often a wait looks for a reason why it can never end.
const PATIENCE: Duration = Duration::from_millis(100);

// The context of a call's own posts is the other member's rank.
const UNAWAITED: u64 = u64::MAX;
const NEXT_NOTE: u64 = u64::MAX - 1;

/// How a call waits for its queue.
pub(crate) trait Sleeper: Sized + Send + Sync {
    fn new(queue: &Arc<dyn CompletionQueue>) -> Result<Self>;

    /// The next entry, if one comes within `limit`.
    fn next(
        &mut self,
        limit: Option<Duration>,
    ) -> impl Future<Output = Result<Option<Completion>>> + Send;
}

pub(crate) struct Blocking(Arc<dyn CompletionQueue>);

impl Sleeper for Blocking {
    fn new(queue: &Arc<dyn CompletionQueue>) -> Result<Self> {
        Ok(Self(queue.clone()))
    }

    async fn next(&mut self, limit: Option<Duration>) -> Result<Option<Completion>> {
        self.0.next(limit)
    }
}

pub(super) struct Lane<S> {
    sleeper: S,
    pub endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    events: Arc<dyn EventQueue>,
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
    call: Call,
    deadline: Option<Instant>,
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
        let options = EndpointOptions::new(&queue)
            .endpoint_type(EndpointType::Rdm)
            .lane(beside, lane)
            .events(&events)
            .context(UNAWAITED)
            // A call has one send to each member, and a note must get past that.
            .peer_bytes(usize::MAX);
        Ok(Self {
            sleeper: S::new(&queue)?,
            endpoint: domain.endpoint(options)?,
            queue,
            events,
            rank,
            addresses: Vec::new(),
            peers: Vec::new(),
            left: Vec::new(),
            id: 0,
            calls_made: 0,
            call: Call::plain(Step::Members),
            deadline: None,
            notes: Notes::default(),
            failure: None,
        })
    }

    pub fn size(&self) -> usize {
        self.addresses.len()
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
        self.call = call;
        self.deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        self.heed_notes().inspect_err(|error| self.give_up(error))
    }

    /// If the call has failed the lane closes, which in turn fails those who wait on it.
    pub fn end<R>(&mut self, outcome: Result<R>) -> Result<R> {
        match &outcome {
            Ok(_) => self.calls_made += 1,
            Err(error) => self.give_up(error),
        }
        outcome
    }

    /// The tag of `rank`'s messages in the call in progress.
    fn tag(&self, rank: usize, step: Step) -> u64 {
        Tag::join(self.id.wrapping_add(self.calls_made as u32), rank, step)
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
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// The call's next entry, whether or not it succeeded, if one comes within `limit`.
    pub async fn next_within(&mut self, limit: Option<Duration>) -> Result<Option<Completion>> {
        let limit = limit.into_iter().chain(self.time_left()).min();
        let Some(entry) = self.sleeper.next(limit).await? else {
            return Ok(None);
        };
        let entry = self.sift(entry)?;
        self.heed_notes().map(|()| entry)
    }

    /// The same, up to the deadline. `awaited` is named if time runs out.
    pub async fn next(&mut self, awaited: impl Fn() -> String) -> Result<Completion> {
        loop {
            match self.next_within(None).await? {
                Some(entry) => return Ok(entry),
                None => self.check_deadline(&awaited)?,
            }
        }
    }

    fn check_deadline(&self, awaited: impl Fn() -> String) -> Result<()> {
        match self.time_left() {
            Some(Duration::ZERO) => {
                Err(Error::TimedOut(format!("waiting for {} of the group", awaited()).into()))
            }
            _ => Ok(()),
        }
    }

    /// Deals with an entry that no call waits for, and returns any other.
    fn sift(&mut self, entry: Completion) -> Result<Option<Completion>> {
        match (entry.context(), entry.error()) {
            (NEXT_NOTE, _) => {
                self.take_note(&entry);
                self.await_note()?;
            }
            (UNAWAITED, Some(Error::Undelivered { .. })) => self.left.extend(entry.peer()),
            (UNAWAITED, _) => {}
            _ => return Ok(Some(entry)),
        }
        Ok(None)
    }

    /// Sends each rank its bytes, all at once, and waits for the sends to complete.
    pub async fn send(&mut self, parts: impl IntoIterator<Item = (usize, Buffer)>) -> Result<()> {
        let ranks = self.post(parts, self.call.arguments)?;
        self.await_sends(ranks).await
    }

    /// Starts those sends, and returns their ranks.
    pub fn post(
        &mut self,
        parts: impl IntoIterator<Item = (usize, Buffer)>,
        data: u64,
    ) -> Result<Vec<usize>> {
        let post = |(rank, bytes)| {
            // Whoever has the lane of a member that left belongs to another group.
            if self.has_left(rank)? {
                return Err(self.blame(rank, None));
            }
            let message = Message::new(bytes).tag(self.tag(self.rank, self.call.step)).data(data);
            self.endpoint.send(message.to(self.peers[rank]).context(rank as u64))?;
            Ok(rank)
        };
        parts.into_iter().map::<Result<_>, _>(post).collect()
    }

    pub async fn await_sends(&mut self, mut ranks: Vec<usize>) -> Result<()> {
        while let Some(first) = ranks.first() {
            let entry = self.next(|| format!("rank {first}")).await?;
            let rank = entry.context() as usize;
            if let Some(error) = entry.error() {
                return Err(self.blame(rank, Some(error)));
            }
            ranks.retain(|other| *other != rank);
        }
        Ok(())
    }

    /// What `rank` sends in this call, provided that it makes the same one.
    pub async fn receive(&mut self, rank: usize) -> Result<Buffer> {
        let mut entry = self.hear(rank).await?;
        match (Call::of(&entry), entry.take_buffer()) {
            (Some(call), Some(bytes)) if call == self.call => Ok(bytes),
            (Some(call), _) => Err(self.disagreement(rank, call)),
            (None, _) => Err(Error::invalid(format!("rank {rank} sent a malformed message"))),
        }
    }

    /// What `rank` sends in its call of the same number, whichever call that is.
    pub async fn hear(&mut self, rank: usize) -> Result<Completion> {
        let receive = Receive::pooled(usize::MAX).from(self.peers[rank]).context(rank as u64);
        self.endpoint.recv(receive.tag(self.tag(rank, self.call.step)).ignore(Tag::STEP))?;
        if self.has_left(rank)? {
            self.endpoint.cancel(rank as u64)?;
        }
        let (start, mut is_reminded) = (Instant::now(), false);
        let entry = loop {
            if let Some(entry) = self.next_within(Some(PATIENCE)).await? {
                break entry;
            }
            self.look_for_strays(rank)?;
            self.check_deadline(|| format!("rank {rank}"))?;
            // If it is in another call, it waits for neighbours who have gone on.
            if self.call.step == Step::FanIn && !is_reminded && start.elapsed() >= PATIENCE {
                is_reminded = true;
                self.tell(rank, Step::Reminder, &[]);
            }
        };
        match entry.error() {
            None if matches!(Step::of(&entry), Some(Step::Abort | Step::Dispute)) => {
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

    fn disagreement(&self, rank: usize, theirs: Call) -> Error {
        let (own_rank, own) = (self.rank, self.call);
        Error::invalid(format!(
            "the group's members disagree: rank {rank} called {theirs}, and rank {own_rank} called {own}"
        ))
    }
}
