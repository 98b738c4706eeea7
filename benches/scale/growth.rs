//! Does `count` units of one kind of work, and prints the processor's seconds and the KiB by which
//! the peak of resident memory rose. One thread plays every part, so no time is spent spinning.
//!
//! Several `copies` share nothing and take turns, unit by unit. Ten copies of a load then press on
//! the caches as one load of ten times the size does.

use std::collections::{HashMap, VecDeque};
use std::fs;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::time::{ClockId, clock_gettime};
use selvedge::{
    Access, Buffer, Completion, Endpoint, EndpointOptions, Memory, Message, PeerId, Receive,
    Region, SharedBuffer,
};

use crate::Node;

/// Messages, or operations, for each peer.
const EACH: u64 = 20;
/// Too long to leave before it has matched.
const LARGE: usize = 20_000;
/// About what a waiting receive takes.
const CONTROL_BYTES: usize = 256;

type Step = fn(&mut Stage, u64) -> Result<()>;

/// Which units a step is taken for.
enum Pass {
    Once(Step),
    InOrder(Step),
    /// In no order that a queue's head would serve.
    Shuffled(Step),
}

fn passes(work: &str) -> Result<Vec<Pass>> {
    use Pass::{InOrder, Once, Shuffled};
    Ok(match work {
        "receives" => {
            vec![
                InOrder(Stage::post),
                Once(Stage::join),
                Shuffled(Stage::send),
                InOrder(Stage::reap),
            ]
        }
        "unexpected" => {
            vec![
                Once(Stage::join),
                InOrder(Stage::send),
                Shuffled(Stage::post),
                InOrder(Stage::reap),
            ]
        }
        "cancelled-receives" => {
            vec![InOrder(Stage::post), Shuffled(Stage::cancel), InOrder(Stage::reap)]
        }
        "cancelled-sends" => vec![
            Once(Stage::stall),
            InOrder(Stage::queue),
            Shuffled(Stage::cancel),
            InOrder(Stage::reap),
        ],
        "regions" => vec![InOrder(Stage::register), InOrder(Stage::deregister)],
        "endpoints" => vec![InOrder(Stage::join), InOrder(Stage::register)],
        "strangers" => vec![InOrder(Stage::join), InOrder(Stage::call), InOrder(Stage::welcome)],
        "deaths" => vec![InOrder(Stage::join), InOrder(Stage::engage), InOrder(Stage::leave)],
        "control" => vec![InOrder(Stage::store), Shuffled(Stage::discard)],
        _ => bail!("no work is called {work}"),
    })
}

pub fn measure(work: &str, count: u64, copies: usize) -> Result<()> {
    let mut stages = (0..copies).map(|_| Stage::new()).collect::<Result<Vec<_>>>()?;
    let (seconds, peak) = usage()?;
    for pass in passes(work)? {
        let (step, turns, stride) = match pass {
            Pass::Once(step) => (step, 1, 1),
            Pass::InOrder(step) => (step, count, 1),
            Pass::Shuffled(step) => (step, count, 7919),
        };
        for unit in (0..turns).map(|turn| turn * stride % count) {
            stages.iter_mut().try_for_each(|stage| step(stage, unit))?;
        }
    }
    let after = usage()?;
    println!("{} {}", after.0 - seconds, after.1 - peak);
    // A drop would wait for a stalled send.
    stages.iter().for_each(|stage| drop(stage.server.endpoint.close(Duration::ZERO)));
    Ok(())
}

fn usage() -> Result<(f64, u64)> {
    let (time, status) =
        (clock_gettime(ClockId::ProcessCPUTime), fs::read_to_string("/proc/self/status")?);
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok((time.tv_sec as f64 + time.tv_nsec as f64 / 1e9, peak.context("no VmHWM")?.parse()?))
}

struct Client {
    endpoint: Arc<dyn Endpoint>,
    to_server: PeerId,
}

struct Stage {
    server: Node,
    /// The clients' domain and queue.
    town: Node,
    clients: HashMap<u64, Client>,
    /// Entries that the server has read, and that no step has yet expected.
    unclaimed: u64,
    entries: Vec<Completion>,
    stalled: Option<PeerId>,
    payload: SharedBuffer,
    memory: Memory,
    regions: VecDeque<Region>,
    table: HashMap<u64, Vec<u8>>,
}

