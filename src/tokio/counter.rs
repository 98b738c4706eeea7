//! A counter's wait, as a future.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use super::watched::Watched;
use crate::Result;

/// Waits for a [counter](crate::Counter), whose threshold it sets.
///
/// ```
/// use selvedge::tokio::{Counter, Endpoint};
/// use selvedge::{Counted, Hints, Message};
///
/// # #[tokio::main] async fn main() -> selvedge::Result<()> {
/// let domain = selvedge::open(&Hints::new())?;
/// let sends = domain.counter()?;
/// let endpoint = Endpoint::builder(&domain).options(|options| options.counter(Counted::Sends, &sends)).open()?;
/// let itself = endpoint.peers().insert(endpoint.address())?;
///
/// let mut sends = Counter::new(&sends)?;
/// let (count, _) = tokio::join!(sends.wait(1), endpoint.send(Message::new(vec![1]).to(itself)));
/// assert_eq!(count?, 1);
/// # Ok(()) }
/// ```
pub struct Counter {
    watched: Watched,
    counter: Arc<dyn crate::Counter>,
}

impl Counter {
    /// A counter can have one of these at a time.
    pub fn new(counter: &Arc<dyn crate::Counter>) -> Result<Self> {
        Ok(Self { watched: Watched::new(&**counter)?, counter: counter.clone() })
    }

    /// Waits until the value reaches `threshold` or an error is unread, and returns the value. This is cancel safe.
    pub async fn wait(&mut self, threshold: u64) -> Result<u64> {
        self.counter.set_threshold(Some(threshold))?;
        let look = || {
            let (errors, value) = (self.counter.take_errors()?, self.counter.value()?);
            if errors > 0 {
                self.counter.add_errors(errors)?;
            }
            Ok((value >= threshold || errors > 0).then_some(value))
        };
        poll_fn(|cx| self.watched.poll_read(cx, look)).await
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counter").finish_non_exhaustive()
    }
}
