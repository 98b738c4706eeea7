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

fn send(session: &mut Session, args: &StreamArgs, size: usize, count: u64) -> Result<Lap> {
    let mut free = match args.tx_buffers {
        Some(buffers) => iter::repeat_with(|| source(session, size))
            .take(buffers.get())
            .collect::<Result<_>>()?,
        None => views(session, size)?,
    };
    let (buffers, batch, mut ack) = (free.len(), args.batch.get(), Some(Buffer::zeroed(0)));
    let (mut entries, mut batches, route) = (Vec::new(), Vec::new(), session.route);
    batches.resize_with((WINDOW as usize).div_ceil(batch), VecDeque::new);
    session.exchange(&())?;
    let (start, mut sent, mut ready, mut end) = (Instant::now(), 0, 0, 0);
    while sent < count || free.len() < buffers || ack.is_none() {
        if sent == end
            && sent < count
            && let Some(buffer) = ack.take()
        {
            session.stopwatch.tick(sent);
            session.endpoint.recv(session.route.receive(buffer))?;
            end = count.min(sent + WINDOW);
        }
        // A window's last message says how many have been sent, and asks for the answer.
        let last = count.min((sent + 1).next_multiple_of(WINDOW));
        let data = |ready: usize| (sent + ready as u64 == last).then_some(last);
        // Batches are built while the answer is on its way. A rewritten buffer goes at once.
        if ready == 0 && (sent < end || batch > 1 && !args.rewrite) {
            ready = free.len().min((last - sent) as usize);
            if args.rewrite
                && let Some(buffer) = free[..ready].first_mut()
            {
                if session.check {
                    pattern::fill(buffer, size as u64)
                } else {
                    buffer.fill(sent as u8)
                }
                ready = 1;
            }
            if batch > 1 {
                build(&mut batches, batch, route, free.drain(..ready), data(ready));
            }
        }
        if sent < end {
            if batch == 1 {
                send_each(session, free.drain(..ready), data(ready))?;
            }
            for messages in batches.iter_mut().take_while(|messages| !messages.is_empty()) {
                session.endpoint.send_batch(messages)?;
            }
            sent += mem::take(&mut ready) as u64;
        }
        if sent < end && !free.is_empty() {
            continue;
        }
        if !session.wait(&mut entries)? {
            ensure!(!session.control.has_news()?, "the other side has gone");
            // The answer was lost, so the next window goes without it.
            if free.len() + ready == buffers && sent == end {
                if sent == count {
                    break;
                }
                end = count.min(sent + WINDOW);
            }
        }
        check(&entries, None)?;
        if let Some(at) = entries.iter().position(|entry| entry.kind() != CompletionKind::Send) {
            ack = entries.swap_remove(at).take_buffer();
        }
        free.extend(reclaim(&mut entries, false));
        entries.clear();
    }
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
