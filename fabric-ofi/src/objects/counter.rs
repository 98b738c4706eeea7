//! A counter. Its fd is readable while it has risen, or gained an error, since it was last read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use selvedge_core::provider::time_left;

use super::{Domain, Shared, Wait};
use crate::abi::{CounterAttr, CounterEvents, WaitKind};
use crate::code::{Code, Result, require};

/// selvedge's count of errors starts again at each read; libfabric's goes on.
#[derive(Default)]
struct Errors {
    taken: u64,
    /// Those among the untaken that the program has added itself.
    added: u64,
}

pub struct Counter {
    pub inner: Arc<dyn selvedge::Counter>,
    pub wait: Wait,
    errors: Mutex<Errors>,
    pub domain: Shared<Domain>,
}

impl Counter {
    pub fn open(domain: Shared<Domain>, attr: &CounterAttr) -> Result<Self> {
        require(
            attr.events == CounterEvents::CNTR_EVENTS_COMP,
            Code::ENOSYS,
            "counters count operations",
        )?;
        require(attr.flags.is_empty(), Code::EBADFLAGS, "counters take no flags")?;
        let (wait, inner) = (Wait::new(attr.wait_obj)?, domain.inner.counter()?);
        let counter = Self { inner, wait, errors: Mutex::default(), domain };
        counter.seen(0)?;
        Ok(counter)
    }

    /// Makes the fd wait for more than `value`.
    fn seen(&self, value: u64) -> Result<u64> {
        if self.wait.kind() == WaitKind::WAIT_FD {
            self.inner.set_threshold(value.checked_add(1))?;
        }
        Ok(value)
    }

    pub fn value(&self) -> Result<u64> {
        self.seen(self.inner.value()?)
    }

    pub fn set(&self, value: u64) -> Result<()> {
        self.inner.set(value)?;
        self.seen(value).map(drop)
    }

    fn take_errors(&self, errors: &mut Errors) -> Result<u64> {
        *errors = Errors { taken: errors.taken.wrapping_add(self.inner.take_errors()?), added: 0 };
        Ok(errors.taken)
    }

    pub fn errors(&self) -> Result<u64> {
        self.take_errors(&mut self.errors.lock())
    }

    /// This ends a wait that is under way, as a failure would.
    pub fn add_errors(&self, amount: u64) -> Result<()> {
        let mut errors = self.errors.lock();
        errors.added = errors.added.wrapping_add(amount);
        Ok(self.inner.add_errors(amount)?)
    }

    pub fn set_errors(&self, value: u64) -> Result<()> {
        let mut errors = self.errors.lock();
        let taken = self.take_errors(&mut errors)?.min(value);
        *errors = Errors { taken, added: value - taken };
        Ok(self.inner.add_errors(errors.added)?)
    }

    /// An error ends it only if the program can't have known of that beforehand.
    pub fn await_value(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        let known = {
            let errors = self.errors.lock();
            errors.taken.wrapping_add(errors.added)
        };
        while self.seen(self.inner.wait(threshold, time_left(deadline))?)? < threshold {
            if self.errors()? != known {
                return Err(Code::EAVAIL);
            } else if time_left(deadline) == Some(Duration::ZERO) {
                return Err(Code::ETIMEDOUT);
            }
        }
        Ok(())
    }
}
