//! A worker's lock, and who sleeps where.
//!
//! One thread at a time, the driver, sleeps on the transport; other waiters follow on a condition
//! variable. The progress thread drives only while no caller waits. Whenever the lock is free and
//! a driver sleeps, either the transport is armed or the driver has been kicked.
//!
//! An event loop that drives the worker is a reactor. It sleeps beside the driver and not in its place, since its thread
//! may be the very one that waits. The same holds for it: while it is parked the transport is armed.
//!
//! A sleeper that wakes looks quickly first, since that mostly finds the news. If the transport's fd
//! still needs serving, it ends the next sleep at once.

use std::hint::cold_path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;
use std::time::Instant;

use selvedge_core::provider::Signal;

use super::sync::{Condvar, Mutex, MutexGuard, WaitSet, is_interrupted};
use crate::transport::Rest;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    /// Mostly without system calls.
    Quick,
    /// Also serves the transport's fd.
    Thorough,
}

/// What the lock protects.
pub(crate) trait Driven {
    /// What must be dropped outside the lock.
    type Deferred;

    /// Returns whether a quick look found anything.
    fn progress(&mut self, pace: Pace) -> bool;
    /// Whether there may be anything to settle or to drop.
    fn is_unsettled(&self) -> bool;
    /// Makes it so until the next [`settle`](Self::settle). It is kept so while any thread sleeps.
    fn unsettle(&mut self);
    /// Brings wait fds up to date. Returns whether a waiter might now be satisfied.
    fn settle(&mut self) -> bool;
    /// Flushes, and makes sure that later news will wake a sleeper.
    fn arm(&mut self) -> Rest;
    /// Whether a post that was marked `more` has yet to be flushed.
    fn owes_flush(&self) -> bool;
    fn flush(&mut self);
    fn take_deferred(&mut self) -> Option<Self::Deferred>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Caller,
    ProgressThread,
}

struct Driver {
    role: Role,
    until: Option<Instant>,
    kicked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct ReactorId(u64);

impl ReactorId {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

struct Parked {
    id: ReactorId,
    waker: Waker,
    until: Option<Instant>,
}

/// Whether a sleep that lasts `until` would be too long.
fn is_sooner(rest: Rest, until: Option<Instant>) -> bool {
    match rest {
        Rest::Until(timer) => timer.is_some_and(|at| until.is_none_or(|until| at < until)),
        _ => true,
    }
}

struct Inner<S> {
    state: S,
    driver: Option<Driver>,
    parked: Vec<Parked>,
    /// Callers inside `sleep_until`, the driver among them.
    waiters: usize,
    stopping: bool,
}

// With the lock first, a guard and its monitor take one register.
#[repr(C)]
pub(crate) struct Monitor<S> {
    inner: Mutex<Inner<S>>,
    wait_set: WaitSet,
    followers: Condvar,
    standby: Condvar,
}

#[must_use = "release it, or sleepers will not hear of the changes"]
pub(crate) struct Locked<'a, S> {
    monitor: &'a Monitor<S>,
    inner: MutexGuard<'a, Inner<S>>,
}

impl<S: Driven> Locked<'_, S> {
    #[inline(always)]
    pub fn state(&mut self) -> &mut S {
        &mut self.inner.state
    }

    #[inline(always)]
    pub fn release(self) {
        self.monitor.release(self.inner);
    }
}

impl<S: Driven> Monitor<S> {
    pub fn new(state: S, wait_set: WaitSet) -> Self {
        let inner = Mutex::new(Inner {
            state,
            driver: None,
            parked: Vec::new(),
            waiters: 0,
            stopping: false,
        });
        Self { inner, wait_set, followers: Condvar::default(), standby: Condvar::default() }
    }

    /// Runs `body` under the lock, then tells sleepers what it changed.
    #[inline(always)]
    pub fn with<R>(&self, body: impl FnOnce(&mut S) -> R) -> R {
        let mut locked = self.lock();
        let result = body(locked.state());
        locked.release();
        result
    }

