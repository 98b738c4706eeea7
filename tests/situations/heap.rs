//! Large messages from the heap, which come by a pull, in frames, or by both at once.

use std::thread;

use selvedge::{Buffer, Error, Message, Peek, Receive};

use crate::process::Node;

const SIZES: [usize; 4] = [9_001, 70_003, 1 << 20, (5 << 20) + 1];
const MESSAGES: usize = 200;

fn bytes(number: usize) -> Vec<u8> {
    let period: Vec<_> = (0..251).map(|index| (index + number) as u8).collect();
    let len = SIZES[number % SIZES.len()];
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn post(sender: &Node, receiver: &Node, number: usize) {
    let peer = sender.endpoint.peers().insert(receiver.endpoint.address()).unwrap();
    sender.endpoint.send(Message::new(bytes(number)).to(peer)).unwrap();
}

/// Some receives are too short, and some are chains.
fn receive(receiver: &Node, number: usize) {
    let sent = bytes(number);
    let (len, room) = (sent.len(), sent.len() - usize::from(number.is_multiple_of(5)));
    let parts = [room / 3, room - room / 3].map(Buffer::zeroed);
    let buffer = if number.is_multiple_of(3) { Buffer::chain(parts) } else { Buffer::zeroed(room) };
    receiver.endpoint.recv(Receive::new(buffer)).unwrap();
    let entry = receiver.next();
    assert_eq!(entry.error().cloned(), (room < len).then_some(Error::truncated(len, room)));
    assert!(entry.bytes() == &sent[..room], "message {number} is corrupt");
}

#[test]
fn they_arrive_while_their_sender_makes_no_call() {
    let (sender, receiver) = (Node::new(), Node::new());
    for number in 0..MESSAGES / 4 {
        post(&sender, &receiver, number);
        receive(&receiver, number);
        sender.next().into_result().unwrap();
    }
}

#[test]
fn they_arrive_from_a_sender_that_works_in_fits_and_starts() {
    let (sender, receiver) = (Node::new(), Node::new());
    thread::scope(|scope| {
        scope.spawn(|| (0..MESSAGES).for_each(|number| receive(&receiver, number)));
        let mut entries = Vec::new();
        for number in 0..MESSAGES {
            post(&sender, &receiver, number);
            while sender.queue.read(&mut entries, 1).unwrap() == 0 {
                (0..number % 7 * number % 40).for_each(|_| thread::yield_now());
            }
            entries.remove(0).into_result().unwrap();
        }
    });
}

#[test]
fn a_receiver_with_a_full_ring_answers_before_its_last_call() {
    let (sender, receiver) = (Node::new(), Node::new());
    let (there, back) = (sender.know(&receiver), receiver.know(&sender));
    sender.endpoint.send(Message::new(vec![1; 100_000]).to(there)).unwrap();
    receiver.endpoint.watch(Peek::new()).unwrap();
    receiver.next().into_result().unwrap();
    for len in [992; 50].into_iter().chain([0; 300]) {
        receiver.endpoint.inject(Message::borrowed(&vec![0; len]).to(back)).unwrap();
    }
    assert!(receiver.endpoint.statistics().unwrap().stalls > 0, "the ring did not fill");
    receiver.endpoint.recv(Receive::new(vec![0; 100_000])).unwrap();
    receiver.next().into_result().unwrap();
    sender.next().into_result().unwrap();
    let _ = receiver.endpoint.close(std::time::Duration::ZERO);
}
