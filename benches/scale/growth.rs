//! Does `count` units of one kind of work, and prints the processor's seconds and the KiB by which
//! the peak of resident memory rose. One thread plays every part, so no time is spent spinning.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rustix::time::{ClockId, clock_gettime};
use selvedge::{Access, Buffer, Endpoint, EndpointOptions, Memory, Message, PeerId, Receive};

use crate::Node;

/// Messages, or operations, for each peer.
const EACH: u64 = 20;
/// Too long to leave before it has matched.
const LARGE: usize = 20_000;
/// About what a waiting receive takes.
const CONTROL_BYTES: usize = 256;

struct Stage {
    server: Node,
    clients: Node,
}

struct Client {
    endpoint: Arc<dyn Endpoint>,
    to_server: PeerId,
}

pub fn measure(work: &str, count: u64) -> Result<()> {
    let stage = Stage { server: Node::open()?, clients: Node::open()? };
    let (seconds, peak) = usage()?;
    match work {
        "receives" => stage.receives(count),
        "unexpected" => stage.unexpected(count),
        "cancelled-receives" => stage.cancelled_receives(count),
        "cancelled-sends" => stage.cancelled_sends(count),
        "regions" => stage.regions(count),
        "strangers" => stage.strangers(count),
        "deaths" => stage.deaths(count),
        "control" => control(count),
        _ => bail!("no work is called {work}"),
    }?;
    let after = usage()?;
    println!("{} {}", after.0 - seconds, after.1 - peak);
    Ok(())
}

fn usage() -> Result<(f64, u64)> {
    let (time, status) =
        (clock_gettime(ClockId::ProcessCPUTime), fs::read_to_string("/proc/self/status")?);
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    Ok((time.tv_sec as f64 + time.tv_nsec as f64 / 1e9, peak.context("no VmHWM")?.parse()?))
}

/// Every number below `count`, in no order that a queue's head would serve.
fn shuffled(count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(move |turn| turn * 7919 % count)
}

/// What the caches alone make of a load that is ten times as large.
fn control(count: u64) -> Result<()> {
    let mut table = HashMap::new();
    (0..count).for_each(|key| drop(table.insert(key, vec![1u8; CONTROL_BYTES])));
    shuffled(count).try_for_each(|key| table.remove(&key).map(drop).context("a key is missing"))
}

impl Stage {
    fn client(&self) -> Result<Client> {
        let endpoint = self.clients.domain.endpoint(EndpointOptions::new(&self.clients.queue))?;
        Ok(Client { to_server: endpoint.peers().insert(self.server.endpoint.address())?, endpoint })
    }

    /// Drives both sides once, and returns how many entries the server got.
    fn turn(&self) -> Result<u64> {
        self.clients.queue.read(&mut Vec::new(), usize::MAX)?;
        Ok(self.server.queue.read(&mut Vec::new(), usize::MAX)? as u64)
    }

    fn expect(&self, mut entries: u64) -> Result<()> {
        while entries > 0 {
            entries -= self.turn()?;
        }
        Ok(())
    }

    /// Sends a message with each tag, and returns how many entries the server got meanwhile.
    fn send(&self, client: &Client, tags: impl Iterator<Item = u64>) -> Result<u64> {
        let send = |tag| {
            client.endpoint.inject(Message::borrowed(&[0; 8]).to(client.to_server).tag(tag))?;
            self.turn()
        };
        tags.map(send).sum()
    }

    fn post(&self, mut tags: impl Iterator<Item = u64>, source: Option<PeerId>) -> Result<()> {
        let receive = |tag| Receive::new(Buffer::zeroed(8)).from(source).tag(tag).context(tag);
        Ok(tags.try_for_each(|tag| self.server.endpoint.recv(receive(tag)))?)
    }

    fn cancel(&self, count: u64) -> Result<()> {
        for context in shuffled(count) {
            ensure!(self.server.endpoint.cancel(context)?, "nothing had context {context}");
        }
        self.expect(count)
    }

    fn receives(&self, count: u64) -> Result<()> {
        self.post(0..count, None)?;
        let client = self.client()?;
        self.expect(count - self.send(&client, shuffled(count))?)
    }

    fn unexpected(&self, count: u64) -> Result<()> {
        let client = self.client()?;
        self.send(&client, 0..count)?;
        self.post(shuffled(count), None)?;
        self.expect(count)
    }

    fn cancelled_receives(&self, count: u64) -> Result<()> {
        self.post(0..count, None)?;
        self.cancel(count)
    }

    /// They wait behind a fence, for a peer that makes no call.
    fn cancelled_sends(&self, count: u64) -> Result<()> {
        let sender = &self.server.endpoint;
        let peer = sender.peers().insert(self.clients.endpoint.address())?;
        sender.send(Message::new(Buffer::zeroed(LARGE)).to(peer).context(count))?;
        for context in 0..count {
            sender.send(Message::new(Buffer::zeroed(8)).to(peer).context(context).fence())?;
        }
        self.cancel(count)
    }

    fn regions(&self, count: u64) -> Result<()> {
        let memory = Memory::new(4096)?;
        let register = |_| self.server.domain.register(memory.clone(), Access::READ);
        Ok((0..count).map(register).collect::<selvedge::Result<Vec<_>>>().map(drop)?)
    }

    /// Peers send before the server knows them. It then learns of each, and takes its messages.
    fn strangers(&self, count: u64) -> Result<()> {
        let clients = (0..count).map(|_| self.client()).collect::<Result<Vec<_>>>()?;
        clients.iter().try_for_each(|client| self.send(client, 0..EACH).map(drop))?;
        for client in &clients {
            self.post(
                0..EACH,
                Some(self.server.endpoint.peers().insert(client.endpoint.address())?),
            )?;
            self.expect(EACH)?;
        }
        Ok(())
    }

    /// Peers leave one by one, with sends and receives waiting on each.
    fn deaths(&self, count: u64) -> Result<()> {
        let clients = (0..count).map(|_| self.client()).collect::<Result<Vec<_>>>()?;
        let payload = selvedge::SharedBuffer::new(vec![0; LARGE]);
        for client in &clients {
            let peer = self.server.endpoint.peers().insert(client.endpoint.address())?;
            self.post(0..EACH, Some(peer))?;
            (0..EACH).try_for_each(|_| {
                self.server.endpoint.send(Message::new(payload.view()).to(peer))
            })?;
            self.turn()?;
        }
        clients.into_iter().try_for_each(|client| {
            drop(client);
            self.expect(2 * EACH)
        })
    }
}
