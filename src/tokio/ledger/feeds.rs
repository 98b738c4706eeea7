//! The receives that a [`Receiver`](crate::tokio::Receiver) keeps posted, and what they have brought.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use super::outcome::Outcome;
use super::{Ledger, OpId, Owner};
use crate::tokio::request::Request;
use crate::{Completion, Filter, Receive};

pub(super) struct Feed {
    pub filter: Filter,
    cap: usize,
    /// 0 for a multi-receive, which is posted once.
    depth: usize,
    pub unfinished: usize,
    pub ready: VecDeque<Outcome>,
    pub waker: Option<Waker>,
}

impl Ledger {
    /// Starts a feed. Its id is drawn with those of operations, and so tells its age among them.
    pub fn open_feed(&mut self, filter: Filter, cap: usize, depth: usize) -> OpId {
        let (id, (unfinished, ready, waker)) = (self.draw_id(), Default::default());
        self.feeds.insert(id, Feed { filter, cap, depth, unfinished, ready, waker });
        self.top_up(id);
        id
    }

    /// Starts a feed of one multi-receive. The messages of dropped receives come first, in the buffers that they have.
    pub fn open_multi(&mut self, receive: Receive) -> OpId {
        let id = self.open_feed(receive.filter, 0, 0);
        while let Some(stray) = self.take_stray(&receive.filter) {
            stray.insert_in(&mut self.feed(id).ready);
        }
        self.post_for_feed(id, receive);
        id
    }

    fn post_for_feed(&mut self, id: OpId, receive: Receive) {
        let op = self.draw_id();
        self.feed(id).unfinished += 1;
        self.post(op, Request::Recv(receive), Owner::Feed(id));
    }

    /// Whether a multi-receive's feed has given its last entry.
    pub fn is_spent(&self, id: OpId) -> bool {
        let Feed { depth, unfinished, ready, .. } = &self.feeds[&id];
        depth + unfinished + ready.len() == 0
    }

    /// Brings the feed to its depth. Returns whether it was short.
    pub fn top_up(&mut self, id: OpId) -> bool {
        let Feed { filter, cap, depth, unfinished, ref ready, .. } = self.feeds[&id];
        let missing = depth.saturating_sub(unfinished + ready.len());
        for _ in 0..missing {
            match self.take_stray(&filter) {
                Some(stray) => stray.insert_in(&mut self.feed(id).ready),
                None => {
                    let mut receive = Receive::pooled(cap);
                    receive.filter = filter;
                    self.post_for_feed(id, receive);
                }
            }
        }
        missing > 0
    }

    /// Takes the feed's next entry.
    pub fn poll_feed(&mut self, id: OpId, waker: &Waker) -> Poll<Completion> {
        if self.feeds[&id].ready.front().is_some_and(|first| !self.must_wait(first))
            && let Some(first) = self.feed(id).ready.pop_front()
        {
            return Poll::Ready(first.entry);
        }
        self.feed(id).waker = Some(waker.clone());
        Poll::Pending
    }

    /// Ends a feed, and gives its messages to others.
    pub fn close_feed(&mut self, id: OpId) {
        let Some(Feed { ready, .. }) = self.feeds.remove(&id) else { return };
        let unfinished =
            self.ops_where(|_, op| matches!(op.owner, Owner::Feed(feed) if feed == id));
        // Newest first, so that a message which one gives back does not pass to the next.
        unfinished.into_iter().rev().for_each(|op| self.withdraw(op));
        ready.into_iter().for_each(|outcome| self.rehome(outcome));
        self.catch_up();
    }

    pub(super) fn feed(&mut self, id: OpId) -> &mut Feed {
        self.feeds.get_mut(&id).expect("a feed's receives are withdrawn when it closes")
    }
}
