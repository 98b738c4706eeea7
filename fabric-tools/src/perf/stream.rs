//! One-way traffic from the client, in windows. A window of sends is acknowledged once.

use std::collections::VecDeque;
use std::time::Instant;
use std::vec::Drain;
use std::{iter, mem};

use anyhow::{Result, ensure};
use selvedge::{Buffer, Completion, CompletionKind, Message, SharedBuffer};

use super::args::{Operation, StreamArgs};
use super::control::Role;
use super::session::{Lap, Route, Session, check_memory};
use super::{pattern, remote};

pub const WINDOW: u64 = 64;

pub fn run(
    session: &mut Session,
    op: Operation,
    args: &StreamArgs,
    size: usize,
    count: u64,
) -> Result<Lap> {
    let depth =
        args.rx_buffers.map_or(if size >= 64 << 10 { 2 } else { WINDOW as usize }, usize::from);
    let depth = depth.min(count as usize);
    check_memory(size.saturating_mul(depth.max(args.tx_buffers.map_or(0, usize::from))))?;
    match (session.control.role, op) {
        (Role::Client, Operation::Send) => send(session, args, size, count),
        (Role::Server, Operation::Send) => receive(session, size, count, depth, args.batch.get()),
        _ => remote::run(session, op, size, count, depth),
    }
}

fn source(session: &Session, size: usize) -> Result<Buffer> {
    let mut buffer = session.buffer(size)?;
    pattern::fill(&mut buffer, size as u64);
    Ok(buffer)
}

/// A window's worth of views of one buffer.
pub fn views(session: &Session, size: usize) -> Result<Vec<Buffer>> {
    let shared = SharedBuffer::new(source(session, size)?);
    Ok((0..WINDOW).map(|_| shared.view()).collect())
}

/// Gives the first failure. With `-c`, it checks what arrived.
#[inline]
pub fn check(entries: &[Completion], expected: Option<usize>) -> Result<()> {
    if let Some(error) = entries.iter().find_map(Completion::error) {
        return Err(error.clone().into());
    }
    let Some(size) = expected else { return Ok(()) };
    entries.iter().try_for_each(|entry| pattern::verify(entry.bytes(), size, size as u64))
}

/// The entries' buffers. Those that were checked are spoilt, so that no later check passes on their bytes.
#[inline]
pub fn reclaim(entries: &mut [Completion], were_checked: bool) -> impl Iterator<Item = Buffer> {
    entries.iter_mut().map(move |entry| {
        let mut buffer = entry.take_buffer().expect("a post's buffer comes back");
        if were_checked {
            buffer.fill(0);
        }
        buffer
    })
}

/// The client's side of a stream.
struct Sender<'a> {
    session: &'a mut Session,
    args: &'a StreamArgs,
    size: usize,
    count: u64,
    /// The buffers that no send has.
    free: Vec<Buffer>,
    batches: Vec<VecDeque<Message>>,
    /// The messages that have been posted, and those that are to go next.
    sent: u64,
    ready: usize,
}

impl Sender<'_> {
    /// How many will have been sent by the end of the next message's window.
    fn window_end(&self) -> u64 {
        self.count.min((self.sent + 1).next_multiple_of(WINDOW))
    }

    /// A window's last message says how many have been sent, and asks for the answer.
    fn data(&self) -> Option<u64> {
        Some(self.window_end()).filter(|end| self.sent + self.ready as u64 == *end)
    }

    /// Readies as much of the window as there are buffers for. A rewritten buffer goes alone.
    fn prepare(&mut self) {
        self.ready = self.free.len().min((self.window_end() - self.sent) as usize);
        if self.args.rewrite
            && let Some(buffer) = self.free[..self.ready].first_mut()
        {
            if self.session.check {
                pattern::fill(buffer, self.size as u64)
            } else {
                buffer.fill(self.sent as u8)
            }
            self.ready = 1;
        }
        let (batch, data) = (self.args.batch.get(), self.data());
        if batch > 1 {
            build(
                &mut self.batches,
                batch,
                self.session.route,
                self.free.drain(..self.ready),
                data,
            );
        }
    }

    fn post(&mut self) -> Result<()> {
        if self.args.batch.get() == 1 {
            let data = self.data();
            send_each(self.session, self.free.drain(..self.ready), data)?;
        }
        for messages in self.batches.iter_mut().take_while(|messages| !messages.is_empty()) {
            self.session.endpoint.send_batch(messages)?;
        }
        self.sent += mem::take(&mut self.ready) as u64;
        Ok(())
    }

    fn stream(&mut self) -> Result<()> {
        // Batches are built while the answer is on its way.
        let builds_ahead = self.args.batch.get() > 1 && !self.args.rewrite;
        let (buffers, mut ack, mut entries) =
            (self.free.len(), Some(Buffer::zeroed(0)), Vec::new());
        // So many may be sent before the next answer.
        let mut allowed = 0;
        while self.sent < self.count || self.free.len() < buffers || ack.is_none() {
            if self.sent == allowed
                && self.sent < self.count
                && let Some(buffer) = ack.take()
            {
                self.session.stopwatch.tick(self.sent);
                self.session.endpoint.recv(self.session.route.receive(buffer))?;
                allowed = self.window_end();
            }
            if self.ready == 0 && (self.sent < allowed || builds_ahead) {
                self.prepare();
            }
            if self.sent < allowed {
                self.post()?;
            }
            if self.sent < allowed && !self.free.is_empty() {
                continue;
            }
            if !self.session.wait(&mut entries)? {
                ensure!(!self.session.control.has_news()?, "the other side has gone");
                // The answer was lost, so the next window goes without it.
                if self.free.len() + self.ready == buffers && self.sent == allowed {
                    if self.sent == self.count {
                        break;
                    }
                    allowed = self.window_end();
                }
            }
            check(&entries, None)?;
            if let Some(at) = entries.iter().position(|entry| entry.kind() != CompletionKind::Send)
            {
                ack = entries.swap_remove(at).take_buffer();
            }
            self.free.extend(reclaim(&mut entries, false));
            entries.clear();
        }
        Ok(())
    }
}

