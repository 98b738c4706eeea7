//! How long an endpoint's handle waits before it closes.

use std::thread;
use std::time::{Duration, Instant};

use selvedge_core::{Endpoint as _, Error, Result};

use super::endpoint::EndpointHandle;
use crate::endpoint::{Context, Endpoint};
use crate::transport::Transport;

/// How long a drop waits for operations that have an entry to tell of their end.
const BRIEF: Duration = Duration::from_secs(1);
/// How long it waits for those that have none. A peer that dies ends the wait at once.
const LINGER: Duration = Duration::from_secs(60);
/// How long closing waits for peers to say that they have what was sent. One that is computing can't.
const ACK_PATIENCE: Duration = Duration::from_millis(250);

/// It waits `briefly` until it `is_ready`, and for `long` in all until it owes no message.
struct Patience {
    briefly: Duration,
    is_ready: fn(&Endpoint) -> bool,
    long: Duration,
    /// Whether it is worth a moment to learn of a refusal, which nothing can mend.
    wants_verdict: bool,
}

impl<T: Transport> EndpointHandle<T> {
    /// Returns whether the condition came to hold.
    fn wait_for(&self, timeout: Duration, holds: impl Fn(&Endpoint) -> bool) -> Result<bool> {
        let held = self
            .shared
            .wait(Some(timeout), |worker| holds(worker.endpoint(self.ptr).0).then_some(()))?;
        Ok(held.is_some())
    }

    /// Refuses posts, and waits for what was accepted.
    fn flush(&self, Patience { briefly, is_ready, long, wants_verdict }: Patience) -> Result<()> {
        let start = Instant::now();
        let left = || long.saturating_sub(start.elapsed());
        let linger = || self.wait_for(left(), Endpoint::owes_nothing);
        self.shared.with(|worker| {
            worker.endpoint(self.ptr).0.begin_close();
            worker.transport.hasten();
            worker.transport.flush();
        })?;
        if !self.wait_for(briefly.min(BRIEF), is_ready)? && !left().is_zero() {
            self.act(|endpoint, cx, _| {
                endpoint.linger(cx);
                Ok(())
            })?;
            self.wait_for(briefly.saturating_sub(start.elapsed()), is_ready)?;
            linger()?;
        }
        let unsure = self.act(|endpoint, cx, transport| {
            let mut unsure = endpoint.ask_for_acks(cx, transport);
            unsure.extend(endpoint.unanswered().into_iter().filter(|_| wants_verdict));
            Ok(unsure)
        })?;
        let mut is_unsure = !unsure.is_empty();
        while is_unsure {
            self.wait_for(left().min(ACK_PATIENCE), |endpoint| {
                unsure.iter().all(|key| endpoint.is_sure_of(*key))
            })?;
            // A connection may have turned out to be broken.
            linger()?;
            let is_in_transit = self.act(|endpoint, _, transport| {
                Ok(unsure.iter().any(|key| endpoint.has_messages_in_transit(transport, *key)))
            })?;
            is_unsure = is_in_transit && !left().is_zero();
        }
        Ok(())
    }

    /// `finish` closes it, and returns how many sends that lost, and what to drop outside the lock.
    fn close_with<R>(
        &self,
        patience: Patience,
        finish: fn(&mut Endpoint, &mut Context, &mut T) -> (usize, R),
    ) -> Result<()> {
        self.flush(patience)?;
        let (late_loss, (unsent, _leftovers)) = self.shared.act(|worker| {
            worker.free_address(self.key);
            let (endpoint, cx, transport) = worker.endpoint(self.ptr);
            Ok((endpoint.take_late_loss(), finish(endpoint, cx, transport)))
        })?;
        let what = || {
            format!(
                "closing {}; {unsent} sends were cancelled, and some of them may have arrived",
                self.address()
            )
        };
        if unsent > 0 { Err(Error::TimedOut(what().into())) } else { late_loss.map_or(Ok(()), Err) }
    }

    fn close_in(&self, briefly: Duration, long: Duration, wants_verdict: bool) -> Result<()> {
        let patience = Patience { briefly, is_ready: Endpoint::is_flushed, long, wants_verdict };
        self.close_with(patience, |endpoint, cx, transport| {
            (endpoint.finish_close(cx, transport), ())
        })
    }

    pub(super) fn close_within(&self, timeout: Duration) -> Result<()> {
        self.close_in(timeout, timeout, true)
    }

    pub(super) fn abandon_within(&self, long: Duration) -> Result<()> {
        self.close_with(
            Patience {
                briefly: long.min(BRIEF),
                is_ready: Endpoint::is_quiet,
                long,
                wants_verdict: false,
            },
            Endpoint::abandon,
        )
    }
}

impl<T: Transport> Drop for EndpointHandle<T> {
    fn drop(&mut self) {
        let long = if thread::panicking() { BRIEF } else { LINGER };
        if let Err(error @ Error::TimedOut(_)) = self.close_in(BRIEF, long, false) {
            tracing::warn!(%error, "an endpoint was dropped");
        }
        let _ = self.shared.with(|worker| worker.remove_endpoint(self.key));
    }
}
