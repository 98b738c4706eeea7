//! Opens regions to a worker's peers, and closes them.
//!
//! Only the engine can count an access. So while anything counts them, peers and devices make none by themselves.

use rustix::param::page_size;
use selvedge_core::{KeyChoice, Memory, RegionOptions, Result, Token};

use super::Worker;
use crate::transport::Transport;
use crate::util::CounterKey;

impl<T: Transport> Worker<T> {
    /// Names a new region, and gives it to the device if `may_expose` and that can serve it.
    pub fn make_token(
        &mut self,
        memory: &Memory,
        options: &RegionOptions,
        may_expose: bool,
    ) -> Result<Token> {
        let key = self.router.cx.regions.choose_key(options.key)?;
        let token = Token::new(key, memory.len() as u64, options.access)
            .with_first_offset(options.first_offset);
        // A device maps whole pages, so an offset must lie where its address does within one.
        let skew = (memory.addr() as u64).wrapping_sub(options.first_offset);
        let is_native = may_expose
            && !memory.is_empty()
            && !matches!(options.key, KeyChoice::Given(_))
            && skew.is_multiple_of(page_size() as u64);
        Ok(token.with_device_key(if is_native {
            self.transport.expose(memory, token)?
        } else {
            None
        }))
    }

    pub fn open_region(&mut self, token: Token, memory: &Memory) {
        if !self.counts_remote_accesses() {
            self.transport.publish(memory, token);
        }
        self.router.cx.regions.insert(token, memory.clone());
    }

    pub fn close_region(&mut self, token: Token) -> Option<Memory> {
        self.transport.conceal(token);
        self.router.cx.regions.remove(token)
    }

    pub fn count_writes(&mut self, token: Token, counter: CounterKey) -> Result<()> {
        self.router.cx.regions.count_writes(token, counter)?;
        self.transport.withdraw(token);
        Ok(())
    }

    pub(super) fn withdraw_regions(&mut self) {
        self.router.cx.regions.all().for_each(|(token, _)| self.transport.withdraw(token));
    }
}