    /// [`with`](Self::with) in two halves, for posts: a closure would copy the post it captures.
    #[inline(always)]
    pub fn lock(&self) -> Locked<'_, S> {
        Locked { monitor: self, inner: self.inner.lock() }
    }

    /// Takes the lock if that is next to free, which it never is in a forked child.
    #[inline(always)]
    pub fn lock_if_favoured(&self) -> Option<Locked<'_, S>> {
        Some(Locked { monitor: self, inner: self.inner.lock_if_favoured()? })
    }

    /// A thread that has found nothing to do must not keep others waiting for their turn.
    #[inline(always)]
    pub fn give_way(&self) {
        self.inner.give_way();
    }

    /// Drives the domain until `check` finds something or the deadline passes.
    pub fn sleep_until<R>(
        &self,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut S) -> Option<R>,
    ) -> Option<R> {
        let mut inner = self.inner.lock();
        inner.waiters += 1;
        inner.state.unsettle();
        drop(inner);
        let mut pace = Pace::Quick;
        loop {
            let mut inner = self.inner.lock();

            inner.state.progress(Pace::Quick);
            let mut found = check(&mut inner.state);
            let is_late =
                is_interrupted() || deadline.is_some_and(|deadline| Instant::now() >= deadline);
            if found.is_none() && (is_late || pace == Pace::Thorough) {
                inner.state.progress(Pace::Thorough);
                found = check(&mut inner.state);
            }
            if found.is_some() || is_late {
                inner.waiters -= 1;
                if inner.driver.is_none() {
                    let next = if inner.waiters > 0 { &self.followers } else { &self.standby };
                    next.notify_all();
                }
                self.release(inner);
                return found;
            }
            pace = self.rest(inner, Role::Caller, deadline);
        }
    }

    /// The progress thread's work, until it is stopped or `should_pause`. Returns whether it may go on later.
    pub fn drive_until(&self, mut should_pause: impl FnMut() -> bool) -> bool {
        let mut pace = Pace::Thorough;
        loop {
            let mut inner = self.inner.lock();
            if inner.stopping {
                return false;
            }
            if inner.waiters > 0 {
                self.followers.notify_all();
            }
            if should_pause() {
                return true;
            }
            if inner.waiters > 0 {
                self.standby.wait(inner, None);
            } else {
                if !inner.state.progress(Pace::Quick) && pace == Pace::Thorough {
                    inner.state.progress(pace);
                }
                pace = self.rest(inner, Role::ProgressThread, None);
            }
        }
    }

    /// A reactor's turn, which ends its sleep. Returns whether there was anything to do.
    pub fn step(&self, id: ReactorId, pace: Pace) -> bool {
        let mut inner = self.inner.lock();
        inner.parked.retain(|parked| parked.id != id);
        let has_posts = inner.state.owes_flush();
        inner.state.flush();
        let is_busy = has_posts | inner.state.progress(Pace::Quick);
        if pace == Pace::Thorough {
            inner.state.progress(pace);
        }
        self.release(inner);
        if !is_busy {
            self.give_way();
        }
        is_busy
    }

    /// Lets a reactor sleep, unless it is to go on. `waker` ends the sleep if another thread leaves work.
    pub fn park(&self, id: ReactorId, waker: &Waker) -> Rest {
        let mut inner = self.inner.lock();
        let rest = inner.state.arm();
        if let Rest::Until(until) = rest {
            inner.parked.push(Parked { id, waker: waker.clone(), until });
            inner.state.unsettle();
        }
        rest
    }

    pub fn dismiss(&self, id: ReactorId) {
        self.inner.lock().parked.retain(|parked| parked.id != id);
    }

    pub fn stop(&self) {
        let mut inner = self.inner.lock();
        inner.stopping = true;
        inner.driver.iter_mut().for_each(|driver| self.kick(driver));
        self.standby.notify_all();
    }

    /// Unlocks, sleeping if there is nothing to do. Returns how to look next.
    fn rest(
        &self,
        mut inner: MutexGuard<'_, Inner<S>>,
        role: Role,
        deadline: Option<Instant>,
    ) -> Pace {
        self.give_way();
        let news = self.publish(&mut inner);
        let deferred = inner.state.take_deferred();
        if deferred.is_some() || (news && role == Role::Caller) {
            drop(inner);
            return Pace::Quick;
        }
        if let Some(driver) = &mut inner.driver {
            // A caller takes the thread's place, to be woken directly.
            if driver.role == Role::ProgressThread {
                self.kick(driver);
            }
            self.followers.wait(inner, deadline);
            return Pace::Quick;
        }
        let Rest::Until(timer) = inner.state.arm() else { return Pace::Quick };
        let until = timer.into_iter().chain(deadline).min();
        inner.driver = Some(Driver { role, until, kicked: false });
        inner.state.unsettle();
        drop(inner);
        let pace = self.wait_set.sleep(until);
        let mut inner = self.inner.lock();
        if inner.driver.take().is_some_and(|driver| driver.kicked) {
            self.wait_set.kick.lower();
        }
        pace
    }

    #[inline(always)]
    fn release(&self, inner: MutexGuard<'_, Inner<S>>) {
        if inner.state.is_unsettled() {
            cold_path();
            self.settle_and_release(inner);
        }
    }

    #[inline(never)]
    fn settle_and_release(&self, mut inner: MutexGuard<'_, Inner<S>>) {
        self.publish(&mut inner);
        let deferred = inner.state.take_deferred();
        drop(inner);
        drop(deferred);
    }

    fn publish(&self, inner: &mut Inner<S>) -> bool {
        let news = inner.state.settle();
        if !inner.parked.is_empty() {
            Self::tell_reactors(inner);
        }
        if inner.waiters > 0 || inner.driver.is_some() {
            inner.state.unsettle();
            self.tell_sleepers(inner, news);
        }
        news
    }

    /// A flush is left to them, so that it covers all the posts of their turn.
    #[inline(never)]
    fn tell_reactors(inner: &mut Inner<S>) {
        let rest = if inner.state.owes_flush() { Rest::Busy } else { inner.state.arm() };
        inner
            .parked
            .extract_if(.., |parked| is_sooner(rest, parked.until))
            .for_each(|parked| parked.waker.wake());
        inner.state.unsettle();
    }

    fn tell_sleepers(&self, inner: &mut Inner<S>, news: bool) {
        if news {
            self.followers.notify_all();
        }
        let Some(driver) = inner.driver.as_mut().filter(|driver| !driver.kicked) else { return };
        if (news && driver.role == Role::Caller) || is_sooner(inner.state.arm(), driver.until) {
            self.kick(driver);
        }
    }

    fn kick(&self, driver: &mut Driver) {
        if !std::mem::replace(&mut driver.kicked, true) {
            self.wait_set.kick.raise();
        }
    }
}
