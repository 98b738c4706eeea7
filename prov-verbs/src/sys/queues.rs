//! The device's completion queue.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;

use selvedge_core::provider::OsContext;
use selvedge_core::{Cause, CauseKind, Result};

use super::Device;
use super::abi::*;
use super::library::made;
use super::memlock::explain;

const STATUSES: [&str; IBV_WC_TM_RNDV_INCOMPLETE as usize + 1] = [
    "the work succeeded",
    "a message was longer than the buffer or the port allows",
    "the queue pair here met an inconsistent request",
    "the end-to-end context here met an inconsistent request",
    "a buffer here was not registered for the access",
    "the queue pair had already failed",
    "a memory window could not be bound",
    "the peer's answer made no sense",
    "a peer's write broke the rights of a buffer here",
    "the peer found the request invalid",
    "the peer refused the key, the range or the rights",
    "the peer could not carry the request out",
    "the peer did not answer, despite retries",
    "the peer had no receive posted, despite retries",
    "the reliable-datagram domain here did not match",
    "the peer found a reliable datagram invalid",
    "the peer aborted the operation",
    "the end-to-end context number was invalid",
    "the end-to-end context was in the wrong state",
    "the device failed",
    "the peer's answer did not come in time",
    "the device reported an error that it did not name",
    "the device's tag matching failed",
    "the device left a rendezvous unfinished",
];

impl WorkCompletion {
    #[inline]
    pub fn has_failed(&self) -> bool {
        self.status != 0
    }

    /// What went wrong with one that has failed.
    #[cold]
    pub fn cause(&self) -> Cause {
        let kind = match self.status {
            IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => CauseKind::Unreachable,
            IBV_WC_BAD_RESP_ERR | IBV_WC_RNR_RETRY_EXC_ERR => CauseKind::Faulty,
            _ => CauseKind::Other,
        };
        let text = STATUSES.get(self.status as usize);
        Cause::fixed(kind, text.unwrap_or(&"the device reported an unknown status"))
    }

    pub fn was_flushed(&self) -> bool {
        self.status == IBV_WC_WR_FLUSH_ERR
    }

    /// Whether the peer's device refused this request, and so carried out none after it.
    pub fn was_refused(&self) -> bool {
        self.status == IBV_WC_REM_ACCESS_ERR
    }
}

/// Completions that have been polled. Drivers set only the fields that apply, so the others keep older values.
#[derive(Default)]
pub(crate) struct Polled {
    all: Vec<WorkCompletion>,
    len: usize,
}

impl Polled {
    #[cold]
    fn grow(&mut self, more: usize) {
        self.all.resize(self.len + more, WorkCompletion::default());
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<&WorkCompletion> {
        self.all.get(index).filter(|_| index < self.len)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut WorkCompletion> {
        self.all.iter_mut().take(self.len)
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.len = 0;
    }
}

/// A completion queue with its channel.
pub(crate) struct Completions {
    pub device: Arc<Device>,
    pub capacity: usize,
    pub(super) queue: *mut c_void,
    channel: *mut CompChannel,
    poll_cq: Poll,
}

// SAFETY: as for `Device`.
unsafe impl Send for Completions {}
// SAFETY: as for `Device`.
unsafe impl Sync for Completions {}

impl Completions {
    pub fn new(device: &Arc<Device>, wanted: usize) -> Result<Arc<Self>> {
        let (action, capacity) =
            ("make a completion queue", wanted.min(device.limits.max_cqe as usize));
        // SAFETY: the context is open, and the channel outlives the queue.
        unsafe {
            let channel = made((device.call.ibv_create_comp_channel)(device.context)).os(action)?;
            let mut this = Self {
                device: device.clone(),
                capacity,
                queue: ptr::null_mut(),
                channel,
                poll_cq: (*device.context).poll_cq,
            };
            this.queue = made((device.call.ibv_create_cq)(
                device.context,
                capacity as i32,
                ptr::null_mut(),
                channel,
                0,
            ))
            .map_err(|error| {
                explain(format_args!("{action} of {capacity} entries on {}", device.name), &error)
            })?;
            rustix::io::ioctl_fionbio(this.fd(), true).os(action)?;
            Ok(Arc::new(this))
        }
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the fd is open as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel).fd) }
    }

    /// Adds up to `most` completions to `out`, and returns how many.
    #[inline(always)]
    pub fn poll(&self, out: &mut Polled, most: usize) -> usize {
        if out.all.len() < out.len + most {
            out.grow(most);
        }
        // SAFETY: the queue is alive, and there is room for so many.
        let count = unsafe {
            self.poll_cq
                .map_or(0, |poll| poll(self.queue, most as i32, out.all.as_mut_ptr().add(out.len)))
        };
        let count = usize::try_from(count).unwrap_or(0);
        out.len += count;
        count
    }

    /// Asks for the fd to become readable at the next completion.
    pub fn notify(&self) {
        // SAFETY: the queue is alive.
        unsafe { (*self.device.context).req_notify_cq.map(|notify| notify(self.queue, 0)) };
    }

    /// Clears the fd. Returns whether it had fired, which uses the request up.
    pub fn take_notices(&self) -> bool {
        let (mut queue, mut context, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the channel serves only this queue, and each event is acknowledged once.
        unsafe {
            while (self.device.call.ibv_get_cq_event)(self.channel, &mut queue, &mut context) == 0 {
                count += 1;
            }
            (self.device.call.ibv_ack_cq_events)(self.queue, count);
        }
        count > 0
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: its queue pairs hold it alive, so none is left.
        unsafe {
            if !self.queue.is_null() {
                (self.device.call.ibv_destroy_cq)(self.queue);
            }
            (self.device.call.ibv_destroy_comp_channel)(self.channel);
        }
    }
}
