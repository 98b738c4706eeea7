//! Writes, reads and atomics on the other side's memory.

use std::iter;
use std::time::Instant;

use anyhow::{Result, ensure};
use selvedge::{Access, Atomic, AtomicOp, Buffer, Memory, Message, Rma, Token};

use super::args::Operation;
use super::control::Role;
use super::pattern;
use super::session::{Lap, Session};
use super::stream::{WINDOW, check, reclaim, views};

/// While it watches its memory, a side reads its queue once in so many looks, which moves frames where there are any.
const LOOKS_PER_READ: usize = 16;
/// It asks once in so many reads whether the other side is still there.
const READS_PER_CHECK: usize = 1 << 16;

/// The client's accesses to the server's memory. Up to `depth` reads or atomics, or a window of writes, are under way at once.
pub fn run(
    session: &mut Session,
    op: Operation,
    size: usize,
    count: u64,
    depth: usize,
) -> Result<Lap> {
    if session.control.role == Role::Client {
        access(session, op, size, count, depth)
    } else {
        expose(session, op, size, count)
    }
}

/// Trades tokens. Then a message each way makes the link, so that it is not timed.
fn meet(session: &mut Session, own: Token) -> Result<Token> {
    let (theirs, mut entries) =
        (Token::from_bytes(&session.exchange(&own.to_bytes())?)?, Vec::new());
    session.endpoint.recv(session.route.receive(Buffer::zeroed(0)))?;
    session.endpoint.inject(session.route.message(Message::borrowed(&[])))?;
    session.wait(&mut entries)?;
    check(&entries, None)?;
    session.exchange(&())?;
    Ok(theirs)
}

fn access(
    session: &mut Session,
    op: Operation,
    size: usize,
    count: u64,
    depth: usize,
) -> Result<Lap> {
    let mut free = match op {
        Operation::Write => views(session, size)?,
        _ => iter::repeat_with(|| session.buffer(size)).take(depth).collect::<Result<_>>()?,
    };
    let (remote, ones) = (
        meet(session, Token::from_key(0))?.at(0),
        vec![1u64; size / 8 * usize::from(op == Operation::Atomic)],
    );
    let (expected, mut entries) =
        ((session.check && op == Operation::Read).then_some(size), Vec::new());
    let (start, mut posted, mut done) = (Instant::now(), 0, 0);
    // One at a time, and on one word, an atomic may need no post.
    let is_lone_word = op == Operation::Atomic && depth == 1 && size == 8;
    while done < count {
        session.stopwatch.tick(done);
        if is_lone_word
            && session
                .endpoint
                .try_atomic(session.route.peer, remote, AtomicOp::Sum, 1u64)
                .is_some()
        {
            (posted, done) = (posted + 1, done + 1);
            continue;
        }
        let end = count.min((done / WINDOW + 1) * WINDOW);
        while posted < end
            && let Some(buffer) = free.pop()
        {
            match op {
                Operation::Read => {
                    session.endpoint.read(Rma::new(buffer, remote).to(session.route.peer))?
                }
                Operation::Atomic => session.endpoint.atomic(
                    Atomic::new(AtomicOp::Sum, &ones, remote).fetch(buffer).to(session.route.peer),
                )?,
                _ => session.endpoint.write(Rma::new(buffer, remote).to(session.route.peer))?,
            }
            posted += 1;
        }
        session.wait(&mut entries)?;
        check(&entries, expected)?;
        free.extend(reclaim(&mut entries, expected.is_some()));
        done += entries.len() as u64;
        entries.clear();
    }
    session.stopwatch.tick(count);
    let elapsed = start.elapsed();
    session.endpoint.inject(session.route.message(Message::borrowed(&[])))?;
    Ok(Lap { elapsed, lost: 0 })
}

/// Serves a region until the client says that it has finished.
fn expose(session: &mut Session, op: Operation, size: usize, count: u64) -> Result<Lap> {
    let region = session.domain.register(Memory::new(size)?, Access::all())?;
    let (mut bytes, mut entries) = (vec![0; size], Vec::new());
    if op != Operation::Atomic {
        pattern::fill(&mut bytes, size as u64 + u64::from(op == Operation::Write));
    }
    region.copy_in(0, &bytes)?;
    meet(session, region.token())?;
    session.endpoint.recv(session.route.receive(Buffer::zeroed(0)))?;
    session.wait(&mut entries)?;
    check(&entries, None)?;
    if session.check {
        region.copy_out(0, &mut bytes)?;
        if op == Operation::Atomic {
            ensure!(
                bytes.chunks(8).all(|word| word == count.to_ne_bytes()),
                "{count} additions left another sum"
            );
        } else {
            pattern::verify(&bytes, size, size as u64)?;
        }
    }
    Ok(Lap::default())
}

/// Round trips in which each side writes to the other's memory, and watches the last byte of its own.
pub fn trade_writes(session: &mut Session, size: usize, count: u64) -> Result<Lap> {
    let (last, is_client) = (size.max(1) - 1, session.control.role == Role::Client);
    let region = session.domain.register(Memory::new(last + 1)?, Access::WRITE)?;
    let (mut outgoing, mut entries) = (session.buffer(last + 1)?, Vec::new());
    pattern::fill(&mut outgoing[..last], size as u64);
    let remote = meet(session, region.token())?.at(0);
    let await_mark = |session: &mut Session, mark: u8| -> Result<()> {
        for reads in 1.. {
            if (0..LOOKS_PER_READ).any(|_| region.load(last).is_ok_and(|found: u8| found == mark)) {
                break;
            }
            session.progress()?;
            // One that has finished has news too, but its write has landed by then.
            ensure!(
                reads % READS_PER_CHECK > 0
                    || !session.control.has_news()?
                    || region.load(last) == Ok(mark),
                "the other side has gone"
            );
        }
        Ok(())
    };
    let start = Instant::now();
    for (round, mark) in (0..count).map(|round| (round, (round + 1) as u8)) {
        if !is_client {
            await_mark(session, mark)?;
        }
        outgoing[last] = mark;
        session.endpoint.write(Rma::new(outgoing, remote).to(session.route.peer))?;
        session.wait(&mut entries)?;
        check(&entries, None)?;
        outgoing = reclaim(&mut entries, false).next().expect("the write has completed");
        entries.clear();
        if is_client {
            session.stopwatch.tick(round);
            await_mark(session, mark)?;
        }
    }
    session.stopwatch.tick(count);
    let elapsed = start.elapsed();
    // The other side's last write has to complete before the region closes.
    session.exchange(&())?;
    if session.check {
        let mut bytes = vec![0; last];
        region.copy_out(0, &mut bytes)?;
        pattern::verify(&bytes, last, size as u64)?;
    }
    Ok(Lap { elapsed, lost: 0 })
}
