//! Keeps the bytes of one blocking call together, as the drivers do, among threads and processes.

use rustix::io::Result;

use super::lock::{Lock, Naps};
use crate::backend::Patience;

#[repr(C)]
pub(super) struct Turn {
    /// Held by whoever is next, so that a thread which calls in a loop can't keep the turn.
    door: Lock,
    /// Held throughout a blocking call.
    call: Lock,
}

impl Turn {
    /// Moves bytes with `body`. A try moves none while a blocking call has the turn.
    pub fn take(&self, patience: Patience, body: impl FnOnce() -> Result<usize>) -> Result<usize> {
        if patience == Patience::Block {
            let _call = self.door.with(|| self.call.lock());
            return body();
        }
        let mut naps = Naps::new();
        loop {
            let door = self.door.try_lock();
            if self.call.is_held() {
                return Ok(0);
            } else if door.is_some() {
                return body();
            }
            naps.take();
        }
    }
}
