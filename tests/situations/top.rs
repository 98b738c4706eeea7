//! What `selvedge top` and the log say of an endpoint, however its program waits.

use std::fmt::Debug;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{process, thread};

use selvedge::*;
use selvedge_core::provider::Viewer;
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};

use crate::process::{Node, alone};

/// One that has been sent tag 8 twice, and waits for tag 7.
fn hung() -> Node {
    let node = Node::open("shm", None).unwrap();
    let itself = node.endpoint.peers().insert(node.endpoint.address()).unwrap();
    node.endpoint.recv(Receive::pooled(8).from(itself).tag(7)).unwrap();
    (0..2).for_each(|_| node.endpoint.inject(Message::borrowed(b"abc").to(itself).tag(8)).unwrap());
    while node.endpoint.statistics().unwrap().unmatched_messages < 2 {
        node.queue.read(&mut Vec::new(), 1).unwrap();
    }
    node
}

fn look() -> String {
    let (start, [mut viewer]) =
        (Instant::now(), Viewer::ask_all(process::id()).unwrap().try_into().unwrap());
    loop {
        if let Some(report) = viewer.poll().unwrap() {
            return report;
        }
        assert!(start.elapsed() < Duration::from_secs(120), "it never answered");
        thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_worker_answers_however_it_is_driven_and_its_fd_stays_quiet() {
    alone("top::a_worker_answers_however_it_is_driven_and_its_fd_stays_quiet", || {
        let node = hung();
        let peer = format!("peer 0 ({})", node.endpoint.address());
        let check = || {
            let report = look();
            assert!(
                report.contains(&format!(
                    "tag 7 from {peer}, but what came is tag 8 from {peer}, 3 bytes (2 times)"
                )),
                "{report}"
            );
        };
        let is_over = AtomicBool::new(false);
        let spin = || {
            while !is_over.load(Ordering::Relaxed) {
                node.queue.read(&mut Vec::new(), 0).unwrap();
            }
        };
        let sleep = || drop(node.queue.next(None));
        let run_tokio = || {
            let runtime =
                ::tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            runtime.block_on(async {
                drop(selvedge::tokio::Completions::new(&node.queue).unwrap().next().await)
            });
        };
        for drive in [&sleep as &(dyn Fn() + Sync), &run_tokio] {
            thread::scope(|scope| {
                scope.spawn(drive);
                // By the later looks it is asleep.
                (0..3).for_each(|_| (check(), thread::sleep(Duration::from_millis(20))).0);
                node.queue.push(0).unwrap();
            });
        }
        thread::scope(|scope| {
            scope.spawn(spin);
            check();
            is_over.store(true, Ordering::Relaxed);
        });
        let fd = node.queue.wait_fd().unwrap();
        check();
        let mut fds = [rustix::event::PollFd::new(&fd, rustix::event::PollFlags::IN)];
        assert_eq!(rustix::event::poll(&mut fds, Some(&Default::default())), Ok(0));
    });
}

#[derive(Default)]
struct Warnings(Mutex<String>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &tracing::Metadata<'_>) -> bool {
        *metadata.level() == tracing::Level::WARN
    }

    fn event(&self, event: &tracing::Event<'_>) {
        event.record(&mut |_: &Field, value: &dyn Debug| {
            *self.0.lock().unwrap() += &format!("{value:?}\n")
        });
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn closing_with_unmatched_messages_names_them() {
    alone("top::closing_with_unmatched_messages_names_them", || {
        let warnings = std::sync::Arc::new(Warnings::default());
        tracing::subscriber::with_default(warnings.clone(), || {
            drop((Node::open("shm", None), hung()))
        });
        let text = warnings.0.lock().unwrap();
        assert!(
            text.matches("closing with").count() == 1
                && text.contains("tag 8 from peer 0")
                && text.contains("3 bytes (2 times)"),
            "{text}"
        );
    });
}
