//! A connection's bytes. They go through the socket, and are counted so as to fill up where a
//! driver's queue does: a program that relies on more room should stall here too.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::event::{PollFlags, Timespec};
use rustix::io::{Errno, Result, ioctl_fionread};
use rustix::net::{self, RecvFlags, SendFlags};
use rustix::thread::futex;

use super::endpoint::Endpoint;
use super::socket;
use crate::Ready;
use crate::backend::{Patience, poll};

const CAPACITY: u32 = 4095;
/// Room shows on no fd, so a wait for it looks at the socket this often.
const LOOK_AGAIN: Duration = Duration::from_millis(2);

/// Repeats `step` until `len` bytes have moved, or once if it may not block. Like a driver, it
/// reports an error only if none have.
fn move_bytes(
    len: usize,
    patience: Patience,
    mut step: impl FnMut(usize) -> Result<usize>,
    wait: impl Fn() -> Result<()>,
) -> Result<usize> {
    let mut done = 0;
    while done < len {
        let outcome = match step(done) {
            Ok(0) if patience == Patience::Try => break,
            Ok(0) => wait(),
            moved => moved.map(|moved| done += moved),
        };
        match outcome {
            Err(errno) if done == 0 => return Err(errno),
            Err(_) => break,
            Ok(()) => {}
        }
    }
    Ok(done)
}

/// Returns the count before. It stops at 0, since a plain `write` on the fd is never counted.
fn lower(queued: &AtomicU32, count: usize) -> u32 {
    queued.update(SeqCst, SeqCst, |before| before.saturating_sub(count as u32))
}

impl Endpoint {
    pub fn send_bytes(&self, bytes: &[u8], patience: Patience) -> Result<usize> {
        let step = |done| self.send_some(&bytes[done..]);
        let send = || move_bytes(bytes.len(), patience, step, || self.await_room());
        self.ours.ledger.sending.take(patience, send)
    }

    fn send_some(&self, bytes: &[u8]) -> Result<usize> {
        let queued = &self.ours.ledger.queued;
        let share = |before: u32| bytes.len().min(CAPACITY.saturating_sub(before) as usize);
        let reserve = |before| (before <= CAPACITY).then(|| before + share(before) as u32);
        let reserved = share(queued.try_update(SeqCst, SeqCst, reserve).map_err(|_| Errno::PROTO)?);
        let sent = match net::send(&self.socket, &bytes[..reserved], SendFlags::NOSIGNAL) {
            Err(Errno::AGAIN) => Ok(0),
            Err(Errno::PIPE) => Err(Errno::CONNRESET),
            sent => sent,
        };
        lower(queued, reserved - sent.unwrap_or(0));
        sent
    }

    fn await_room(&self) -> Result<()> {
        let (queued, timeout) = (&self.ours.ledger.queued, Timespec::try_from(LOOK_AGAIN).ok());
        let seen = queued.load(SeqCst);
        if seen < CAPACITY {
            // The socket is full of tiny sends, or room has just come.
            return poll(self.as_fd(), PollFlags::OUT, Some(LOOK_AGAIN)).map(drop);
        }
        match futex::wait(queued, futex::Flags::empty(), seen, timeout.as_ref()) {
            Err(Errno::AGAIN | Errno::TIMEDOUT) => Ok(()),
            woken => woken,
        }
    }

    pub fn recv_bytes(&self, room: &mut [u8], patience: Patience) -> Result<usize> {
        let wait = || poll(self.as_fd(), PollFlags::IN, None).map(drop);
        self.ours.ledger.receiving.take(patience, || {
            move_bytes(room.len(), patience, |done| self.recv_some(&mut room[done..]), wait)
        })
    }

    fn recv_some(&self, room: &mut [u8]) -> Result<usize> {
        let count = match net::recv(&self.socket, room, RecvFlags::empty()) {
            Err(Errno::AGAIN) => return Ok(0),
            Ok((0, _)) => return Err(Errno::CONNRESET),
            received => received?.0,
        };
        let queued = &self.theirs.ledger.queued;
        if lower(queued, count) >= CAPACITY {
            futex::wake(queued, futex::Flags::empty(), i32::MAX as u32)?;
        }
        Ok(count)
    }

    fn has_room(&self) -> Result<bool> {
        Ok(self.ours.ledger.queued.load(SeqCst) < CAPACITY && socket::has_room(self.as_fd())?)
    }

    pub fn poll_stream(&self, wanted: Ready, timeout: Option<Duration>) -> Result<Ready> {
        let start = Instant::now();
        loop {
            let can_send = wanted.contains(Ready::SEND) && self.has_room()?;
            let mut events = PollFlags::empty();
            events.set(PollFlags::IN, wanted.contains(Ready::RECV));
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            let until_next_look = if can_send { Duration::ZERO } else { LOOK_AGAIN };
            let nap = left
                .into_iter()
                .chain(wanted.contains(Ready::SEND).then_some(until_next_look))
                .min();
            let (shown, mut ready) = (poll(self.as_fd(), events, nap)?, Ready::empty());
            let has_hung_up = shown.contains(PollFlags::HUP);
            ready.set(Ready::HUNG_UP, has_hung_up);
            ready.set(Ready::SEND, can_send && !has_hung_up);
            // A socket shows its end as input.
            ready.set(Ready::RECV, shown.contains(PollFlags::IN) && ioctl_fionread(self)? > 0);
            if !ready.is_empty() || nap == left && shown.is_empty() {
                return Ok(ready);
            }
        }
    }

    pub fn check_connected(&self) -> Result<()> {
        let look = || poll(self.as_fd(), PollFlags::empty(), Some(Duration::ZERO));
        let has_hung_up = rustix::io::retry_on_intr(look)?.contains(PollFlags::HUP);
        if has_hung_up { Err(Errno::CONNRESET) } else { Ok(()) }
    }
}
