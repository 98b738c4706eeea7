//! One of the rails that an address names, and when to call it again.

use std::time::{Duration, Instant};

use selvedge_core::Address;

use crate::transport::{Cause, PortId};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// For one that has never worked, such as the address of a bridge within the peer's host.
const LONGEST_HOPELESS_PAUSE: Duration = Duration::from_secs(30);

pub(in crate::auto) struct Place {
    pub(super) address: Address,
    /// The member by which this side calls it, and the endpoint's port there.
    pub(super) caller: Option<(usize, Option<PortId>)>,
    pub(super) failure: Option<Cause>,
    pub(super) has_worked: bool,
    pub(super) bytes_striped: u64,
    next_call: Option<Instant>,
    pause: Duration,
}

impl Place {
    /// The error says why this side never calls it.
    pub fn new(address: Address, caller: Result<(usize, Option<PortId>), Cause>) -> Self {
        let (failure, caller) = (caller.clone().err(), caller.ok());
        Self {
            address,
            caller,
            failure,
            has_worked: false,
            bytes_striped: 0,
            next_call: None,
            pause: FIRST_PAUSE,
        }
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.next_call.is_none_or(|at| at <= now)
    }

    pub(super) fn handle_called(&mut self, now: Instant) {
        self.next_call = Some(now + self.pause);
        self.pause = (2 * self.pause).min(if self.has_worked {
            LONGEST_PAUSE
        } else {
            LONGEST_HOPELESS_PAUSE
        });
    }

    pub(super) fn handle_joined(&mut self) {
        (self.has_worked, self.failure, self.pause) = (true, None, FIRST_PAUSE);
    }
}