fn send(session: &mut Session, args: &StreamArgs, size: usize, count: u64) -> Result<Lap> {
    let free = match args.tx_buffers {
        Some(buffers) => iter::repeat_with(|| source(session, size))
            .take(buffers.get())
            .collect::<Result<_>>()?,
        None => views(session, size)?,
    };
    let mut batches = Vec::new();
    batches.resize_with((WINDOW as usize).div_ceil(args.batch.get()), VecDeque::new);
    session.exchange(&())?;
    let start = Instant::now();
    Sender { session, args, size, count, free, batches, sent: 0, ready: 0 }.stream()?;
    session.stopwatch.tick(count);
    Ok(Lap { elapsed: start.elapsed(), lost: 0 })
}

/// The last message has `data`.
fn send_each(session: &Session, mut buffers: Drain<'_, Buffer>, data: Option<u64>) -> Result<()> {
    let (route, Some(last)) = (session.route, buffers.next_back()) else { return Ok(()) };
    buffers.try_for_each(|buffer| session.endpoint.send(route.message(Message::new(buffer))))?;
    Ok(session.endpoint.send(route.message(Message::new(last)).data(data))?)
}

/// Fills the first batches with `len` messages each. The last message has `data`.
fn build(
    batches: &mut [VecDeque<Message>],
    len: usize,
    route: Route,
    mut buffers: Drain<'_, Buffer>,
    data: Option<u64>,
) {
    let message = move |buffer| route.message(Message::new(buffer));
    let Some(last) = buffers.next_back() else { return };
    let full = buffers.len() / len;
    batches[..=full]
        .iter_mut()
        .for_each(|batch| batch.extend(buffers.by_ref().take(len).map(message)));
    batches[full].push_back(message(last).data(data));
}

fn receive(
    session: &mut Session,
    size: usize,
    count: u64,
    depth: usize,
    batch: usize,
) -> Result<Lap> {
    let buffers = iter::repeat_with(|| Ok(session.route.receive(session.buffer(size)?)));
    let mut receives = buffers.take(depth).collect::<Result<VecDeque<_>>>()?;
    let (mut posted, mut received, mut entries) = (depth as u64, 0, Vec::new());
    let (expected, route, mut is_over) = (session.check.then_some(size), session.route, false);
    session.endpoint.recv_batch(&mut receives)?;
    session.exchange(&())?;
    while !is_over {
        is_over = !session.wait(&mut entries)? && session.control.has_news()?;
        // Answering before reposting, as the peers' tools do, lets the next window start.
        if let Some(sent) = entries.iter().rev().find_map(Completion::data) {
            session.endpoint.inject(route.message(Message::borrowed(&[])))?;
            is_over |= sent == count && session.is_lossy;
        }
        received += entries.len() as u64;
        check(&entries, expected)?;
        entries.truncate((count - posted) as usize);
        posted += entries.len() as u64;
        let again = reclaim(&mut entries, session.check).map(move |buffer| route.receive(buffer));
        if batch == 1 {
            for receive in again {
                session.endpoint.recv(receive)?;
            }
        } else {
            receives.extend(again);
            session.endpoint.recv_batch(&mut receives)?;
        }
        entries.clear();
        is_over |= received == count;
    }
    Ok(Lap { lost: count - received, ..Lap::default() })
}
