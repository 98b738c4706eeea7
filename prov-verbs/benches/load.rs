//! The traffic that `benches/verbs` counts.
//!
//! One thread plays both sides in turn, so the batches don't depend on who is faster. Each lap
//! prints its name and its number of messages, and ends in [`end_lap`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use selvedge_core::*;
use selvedge_verbs::{Verbs, VerbsUd};

struct Side {
    domain: Arc<dyn Domain>,
    queue: Arc<dyn CompletionQueue>,
    endpoint: Arc<dyn Endpoint>,
    peer: Option<PeerId>,
    entries: Vec<Completion>,
    batch: VecDeque<Message<Buffer>>,
    /// The buffers that no operation has.
    free: Vec<Buffer>,
    inbox: Option<Buffer>,
}

impl Side {
    fn open(provider: &dyn Provider) -> Result<Self> {
        let domain = provider.open(&provider.offers()?[0], &DomainOptions::new())?;
        let queue = domain.completion_queue(1024)?;
        let endpoint = domain.endpoint(EndpointOptions::new(&queue))?;
        let (peer, entries, batch, free) = Default::default();
        Ok(Self {
            inbox: Some(domain.alloc(8)?),
            domain,
            queue,
            endpoint,
            peer,
            entries,
            batch,
            free,
        })
    }

    fn stock(&mut self, count: usize, len: usize) -> Result<()> {
        self.free = (0..count).map(|_| self.domain.alloc(len)).collect::<Result<_>>()?;
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        for buffer in self.free.drain(..) {
            self.endpoint.recv(Receive::new(buffer))?;
        }
        Ok(())
    }

    fn send(&mut self, batch: usize) -> Result<()> {
        for buffer in self.free.drain(..) {
            let message = Message::new(buffer).to(self.peer);
            if batch == 1 {
                self.endpoint.send(message)?;
                continue;
            }
            self.batch.push_back(message);
            if self.batch.len() == batch {
                self.endpoint.send_batch(&mut self.batch)?;
            }
        }
        Ok(())
    }

    /// Reads once, and returns how many buffers are free.
    fn read(&mut self) -> Result<usize> {
        self.queue.read(&mut self.entries, 128)?;
        for entry in &mut self.entries {
            entry.error().cloned().map_or(Ok(()), Err)?;
            self.free.extend(entry.take_buffer());
        }
        self.entries.clear();
        Ok(self.free.len())
    }
}

/// The same calls as in the count for shared memory.
#[inline(always)]
fn ping(from: &mut Side, to: &mut Side) -> Result<()> {
    to.endpoint.recv(Receive::new(to.inbox.take().expect("it came back")))?;
    from.endpoint.inject(Message::borrowed(&[0; 8]).to(from.peer))?;
    while to.queue.read(&mut to.entries, 1)? == 0 {}
    assert!(to.entries[0].error().is_none());
    to.inbox = to.entries[0].take_buffer();
    to.entries.clear();
    Ok(())
}

/// Moves all the sender's buffers. `pause` follows each turn that did not finish.
fn window(from: &mut Side, to: &mut Side, batch: usize, pause: impl Fn()) -> Result<()> {
    let count = from.free.len();
    to.receive()?;
    from.send(batch)?;
    while to.read()? + from.read()? < 2 * count {
        pause();
    }
    Ok(())
}

/// Callgrind writes its counts out on entry.
#[inline(never)]
fn end_lap(name: &str, messages: usize) {
    println!("{name}\t{messages}");
}

/// A lap to warm up, a short one and a long one. Each `round` moves `messages`.
fn laps(
    name: &str,
    rounds: usize,
    messages: usize,
    mut round: impl FnMut() -> Result<()>,
) -> Result<()> {
    for rounds in [rounds, rounds, 4 * rounds] {
        (0..rounds).try_for_each(|_| round())?;
        end_lap(name, rounds * messages);
    }
    Ok(())
}

fn run(provider: &dyn Provider) -> Result<()> {
    let (a, b) = (&mut Side::open(provider)?, &mut Side::open(provider)?);
    a.peer = Some(a.endpoint.peers().insert(b.endpoint.address())?);
    b.peer = Some(b.endpoint.peers().insert(a.endpoint.address())?);
    let name = |work| format!("{}\t{work}", provider.name());

    // The first large message opens every queue pair, for which the kernel needs the CPU.
    a.stock(1, 1 << 16).and(b.stock(1, 1 << 16))?;
    window(a, b, 1, || std::thread::sleep(Duration::from_millis(10)))?;
    laps(&name("idle"), 500, 1, || a.queue.read(&mut a.entries, 1).map(drop))?;

    laps(&name("8 B ping-pong"), 64, 2, || ping(a, b).and_then(|()| ping(b, a)))?;
    for (work, len, count, batch, rounds) in [
        ("8 B stream", 8, 64, 1, 4),
        ("8 B stream, batches of 16", 8, 64, 16, 4),
        ("4 KiB stream", 4 << 10, 32, 1, 4),
        // Enough for whole batches of receives.
        ("1 MiB from the pool", 1 << 20, 1, 1, 16),
    ] {
        a.stock(count, len).and(b.stock(count, len))?;
        laps(&name(work), rounds, count, || window(a, b, batch, || ()))?;
    }
    Ok(())
}

fn main() -> Result<()> {
    run(&Verbs::new())?;
    run(&VerbsUd::new())
}
