//! Reads and writes the [windows of a peer's regions](super::loans).

use selvedge_engine::direct::{Action, Direct};

use super::link::Line;
use super::loans::RegionWindow;
use super::note::Note;
use crate::room::Room;
use crate::{Initiator, Transfer};

/// Regions of one peer whose windows are remembered.
const MOST_KNOWN: usize = 4096;
/// Up to here, the processor copies faster than a DMA can be set up.
const LONGEST_CPU_COPY: usize = 4096;

impl Line {
    /// Returns how many bytes have landed. On `None` the access goes in frames, as the first to each region does.
    pub fn reach(&mut self, Direct { key, offset, len, action, .. }: Direct<'_>) -> Option<usize> {
        // Atomics through a window would not be atomic with the owner's.
        if len == 0 || matches!(action, Action::Update(_)) {
            return None;
        }
        let Some(&known) = self.peer_regions.get(&key) else {
            if self.peer_regions.len() >= MOST_KNOWN {
                self.peer_regions.clear();
            }
            self.peer_regions.insert(key, None);
            self.tell(Note::WantRegion { key });
            return None;
        };
        let RegionWindow { window, first_offset } = known?;
        let within = offset
            .checked_sub(first_offset)
            .filter(|within| within.saturating_add(len as u64) <= window.size())?;
        let (connection, far) = (&self.connection, window.at(within as usize));
        // The driver's cache keeps a buffer pinned for its next transfer, and hears from the kernel when it is freed.
        let how = if len <= LONGEST_CPU_COPY { Transfer::USE_CPU } else { Transfer::USE_CACHE };
        let (len, started) = match action {
            Action::Read(buffer, at) => {
                let room = Room::within(buffer, at, len);
                (room.len(), connection.read_room(room, far, how))
            }
            Action::Write(bytes) => (bytes.len(), connection.write_span(bytes, far, how)),
            Action::Update(_) => return None,
        };
        // A transfer that failed may have started a part.
        if connection.fence(Initiator::This).and(started).is_err() {
            self.peer_regions.remove(&key);
            return None;
        }
        Some(len)
    }
}
