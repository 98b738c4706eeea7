//! A process's main endpoint, and its way of waiting.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge::{
    Buffer, Completion, CompletionKind, CompletionQueue, Domain, Endpoint, EndpointType, Error,
    EventQueue, Limits, Message, Peek, PeerId, Receive, WaitFd,
};

use super::ledger::{Ledger, Purpose};
use crate::payload::Stamp;
use crate::site::Site;

const BATCH: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    Poll,
    Block,
    Fd,
}

impl Waiting {
    pub const ALL: [Self; 3] = [Self::Poll, Self::Block, Self::Fd];
}

pub struct Station {
    pub site: Site,
    pub domain: Arc<dyn Domain>,
    pub queue: Arc<dyn CompletionQueue>,
    pub events: Arc<dyn EventQueue>,
    pub endpoint: Arc<dyn Endpoint>,
    pub ledger: Ledger,
    pub waiting: Waiting,
    fds: Option<[WaitFd; 2]>,
}

impl Station {
    pub fn open(site: &Site, kind: EndpointType, waiting: Waiting, unexpected_cap: usize) -> Self {
        let domain = site.offer(kind).unwrap().open().unwrap();
        let queue = domain.completion_queue(usize::MAX).unwrap();
        let events = domain.event_queue().unwrap();
        let options = site.options(&queue).events(&events).unexpected_cap(unexpected_cap);
        let endpoint = domain.endpoint(options).unwrap();
        let fds = (waiting == Waiting::Fd)
            .then(|| [queue.wait_fd(), events.wait_fd()].map(Result::unwrap));
        let (site, ledger) = (site.clone(), Ledger::default());
        Self { site, domain, queue, events, endpoint, ledger, waiting, fds }
    }

    pub fn limits(&self) -> Limits {
        self.domain.info().limits
    }

    /// Waits up to `limit` for entries, or with a wait fd, for an event.
    pub fn entries(&self, limit: Duration) -> Vec<Completion> {
        let mut entries = Vec::new();
        if let Some(fds) = &self.fds {
            let mut watched = fds.each_ref().map(|fd| PollFd::new(fd, PollFlags::IN));
            let limit = Timespec::try_from(limit).unwrap();
            rustix::io::retry_on_intr(|| poll(&mut watched, Some(&limit))).unwrap();
            if !watched[0].revents().is_empty() {
                assert_ne!(self.queue.read(&mut entries, BATCH).unwrap(), 0, "an empty wake-up");
            }
        } else if self.waiting == Waiting::Block {
            self.queue.wait(&mut entries, BATCH, Some(limit)).unwrap();
        } else if self.queue.read(&mut entries, BATCH).unwrap() == 0 {
            thread::yield_now();
        }
        entries
    }

    /// Sends the payload that `stamp` names, in `buffer`, after `dress` has addressed it.
    pub fn send(
        &mut self,
        endpoint: &dyn Endpoint,
        purpose: Purpose,
        (stamp, buffer): (Stamp, Buffer),
        dress: impl FnOnce(Message) -> Message,
    ) -> Result<(), Error> {
        self.ledger.post(purpose, CompletionKind::Send, stamp.fill(buffer), |buffer, context| {
            endpoint.send(dress(Message::new(buffer)).data(stamp.word()).context(context))
        })
    }

    pub fn recv(
        &mut self,
        endpoint: &dyn Endpoint,
        purpose: Purpose,
        buffer: Buffer,
        (source, tag): (Option<PeerId>, u64),
    ) -> Result<(), Error> {
        self.ledger.post(purpose, CompletionKind::Recv, buffer, |buffer, context| {
            endpoint.recv(Receive::new(buffer).from(source).tag(tag).context(context))
        })
    }

    /// Throws away the messages that no receive took, which must leave no memory charged.
    pub fn sweep(&self) {
        let any = Peek::new().ignore(u64::MAX).claim();
        loop {
            let held = self.endpoint.statistics().unwrap().unexpected_bytes;
            let Some(found) = self.endpoint.peek(any).unwrap() else {
                // A link's end may drop announcements in between.
                let still_held = held.min(self.endpoint.statistics().unwrap().unexpected_bytes);
                return assert_eq!(still_held, 0, "memory is held for no message");
            };
            self.endpoint.discard(found.claim().unwrap()).unwrap();
        }
    }
}
