//! A transfer that is cut short leaves alone the memory that was given back.
#![allow(unsafe_code)]

use std::{fs, process, thread};

use rustix::process::{Signal, getpid, kill_process};
use selvedge::{Buffer, EndpointOptions, Memory, Message, Peek, Receive};

use crate::node::{Node, assert_peer_gone, contents, room};
use crate::rig::Rig;
use crate::watcher::Watcher;

cases! {
    dropped_handles_leave_their_memory_alone: ALL;
    a_peer_stopped_amid_a_pool_buffer_can_be_removed: RDM, DIRECTED_RECV;
    a_peer_stopped_amid_a_heap_buffer_can_be_removed: RDM, DIRECTED_RECV;
}

/// A receive whose bytes can be watched as they land.
///
/// # Safety
/// The memory outlives the buffer.
unsafe fn receive_into(memory: &Memory) -> Receive {
    let start = memory.span(0, memory.len()).unwrap().as_ptr().cast_mut();
    // SAFETY: the caller's promise, and a `Memory` is never lent as a slice.
    Receive::new(unsafe { Buffer::from_raw(start, memory.len()) })
}

fn has_begun(memory: &Memory) -> bool {
    memory.load::<u8>(0) != Ok(0)
}

/// One receive has begun when its handles go, and the other's message is sent afterwards.
fn dropped_handles_leave_their_memory_alone(rig: &Rig) {
    rig.pair(
        |node| {
            let memory = Memory::new(node.large()).unwrap();
            let queue = node.domain.completion_queue(8).unwrap();
            let (endpoint, _) = node.another(EndpointOptions::new(&queue));
            // SAFETY: the buffers go with the handles, before the memory.
            (0..2).for_each(|_| endpoint.recv(unsafe { receive_into(&memory) }).unwrap());
            node.sync();
            node.drive_until(|| has_begun(&memory));
            drop((endpoint, queue));
            let reused = vec![2; memory.len()];
            memory.copy_in(0, &reused).unwrap();
            node.sync();
            node.sync();
            assert!(contents(&memory) == reused, "a receive wrote to freed memory");
        },
        |node| {
            let (endpoint, peer) = node.another(EndpointOptions::new(&node.queue));
            let len = node.large();
            let send = || endpoint.send(Message::new(vec![1; len]).to(peer));
            node.sync();
            send().unwrap();
            node.sync();
            // A connected endpoint refuses it, once it has seen the shutdown.
            node.sorted(1 + usize::from(send().is_ok()));
            node.sync();
        },
    );
}

fn a_peer_stopped_amid_a_pool_buffer_can_be_removed(rig: &Rig) {
    remove_in_mid_transfer(rig, |node, len| node.domain.alloc(len).unwrap());
}

fn a_peer_stopped_amid_a_heap_buffer_can_be_removed(rig: &Rig) {
    remove_in_mid_transfer(rig, |_, len| Buffer::zeroed(len));
}

/// A message goes each way, and the peer stops itself when the first byte lands.
fn remove_in_mid_transfer(rig: &Rig, buffer: fn(&Node, usize) -> Buffer) {
    let len = 2 * rig.bulk();
    let send = |node: &Node| {
        let mut payload = buffer(node, len);
        payload.fill(1);
        node.send(Message::new(payload).to(node.peer).context(1));
    };
    rig.pair(
        |node| {
            let status = String::from_utf8(node.partner.hear()).unwrap();
            node.sync();
            // On a link that was still opening, it would outlive the removal and wait for ever.
            node.drive_until(|| node.endpoint.peek(Peek::new()).unwrap().is_some());
            send(node);
            node.post(room(len).from(node.peer));
            node.drive_until(|| fs::read_to_string(&status).unwrap().contains("State:\tT"));
            node.partner.stop();

            node.endpoint.peers().remove(node.peer.unwrap()).unwrap();
            let mut ended = Vec::new();
            assert_eq!(node.queue.read(&mut ended, 3), Ok(2), "removal did not end both at once");
            ended.iter().filter(|entry| entry.error().is_some()).for_each(assert_peer_gone);
            let mut buffers = [0, 1].map(|index| ended[index].take_buffer().unwrap());
            buffers.iter_mut().for_each(|buffer| buffer.fill(2));
            node.partner.resume();
            node.sync();
            let reused = vec![2; len];
            assert!(buffers.iter().all(|buffer| **buffer == reused), "a buffer was written late");
        },
        |node| {
            let memory = Memory::new(len).unwrap();
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            // SAFETY: the entry is dropped before the memory.
            node.post(unsafe { receive_into(&memory) });
            send(node);
            node.partner.tell(format!("/proc/{}/status", process::id()).as_bytes());
            node.partner.sync();
            while !has_begun(&memory) {
                thread::yield_now();
            }
            kill_process(getpid(), Signal::STOP).unwrap();

            let entries = watcher.collect(&*node.queue, 2);
            entries.iter().filter(|entry| entry.error().is_some()).for_each(assert_peer_gone);
            let is_right = |bytes: &[u8]| bytes == vec![1; len];
            assert!(
                entries.iter().all(|entry| entry.error().is_some() || is_right(entry.bytes())),
                "reused memory was taken for the message"
            );
            node.sync();
        },
    );
}
