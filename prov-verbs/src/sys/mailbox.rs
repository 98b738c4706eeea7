//! A device has one queue of asynchronous events, so whichever worker reads one passes it on to the others.

use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use selvedge_core::Result;
use selvedge_core::provider::{EventFd, Signal};

use super::{Device, Upset};

pub(crate) struct Mailbox {
    upsets: Mutex<Vec<Upset>>,
    /// Raised while there are any.
    signal: EventFd,
}

#[derive(Default)]
pub(crate) struct Mailboxes {
    all: Mutex<Vec<Weak<Mailbox>>>,
}

impl Mailboxes {
    pub fn open(&self) -> Result<Arc<Mailbox>> {
        let (mailbox, mut all) = (
            Arc::new(Mailbox { upsets: Mutex::default(), signal: EventFd::new()? }),
            self.all.lock(),
        );
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&mailbox));
        Ok(mailbox)
    }

    /// Each transport on the device has one.
    pub fn count(&self) -> usize {
        self.all.lock().iter().filter(|mailbox| mailbox.strong_count() > 0).count()
    }
}

impl Mailbox {
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }

    /// The events that this worker has yet to see.
    pub fn collect(&self, device: &Device) -> Vec<Upset> {
        while let Some(upset) = device.next_upset() {
            // Each worker finds this out for itself, and it never ends.
            if let Upset::Removed = upset {
                return vec![upset];
            }
            for mailbox in device.mailboxes.all.lock().iter().filter_map(Weak::upgrade) {
                let mut upsets = mailbox.upsets.lock();
                if upsets.is_empty() {
                    mailbox.signal.raise();
                }
                upsets.push(upset);
            }
        }
        let mut upsets = self.upsets.lock();
        if !upsets.is_empty() {
            self.signal.lower();
        }
        mem::take(&mut upsets)
    }
}
