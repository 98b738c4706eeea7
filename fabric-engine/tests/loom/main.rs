//! Explores the schedules of the real queue, monitor and doorbell.
//!
//! A lost wake-up shows as a deadlock, and an empty one as a failed assertion.

#[path = "../../src/ring/doorbell.rs"]
mod doorbell;
#[path = "../../src/worker/monitor.rs"]
mod monitor;
mod sync;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use doorbell::{Bell, Doorbell};
use loom::thread::{self, JoinHandle};
use monitor::{Driven, Monitor, Pace, ReactorId};
use selvedge_core::provider::{ExactQueue, Signal};
use selvedge_engine as transport;
use sync::{AtomicU32, Fd, WaitSet, fence};
use transport::Rest;

/// What a peer shares with the domain. `published` stands for frames, or equally for ring space.
struct Wire {
    published: AtomicU32,
    bell: Doorbell,
    socket: Fd,
}

impl Wire {
    fn publish(&self, count: u32) {
        self.published.store(count, Release);
        if self.bell.is_awaited() && self.bell.must_ring().is_some() {
            self.socket.raise();
        }
    }
}

struct World {
    wire: Arc<Wire>,
    /// The queue that each frame completes on; `None` for one that makes no entry.
    script: &'static [Option<usize>],
    consumed: usize,

    queues: [ExactQueue<usize, Fd>; 2],
    news: bool,
    has_fd: bool,
    is_unsettled: bool,
}

impl World {
    fn has_frames(&self) -> bool {
        self.wire.published.load(Acquire) as usize > self.consumed
    }

    fn push(&mut self, queue: usize) {
        self.queues[queue].push(self.consumed);
        self.news = true;
    }
}

impl Driven for World {
    type Deferred = ();

    fn progress(&mut self, pace: Pace) -> bool {
        let before = self.consumed;
        if pace == Pace::Thorough && self.wire.socket.is_readable() {
            self.wire.socket.lower();
        }
        while self.has_frames() {
            self.wire.bell.ignore();
            self.script[self.consumed].into_iter().for_each(|queue| self.push(queue));
            self.consumed += 1;
        }
        self.consumed > before
    }

    fn is_unsettled(&self) -> bool {
        self.is_unsettled || self.has_fd
    }

    fn unsettle(&mut self) {
        self.is_unsettled = true;
    }

    fn settle(&mut self) -> bool {
        self.queues.iter_mut().for_each(|queue| _ = queue.settle());
        self.is_unsettled = false;
        std::mem::take(&mut self.news)
    }

    fn arm(&mut self) -> Rest {
        self.wire.bell.listen(Bell::Any);
        if self.has_frames() { Rest::Busy } else { Rest::Until(None) }
    }

    fn flush(&mut self) {}

    fn owes_flush(&self) -> bool {
        false
    }

    fn take_deferred(&mut self) -> Option<()> {
        None
    }
}

struct Kick(Fd);

impl std::task::Wake for Kick {
    fn wake(self: Arc<Self>) {
        self.0.raise();
    }
}

#[derive(Clone)]
struct Domain(Arc<Monitor<World>>);

impl Domain {
    /// Starts a peer that sends `script`.
    fn new(script: &'static [Option<usize>]) -> Self {
        let [socket, kick] = Fd::pair();
        let wire =
            Arc::new(Wire { published: AtomicU32::new(0), bell: Doorbell::default(), socket });
        let peer = wire.clone();
        thread::spawn(move || (1..=script.len() as u32).for_each(|count| peer.publish(count)));
        let (consumed, queues, news, has_fd, is_unsettled) = Default::default();
        let world = World { wire, script, consumed, queues, news, has_fd, is_unsettled };
        Self(Arc::new(Monitor::new(world, WaitSet { kick })))
    }

    fn spawn(&self, body: impl FnOnce(Self) + 'static) -> JoinHandle<()> {
        let domain = self.clone();
        thread::spawn(move || body(domain))
    }

    fn with_progress_thread(&self, body: impl FnOnce()) {
        let thread = self.spawn(|domain| assert!(!domain.0.drive_until(|| false)));
        body();
        self.0.stop();
        thread.join().unwrap();
    }

