//! A peer's close wakes nothing, however long the program idles.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use selvedge::{Message, Receive};

use crate::process::{Node, await_success, part, start};

/// Longer than every provider's time-out, once tcp's is shortened.
const IDLE: Duration = Duration::from_secs(5);
const SHORTENED: &[&str] = &["env", "SELVEDGE_TCP_TIMEOUT_MS=3000"];

/// The providers idle side by side, so that the time is spent once.
pub fn assert_a_close_is_silent(test: &str, providers: &[&str]) {
    if part().is_none() {
        return await_success(start(SHORTENED, test, "idler"));
    }
    let lose_a_peer = |provider: &&str| {
        let [node, peer] = [0; 2].map(|_| Node::open(provider, None).unwrap().driven());
        (0..2).for_each(|_| node.endpoint.recv(Receive::pooled(1)).unwrap());
        node.know(&peer);
        peer.endpoint.send(Message::new(vec![1]).to(peer.know(&node))).unwrap();
        node.next().into_result().unwrap();
        peer.endpoint.close(Duration::MAX).unwrap();
        (node.queue.wait_fd().unwrap(), node)
    };
    let nodes: Vec<_> = providers.iter().map(lose_a_peer).collect();
    let mut fds: Vec<_> = nodes.iter().map(|(fd, _)| PollFd::new(fd, PollFlags::IN)).collect();
    let woken = poll(&mut fds, Some(&Timespec::try_from(IDLE).unwrap()));
    assert_eq!(woken, Ok(0), "{providers:?}: {fds:?}");
}

#[test]
fn a_close_is_silent_past_every_time_out() {
    assert_a_close_is_silent(
        "idle::a_close_is_silent_past_every_time_out",
        &["shm", "scif", "tcp"],
    );
}
