//! Completion queues.

use std::mem::{self, offset_of};
use std::rc::Rc;

use super::State;
use super::memory::{Locked, Process};
use crate::abi::WorkCompletion;
use crate::call::{self, Answer, Handle, Pointer, Ring};

pub(super) struct Queue {
    pub file: Handle,
    pub is_armed: bool,
    owner: Rc<Process>,
    entries: u64,
    ring: Pointer,
    slots: Pointer,
    channel: Handle,
    produced: u64,
    /// As it was last read.
    consumed: u64,
    _locked: Locked,
}

impl State {
    pub(super) fn create_queue(
        &mut self,
        owner: Rc<Process>,
        file: Handle,
        entries: usize,
        (ring, slots): (Pointer, Pointer),
        channel: Handle,
    ) -> Answer {
        if !(1..=self.profile.max_completions).contains(&entries) {
            return Err(libc::EINVAL);
        }
        let (_locked, entries) =
            (owner.lock(0, (self.profile.queue_bytes)(entries))?, entries as u64);
        Ok(self.queues.add(Queue {
            file,
            is_armed: false,
            owner,
            entries,
            ring,
            slots,
            channel,
            produced: 0,
            consumed: 0,
            _locked,
        }))
    }

    /// # Panics
    /// If the queue overruns, which no program could recover from.
    pub(super) fn complete(&mut self, queue: Handle, done: WorkCompletion) {
        let Ok(queue) = self.queues.get(queue) else { return };
        if queue.produced - queue.consumed == queue.entries {
            // A process that is dying has no memory left.
            queue.consumed =
                queue.owner.read(queue.ring + offset_of!(Ring, consumed)).unwrap_or(queue.produced);
            assert!(queue.produced - queue.consumed < queue.entries, "a completion queue overran");
        }
        let slot =
            queue.slots + (queue.produced % queue.entries) as usize * size_of::<WorkCompletion>();
        queue.produced += 1;
        let _ = queue
            .owner
            .write(slot, &done)
            .and_then(|()| queue.owner.write(queue.ring, &queue.produced));
        if mem::take(&mut queue.is_armed)
            && let Ok(channel) = self.files.get(queue.channel)
        {
            call::send(&channel.socket, 0u8);
        }
    }
}