    fn wait_fd(&self) -> Fd {
        let [fd, _] = Fd::pair();
        self.0.with(|world| {
            world.queues[0].readiness().attach(fd.clone());
            world.has_fd = true;
        });
        fd
    }

    fn read(&self, max: usize) -> usize {
        let mut locked = self.0.lock_if_favoured().unwrap();
        locked.state().progress(Pace::Quick);
        let taken = locked.state().queues[0].take(&mut Vec::new(), max);
        locked.release();
        taken
    }

    fn wait(&self, queue: usize) {
        assert!(self.0.sleep_until(None, |world| world.queues[queue].pop()).is_some());
    }
}

fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    // Each schedule maps and unmaps stacks, so models side by side only slow each other.
    static TURN: parking_lot::Mutex<()> = parking_lot::Mutex::new(());
    let _turn = TURN.lock();
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(model);
}

fn sleep_on_the_fd(on_edge: bool, per_read: usize) {
    explore(3, move || {
        let domain = Domain::new(&[Some(0), None, Some(0)]);
        domain.with_progress_thread(|| {
            let (fd, mut left) = (domain.wait_fd(), 2);
            while left > 0 {
                fd.poll(on_edge);
                let taken = domain.read(per_read);
                assert!(taken > 0, "an empty wake-up");
                left -= taken;
            }
            assert!(!fd.is_readable(), "readable with nothing pending");
        });
    });
}

#[test]
fn a_level_triggered_reader_takes_one_entry_at_a_time() {
    sleep_on_the_fd(false, 1);
}

#[test]
fn an_edge_triggered_reader_sleeps_after_each_short_read() {
    sleep_on_the_fd(true, 3);
}

#[test]
fn two_waiters_pass_the_driving_between_them() {
    explore(3, || {
        let domain = Domain::new(&[Some(0), Some(1)]);
        let other = domain.spawn(|domain| domain.wait(1));
        domain.wait(0);
        other.join().unwrap();
    });
}

#[test]
fn a_thread_that_takes_the_bell_leaves_the_sleeper_armed() {
    explore(3, || {
        let domain = Domain::new(&[None, Some(0)]);
        let other = domain.spawn(|domain| {
            domain.0.with(|world| world.progress(Pace::Thorough));
        });
        domain.wait(0);
        other.join().unwrap();
    });
}

#[test]
fn a_pushed_entry_wakes_a_waiter_beside_the_progress_thread() {
    explore(2, || {
        let domain = Domain::new(&[]);
        domain.with_progress_thread(|| {
            domain.spawn(|domain| domain.0.with(|world| world.push(0)));
            domain.wait(0);
        });
    });
}

#[test]
fn the_progress_thread_takes_over_when_a_waiter_leaves() {
    explore(3, || {
        let domain = Domain::new(&[Some(1), Some(0)]);
        domain.with_progress_thread(|| {
            let fd = domain.wait_fd();
            domain.wait(1);
            fd.poll(false);
            assert_eq!(domain.read(2), 1);
        });
    });
}

#[test]
fn a_thread_that_takes_the_bell_leaves_a_reactor_armed() {
    explore(3, || {
        let domain = Domain::new(&[None, Some(0)]);
        let (id, kick) = (ReactorId::new(), domain.0.with(|world| world.wire.socket.partner()));
        let waker = std::task::Waker::from(Arc::new(Kick(kick.clone())));
        let other = domain.spawn(|domain| {
            domain.0.with(|world| world.progress(Pace::Thorough));
        });
        // It stands in for the subscriber's waker, which a settle would call.
        domain.0.with(|world| {
            world.queues[0].readiness().attach(kick.clone());
            world.has_fd = true;
        });
        loop {
            kick.lower();
            domain.0.step(id, Pace::Thorough);
            if domain.0.with(|world| !world.queues[0].is_empty()) {
                break;
            }
            if domain.0.park(id, &waker) != Rest::Busy {
                kick.poll(false);
            }
        }
        domain.0.dismiss(id);
        other.join().unwrap();
    });
}
