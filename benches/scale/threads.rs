//! The rate of one thread and of two. With two cores there is none left for a peer, so each
//! endpoint sends to itself, and a message costs its thread both sides' work.

use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use selvedge::{Buffer, Message, Receive};

use crate::Node;

const WINDOW: usize = 64;
const MESSAGES: u64 = 2_000_000;

/// Takes windows out of `left` until it is empty.
fn work(node: &Node, left: &AtomicU64) -> Result<()> {
    let itself = node.endpoint.peers().insert(node.endpoint.address())?;
    let mut free: Vec<_> = (0..WINDOW).map(|_| Buffer::zeroed(8)).collect();
    let (mut entries, take) = (Vec::new(), |left: u64| left.checked_sub(WINDOW as u64));
    while left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).is_ok() {
        for buffer in free.drain(..) {
            node.endpoint.recv(Receive::new(buffer).tag(1))?;
            node.endpoint.inject(Message::borrowed(&[0; 8]).to(itself).tag(1))?;
        }
        while free.len() < WINDOW {
            node.queue.read(&mut entries, WINDOW - free.len())?;
            free.extend(entries.iter_mut().filter_map(|entry| entry.take_buffer()));
            entries.clear();
        }
    }
    Ok(())
}

/// Prints millions of messages a second.
pub fn measure(is_shared: bool, threads: usize) -> Result<()> {
    let first = Node::open()?;
    let nodes = (0..if is_shared { 1 } else { threads })
        .map(|_| Node::of(first.domain.worker()?))
        .collect::<Result<Vec<_>>>()?;
    let (left, start) = (&AtomicU64::new(MESSAGES), Instant::now());
    thread::scope(|scope| {
        let spawn = |node| scope.spawn(move || work(node, left));
        let workers: Vec<_> = nodes.iter().cycle().take(threads).map(spawn).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("a worker panicked"))
    })?;
    println!("{}", MESSAGES as f64 / start.elapsed().as_secs_f64() / 1e6);
    Ok(())
}
