//! Registers memory with every worker of a domain.

use selvedge_core::provider::Hold;
use selvedge_core::{Memory, Region, RegionOptions, Result, Token};

use super::progress::Duty;
use super::{Progress, Shared};
use crate::transport::Transport;

struct Registration<T: Transport> {
    shared: Shared<T>,
    token: Token,
    _hold: Hold,
}

impl<T: Transport> Shared<T> {
    pub fn register(&self, memory: Memory, options: &RegionOptions) -> Result<Region> {
        // In a forked child, its address may have been given to something else.
        memory.span(0, 0)?;
        let _hold = memory.hold();
        let registration = self.among_workers(|all| {
            let is_counted = all
                .iter()
                .any(|other| other.monitor.with(|worker| worker.counts_remote_accesses()));
            let token = self.act(|worker| worker.make_token(&memory, options, !is_counted))?;
            let registration = Registration { shared: self.clone(), token, _hold };
            all.iter().try_for_each(|other| other.open_region(token, &memory))?;
            Ok(registration)
        })?;
        Ok(Region::new(memory, registration.token, registration))
    }
}

impl<T: Transport> Progress<T> {
    /// Peers can count on a region being served, even while the program computes.
    pub fn open_region(&self, token: Token, memory: &Memory) -> Result<()> {
        self.monitor.with(|worker| worker.open_region(token, memory));
        if token.access().is_empty() { Ok(()) } else { self.start(Duty::StandBy) }
    }
}

impl<T: Transport> Drop for Registration<T> {
    fn drop(&mut self) {
        let _ = self.shared.among_workers(|all| {
            all.iter().for_each(|other| {
                drop(other.monitor.with(|worker| worker.close_region(self.token)))
            });
            Ok(())
        });
    }
}
