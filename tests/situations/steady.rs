//! Small messages in a steady state take nothing from the allocator.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use selvedge::{Buffer, Message, Receive};

use crate::process::Node;

thread_local!(pub static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn nothing_is_allocated_in_order_out_of_order_or_unexpected() {
    const WINDOW: u64 = 64;
    let (sender, receiver) = (Node::new(), Node::new());
    let peer = sender.endpoint.peers().insert(receiver.endpoint.address()).unwrap();
    receiver.endpoint.peers().insert(sender.endpoint.address()).unwrap();
    let mut buffers: Vec<_> = (0..2 * WINDOW).map(|_| Buffer::zeroed(8)).collect();
    let mut entries = Vec::with_capacity(buffers.len());
    let mut round = |number: u64| {
        let (is_reversed, is_early) = (number & 1 == 1, number & 2 == 2);
        for tag in 0..WINDOW {
            sender.endpoint.send(Message::new(buffers.pop().unwrap()).to(peer).tag(tag)).unwrap();
        }
        if is_early {
            assert_eq!(receiver.queue.read(&mut entries, 1), Ok(0));
        }
        for tag in (0..WINDOW).map(|tag| if is_reversed { WINDOW - 1 - tag } else { tag }) {
            receiver.endpoint.recv(Receive::new(buffers.pop().unwrap()).tag(tag)).unwrap();
        }
        while entries.len() < 2 * WINDOW as usize {
            sender.queue.read(&mut entries, usize::MAX).unwrap();
            receiver.queue.read(&mut entries, usize::MAX).unwrap();
        }
        buffers.extend(
            entries.drain(..).map(|entry| entry.into_result().unwrap().take_buffer().unwrap()),
        );
    };
    (0..1000).for_each(&mut round);
    let before = ALLOCATIONS.get();
    (0..1000).for_each(&mut round);
    assert!(before > 0, "allocations are not being counted");
    assert_eq!(ALLOCATIONS.get(), before);
}
