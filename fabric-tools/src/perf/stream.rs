//! One-way traffic from the client, in windows. A window of sends is acknowledged once.

use std::collections::VecDeque;
use std::iter;
use std::time::Instant;

use anyhow::{Result, ensure};
use selvedge::{Buffer, Completion, CompletionKind, Message, SharedBuffer};

use super::args::{Operation, StreamArgs};
use super::control::Role;
use super::session::{Lap, Session, check_memory};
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

/// The buffer of an entry that succeeded. With `-c`, what arrived is checked and then spoilt.
#[inline(always)]
pub fn reclaim(entry: &mut Completion, expected: Option<usize>) -> Result<Option<Buffer>> {
    if entry.error().is_none() && expected.is_none() {
        Ok(entry.take_buffer())
    } else {
        inspect(entry, expected)
    }
}

fn inspect(entry: &mut Completion, expected: Option<usize>) -> Result<Option<Buffer>> {
    entry.error().cloned().map_or(Ok(()), Err)?;
    let Some(size) = expected else { return Ok(entry.take_buffer()) };
    pattern::verify(entry.bytes(), size, size as u64)?;
    let mut buffer = entry.take_buffer();
    buffer.iter_mut().for_each(|buffer| buffer.fill(0));
    Ok(buffer)
}

fn send(session: &mut Session, args: &StreamArgs, size: usize, count: u64) -> Result<Lap> {
    let mut free = match args.tx_buffers {
        Some(buffers) => iter::repeat_with(|| source(session, size))
            .take(buffers.get())
            .collect::<Result<_>>()?,
        None => views(session, size)?,
    };
    let (buffers, batch, mut ack) = (free.len(), args.batch.get(), Some(Buffer::zeroed(0)));
    let (mut entries, mut messages) = (Vec::new(), VecDeque::new());
    session.exchange(&())?;
    let (start, mut sent, mut end) = (Instant::now(), 0, 0);
    while sent < count || free.len() < buffers || ack.is_none() {
        if sent == end
            && sent < count
            && let Some(buffer) = ack.take()
        {
            session.stopwatch.tick(sent);
            session.endpoint.recv(session.receive(buffer))?;
            end = count.min(sent + WINDOW);
        }
        // Each buffer goes as soon as it is rewritten.
        let posts =
            free.len().min((end - sent) as usize).min(if args.rewrite { 1 } else { usize::MAX });
        match (args.rewrite, session.check) {
            (false, _) => {}
            (true, false) => free[..posts].iter_mut().for_each(|buffer| buffer.fill(sent as u8)),
            (true, true) => {
                free[..posts].iter_mut().for_each(|buffer| pattern::fill(buffer, size as u64))
            }
        }
        // A window's last message says how many have been sent, and asks for the answer.
        let mut window = free.drain(..posts).map(|buffer| {
            sent += 1;
            session.addressed(Message::new(buffer)).data((sent == end).then_some(sent))
        });
        while window.len() > 0 {
            if batch == 1 {
                window.try_for_each(|message| session.endpoint.send(message))?;
            } else {
                messages.extend(window.by_ref().take(batch));
                session.endpoint.send_batch(&mut messages)?;
            }
        }
        drop(window);
        if sent < end && !free.is_empty() {
            continue;
        }
        if !session.wait(&mut entries)? {
            ensure!(!session.control.has_news()?, "the other side has gone");
            // The answer was lost, so the next window goes without it.
            if free.len() == buffers && sent == end {
                if sent == count {
                    break;
                }
                end = count.min(sent + WINDOW);
            }
        }
        for entry in &mut entries {
            match entry.kind() {
                CompletionKind::Send => free.extend(reclaim(entry, None)?),
                _ => ack = reclaim(entry, None)?,
            }
        }
        entries.clear();
    }
    session.stopwatch.tick(count);
    Ok(Lap { elapsed: start.elapsed(), lost: 0 })
}

fn receive(
    session: &mut Session,
    size: usize,
    count: u64,
    depth: usize,
    batch: usize,
) -> Result<Lap> {
    let buffers = iter::repeat_with(|| Ok(session.receive(session.buffer(size)?)));
    let mut receives = buffers.take(depth).collect::<Result<VecDeque<_>>>()?;
    let (mut posted, mut received, mut entries) = (depth as u64, 0, Vec::new());
    let (expected, mut is_over) = (session.check.then_some(size), false);
    session.endpoint.recv_batch(&mut receives)?;
    session.exchange(&())?;
    while !is_over {
        is_over = !session.wait(&mut entries)? && session.control.has_news()?;
        // Answering before reposting, as the peers' tools do, lets the next window start.
        for sent in entries.iter().filter_map(Completion::data) {
            session.endpoint.inject(session.addressed(Message::borrowed(&[])))?;
            is_over |= sent == count && session.is_lossy;
        }
        for entry in &mut entries {
            let Some(buffer) = reclaim(entry, expected)?.filter(|_| posted < count) else {
                continue;
            };
            posted += 1;
            if batch == 1 {
                session.endpoint.recv(session.receive(buffer))?;
            } else {
                receives.push_back(session.receive(buffer));
            }
        }
        if batch > 1 {
            session.endpoint.recv_batch(&mut receives)?;
        }
        received += entries.len() as u64;
        entries.clear();
        is_over |= received == count;
    }
    Ok(Lap { lost: count - received, ..Lap::default() })
}