impl Stage {
    fn new() -> Result<Self> {
        let (clients, unclaimed, entries, stalled, regions, table) = Default::default();
        Ok(Self {
            server: Node::open()?,
            town: Node::open()?,
            payload: SharedBuffer::new(vec![0; LARGE]),
            memory: Memory::new(4096)?,
            clients,
            unclaimed,
            entries,
            stalled,
            regions,
            table,
        })
    }

    /// Drives both sides once.
    fn turn(&mut self) -> Result<()> {
        self.town.queue.read(&mut self.entries, 64)?;
        self.unclaimed += self.server.queue.read(&mut self.entries, 64)? as u64;
        self.entries.clear();
        Ok(())
    }

    fn expect(&mut self, entries: u64) -> Result<()> {
        while self.unclaimed < entries {
            self.turn()?;
        }
        self.unclaimed -= entries;
        Ok(())
    }

    fn reap(&mut self, _: u64) -> Result<()> {
        self.expect(1)
    }

    fn join(&mut self, client: u64) -> Result<()> {
        let endpoint = self.town.domain.endpoint(EndpointOptions::new(&self.town.queue))?;
        let to_server = endpoint.peers().insert(self.server.endpoint.address())?;
        self.clients.insert(client, Client { endpoint, to_server });
        Ok(())
    }

    fn send_from(&mut self, client: u64, tag: u64) -> Result<()> {
        let Client { endpoint, to_server } = &self.clients[&client];
        endpoint.inject(Message::borrowed(&[0; 8]).to(*to_server).tag(tag))?;
        self.turn()
    }

    fn send(&mut self, tag: u64) -> Result<()> {
        self.send_from(0, tag)
    }

    fn post_for(&self, source: Option<PeerId>, tag: u64) -> Result<()> {
        let receive = Receive::new(Buffer::zeroed(8)).from(source).tag(tag).context(tag);
        Ok(self.server.endpoint.recv(receive)?)
    }

    fn post(&mut self, tag: u64) -> Result<()> {
        self.post_for(None, tag)
    }

    fn cancel(&mut self, context: u64) -> Result<()> {
        ensure!(self.server.endpoint.cancel(context)?, "nothing had context {context}");
        Ok(())
    }

    /// Sends a large message to a peer that never receives it.
    fn stall(&mut self, _: u64) -> Result<()> {
        let sender = &self.server.endpoint;
        self.stalled = Some(sender.peers().insert(self.town.endpoint.address())?);
        Ok(sender.send(Message::new(self.payload.view()).to(self.stalled).context(u64::MAX))?)
    }

    fn queue(&mut self, context: u64) -> Result<()> {
        let message = Message::new(Buffer::zeroed(8)).to(self.stalled).context(context);
        Ok(self.server.endpoint.send(message.fence())?)
    }

    fn register(&mut self, _: u64) -> Result<()> {
        self.regions.push_back(self.town.domain.register(self.memory.clone(), Access::READ)?);
        Ok(())
    }

    fn deregister(&mut self, _: u64) -> Result<()> {
        self.regions.pop_front().map(drop).context("a region is missing")
    }

    /// A client sends before the server knows it.
    fn call(&mut self, client: u64) -> Result<()> {
        (0..EACH).try_for_each(|tag| self.send_from(client, tag))
    }

    /// The server learns of a client, and posts receives for it.
    fn attend(&mut self, client: u64) -> Result<PeerId> {
        let peer = self.server.endpoint.peers().insert(self.clients[&client].endpoint.address())?;
        (0..EACH).try_for_each(|tag| self.post_for(Some(peer), tag))?;
        Ok(peer)
    }

    fn welcome(&mut self, client: u64) -> Result<()> {
        self.attend(client)?;
        self.expect(EACH)
    }

    /// Leaves sends and receives waiting on a client.
    fn engage(&mut self, client: u64) -> Result<()> {
        let peer = self.attend(client)?;
        for _ in 0..EACH {
            self.server.endpoint.send(Message::new(self.payload.view()).to(peer))?;
        }
        self.turn()
    }

    fn leave(&mut self, client: u64) -> Result<()> {
        self.clients.remove(&client);
        // A caller that only polls hears of a death at the clock's next tick, and would spin till then.
        self.unclaimed += self.server.queue.wait(&mut self.entries, 64, None)? as u64;
        self.expect(2 * EACH)
    }

    /// With `discard`, shows what the caches alone make of a load.
    fn store(&mut self, key: u64) -> Result<()> {
        self.table.insert(key, vec![1; CONTROL_BYTES]);
        Ok(())
    }

    fn discard(&mut self, key: u64) -> Result<()> {
        self.table.remove(&key).map(drop).context("a key is missing")
    }
}
