//! What is particular to verbs. These need a device, so `tests/system/run` runs them in its guest.
#![cfg(feature = "guest-tests")]

mod common;

use std::process::Command;
use std::time::Duration;

use common::Node;
use selvedge::*;

const LEN: usize = 100_000;

impl Node {
    fn on(provider: &str, device: &str) -> Self {
        Self::hinted(Hints::new().provider(provider).domain(device))
    }

    /// The next entry, while `other` makes progress too.
    fn next_with(&self, other: &Self) -> Completion {
        let step = |_| {
            other
                .queue
                .next(Some(Duration::ZERO))
                .and(self.queue.next(Some(Duration::from_millis(1))))
                .unwrap()
        };
        (0..60_000).find_map(step).expect("no entry came")
    }
}

#[test]
fn the_device_serves_rma_by_itself_also_after_a_stale_key() {
    let (initiator, target) = (Node::on("verbs", "rxe0"), Node::on("verbs", "rxe1"));
    let peer = initiator.know(&target);
    let register = || target.domain.register(Memory::new(LEN).unwrap(), Access::all()).unwrap();
    let (region, stale) = (register(), register().token());
    let rma = |token: Token, byte| Rma::new(vec![byte; LEN], token.at(0)).to(peer);
    for byte in 1..=2 {
        initiator.endpoint.write(rma(stale, 0)).unwrap();
        assert_eq!(initiator.next_with(&target).error(), Some(&Error::Access(AccessFault::Key)));
        initiator.endpoint.write(rma(region.token(), 0)).unwrap();
        initiator.next_with(&target).into_result().unwrap();

        // From here the target makes no call, and has no thread.
        initiator.endpoint.write(rma(region.token(), byte)).unwrap();
        initiator.endpoint.read(rma(region.token(), 0).fence()).unwrap();
        let [_, read] = [0; 2].map(|_| initiator.next().into_result().unwrap());
        assert!(read.bytes() == [byte; LEN] && region.load(LEN - 1) == Ok(byte));
    }
    assert_eq!(initiator.endpoint.statistics().unwrap().retries, 2);
}

#[test]
fn a_large_message_is_read_while_its_sender_makes_no_call() {
    let (sender, receiver) = (Node::on("verbs", "rxe0"), Node::on("verbs", "rxe1"));
    let peer = sender.know(&receiver);
    let send =
        |buffer: Buffer| sender.endpoint.send(Message::new(buffer).to(peer).silent()).unwrap();
    // The first opens the queue pairs, which takes both sides.
    send(Buffer::zeroed(LEN));
    receiver.endpoint.recv(Receive::pooled(LEN)).unwrap();
    receiver.next_with(&sender).into_result().unwrap();
    for mut buffer in [Buffer::zeroed(LEN), sender.domain.alloc(LEN).unwrap()] {
        buffer.fill(7);
        send(buffer);
        receiver.endpoint.recv(Receive::pooled(LEN)).unwrap();
        assert!(receiver.next().bytes() == [7; LEN]);
    }
    let _ = sender.endpoint.close(Duration::ZERO);
}

/// Its name sorts last, and the tests run one at a time, since it takes the link away.
#[test]
fn when_the_port_goes_down_waiting_operations_fail_and_discovery_says_why() {
    let pairs = ["verbs", "verbs-ud"].map(|provider| {
        let (node, other) = (Node::on(provider, "rxe0"), Node::on(provider, "rxe1"));
        let peer = node.know(&other);
        node.endpoint
            .send(Message::new(vec![1]).to(peer).level(CompletionLevel::Delivery))
            .unwrap();
        node.next_with(&other).into_result().unwrap();
        node.endpoint.recv(Receive::pooled(1).from(peer)).unwrap();
        (node, other)
    });
    assert!(Command::new("ip").args(["link", "set", "roce0", "down"]).status().unwrap().success());
    for (node, _) in &pairs {
        let error = node.next().error().unwrap().to_string();
        assert!(error.contains("the port here went down"), "{error}");
    }
    for provider in ["verbs", "verbs-ud"] {
        let reason = open(&Hints::new().provider(provider).domain("rxe0")).err().unwrap();
        assert!(reason.to_string().contains("the port of rxe0 is down"), "{reason}");
    }
}
