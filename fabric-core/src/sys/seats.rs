//! The seats of all biased locks. They are in one place so that a forked child can empty them, which
//! spares every call a check of whose process it is in.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use super::biased::Seat;
use super::process::Origin;

/// With so many in use, a thread that has none uses the mutex.
const SEATS: usize = 8192;

/// On cache lines of its own, even where lines are fetched in pairs.
#[repr(align(128))]
struct Place {
    seat: Seat,
    is_taken: AtomicBool,
}

impl Place {
    const fn new() -> Self {
        let seat = Seat { thread: AtomicUsize::new(0), is_favoured: AtomicBool::new(false) };
        Self { seat, is_taken: AtomicBool::new(false) }
    }
}

static NOBODYS: Place = Place::new();
static PLACES: [Place; SEATS] = [const { Place::new() }; SEATS];
/// No later place has ever been taken, so their pages need not be touched.
static USED: AtomicUsize = AtomicUsize::new(0);

/// A seat that belongs to one lock until it is dropped.
pub(super) struct OwnedSeat(&'static Place);

impl OwnedSeat {
    /// A seat that no thread is ever given.
    pub fn nobodys() -> Self {
        Self(&NOBODYS)
    }

    pub fn take() -> Option<Self> {
        // This has forks watched.
        Origin::current();
        let is_won =
            |place: &Place| !place.is_taken.load(Relaxed) && !place.is_taken.swap(true, Acquire);
        let index = PLACES.iter().position(is_won)?;
        USED.fetch_max(index + 1, Relaxed);
        Some(Self(&PLACES[index]))
    }

    pub fn get(&self) -> &Seat {
        &self.0.seat
    }
}

impl Drop for OwnedSeat {
    fn drop(&mut self) {
        self.0.seat.is_favoured.store(false, Relaxed);
        self.0.is_taken.store(false, Release);
    }
}

/// Ends every favour. For a forked child, whose locks may have been held at the fork.
pub(super) fn end_all_favours() {
    PLACES[..USED.load(Relaxed)]
        .iter()
        .for_each(|place| place.seat.is_favoured.store(false, Relaxed));
}
