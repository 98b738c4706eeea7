//! A counter. Its fd is readable while it has risen, or gained an error, since it was last read.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Domain, Shared, Wait};
use crate::abi::{CounterAttr, CounterEvents, WaitKind};
use crate::code::{Code, Result, require};

pub struct Counter {
    pub inner: Arc<dyn selvedge::Counter>,
    pub wait: Wait,
    /// The errors taken so far. selvedge's count starts again at each read; libfabric's goes on.
    errors: Mutex<u64>,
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
        let counter = Self { inner, wait, errors: Mutex::new(0), domain };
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

    pub fn errors(&self) -> Result<u64> {
        let mut errors = self.errors.lock();
        *errors = errors.wrapping_add(self.inner.take_errors()?);
        Ok(*errors)
    }

    pub fn set_errors(&self, value: u64) -> Result<()> {
        let mut errors = self.errors.lock();
        let before = errors.wrapping_add(self.inner.take_errors()?);
        // A rise ends a wait, as a failure would.
        *errors = before.min(value);
        Ok(self.inner.add_errors(value - *errors)?)
    }

    pub fn await_value(&self, threshold: u64, timeout: Option<Duration>) -> Result<()> {
        let before = *self.errors.lock();
        if self.seen(self.inner.wait(threshold, timeout)?)? >= threshold {
            Ok(())
        } else if self.errors()? != before {
            Err(Code::EAVAIL)
        } else {
            Err(Code::ETIMEDOUT)
        }
    }
}
