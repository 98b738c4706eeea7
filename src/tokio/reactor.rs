//! The task that drives one worker in one runtime, and sleeps on its transport.

use std::future::poll_fn;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id};
use tokio::task::AbortHandle;

use super::watched::{Bell, register, runtime_gone};
use crate::Result;
use crate::provider::{Drive, Subscription};

/// Its task lives as long as this does.
pub(super) struct Reactor {
    drive: Mutex<Box<dyn Drive>>,
    fds: Vec<AsyncFd<OwnedFd>>,
    /// `None` once its task has ended.
    bells: Mutex<Option<Vec<Weak<Bell>>>>,
    task: AbortHandle,
}

impl Reactor {
    /// That of the subscription's worker. If its task ends, `bell` is told.
    pub fn serving(
        runtime: &Handle,
        subscription: &dyn Subscription,
        bell: &Arc<Bell>,
    ) -> Result<Arc<Self>> {
        type RuntimeAndWorker = (Id, u64);
        static ALL: Mutex<Vec<(RuntimeAndWorker, Weak<Reactor>)>> = Mutex::new(Vec::new());
        let (mut all, key) = (ALL.lock(), (runtime.id(), subscription.worker()));
        all.retain(|(_, reactor)| reactor.strong_count() > 0);
        let reactor = match all
            .iter()
            .filter(|(other, _)| *other == key)
            .find_map(|(_, reactor)| reactor.upgrade())
        {
            Some(known) => known,
            None => {
                let new = Self::start(runtime, subscription.drive()?)?;
                all.push((key, Arc::downgrade(&new)));
                new
            }
        };
        let mut listed = reactor.bells.lock();
        let bells = listed.as_mut().ok_or_else(runtime_gone)?;
        if bells.len() == bells.capacity() {
            bells.retain(|bell| bell.strong_count() > 0);
        }
        bells.push(Arc::downgrade(bell));
        drop(listed);
        Ok(reactor)
    }

    fn start(runtime: &Handle, drive: Box<dyn Drive>) -> Result<Arc<Self>> {
        let fds = drive.fds()?.into_iter().map(register).collect::<Result<_>>()?;
        let (made, reactor) = tokio::sync::oneshot::channel();
        let task = runtime.spawn(async { Task::run(reactor.await.ok()?).await }).abort_handle();
        let reactor =
            Arc::new(Self { drive: drive.into(), fds, bells: Some(Vec::new()).into(), task });
        made.send(Task::of(&reactor)).map_err(|_| runtime_gone())?;
        Ok(reactor)
    }

    /// Starts a sleep, and returns whether it did.
    fn park(&self, cx: &mut Context<'_>) -> Result<bool> {
        for fd in &self.fds {
            while let Poll::Ready(edge) = fd.poll_read_ready(cx) {
                edge.map_err(|_| runtime_gone())?.clear_ready();
            }
        }
        self.drive.lock().park(cx.waker())
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Task(Weak<Reactor>);

impl Task {
    fn of(reactor: &Arc<Reactor>) -> Self {
        Self(Arc::downgrade(reactor))
    }

    async fn run(self) -> Option<()> {
        loop {
            let mut is_asleep = false;
            let goes_on = self.0.upgrade()?.drive.lock().step().ok()?;
            if !goes_on {
                poll_fn(|cx| {
                    let is_parked = || self.0.upgrade()?.park(cx).ok();
                    if !is_asleep && { is_parked }() == Some(true) {
                        is_asleep = true;
                        return Poll::Pending;
                    }
                    Poll::Ready(())
                })
                .await;
            }
            if !is_asleep {
                // Every task that is ready runs first, so one flush covers all their posts.
                tokio::task::yield_now().await;
            }
        }
    }
}

/// Futures that other runtimes poll must not wait for ever.
impl Drop for Task {
    fn drop(&mut self) {
        let bells = self.0.upgrade().and_then(|reactor| reactor.bells.lock().take());
        bells.iter().flatten().filter_map(Weak::upgrade).for_each(|bell| bell.orphan());
    }
}
