//! Closes the endpoints of a runtime that is shutting down.

use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tokio::runtime::{Handle, Id};

/// The threads on which one runtime's endpoints wait for their posts. Its blocking pool takes no
/// more work by then, and one after another each might wait for a peer that is next in line.
///
/// Every endpoint's task holds this, so the last to be dropped waits for them all.
#[derive(Default)]
pub(super) struct Closers(Mutex<Vec<JoinHandle<()>>>);

impl Closers {
    pub fn of(runtime: &Handle) -> Arc<Self> {
        static ALL: Mutex<Vec<(Id, Weak<Closers>)>> = Mutex::new(Vec::new());
        let mut all = ALL.lock();
        all.retain(|(_, closers)| closers.strong_count() > 0);
        let known = all.iter().filter(|(id, _)| *id == runtime.id());
        known.filter_map(|(_, closers)| closers.upgrade()).next().unwrap_or_else(|| {
            let closers = Arc::default();
            all.push((runtime.id(), Arc::downgrade(&closers)));
            closers
        })
    }

    /// Runs `close` on a new thread, or here if there is none to be had.
    pub fn spawn(&self, close: Box<dyn FnOnce() + Send>) {
        let close = Arc::new(Mutex::new(Some(close)));
        let run = move || close.lock().take().into_iter().for_each(|close| close());
        match thread::Builder::new().name("selvedge-close".into()).spawn(run.clone()) {
            Ok(thread) => {
                let mut threads = self.0.lock();
                threads.retain(|other| !other.is_finished());
                threads.push(thread);
            }
            Err(_) => run(),
        }
    }
}

impl Drop for Closers {
    fn drop(&mut self) {
        // A panic there has been printed.
        self.0.get_mut().drain(..).for_each(|thread| drop(thread.join()));
    }
}
