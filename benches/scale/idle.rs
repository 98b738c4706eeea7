//! Latency with one peer while others are connected and silent, and the memory that those take.

use std::io::{self, Read};
use std::process::{Child, Command, Stdio};
use std::time::Instant;
use std::{env, fs};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};
use selvedge::{Address, Buffer, Completion, EndpointOptions, Message, PeerId, Receive};

use crate::Node;

const ROUNDS: u32 = 100_000;
const WARM_UP: u32 = 20_000;

fn start(args: &[&str]) -> Result<Child> {
    Ok(Command::new(env::current_exe()?).args(args).stdin(Stdio::piped()).spawn()?)
}

fn pin(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}

fn resident_kib() -> Result<f64> {
    let text = fs::read_to_string("/proc/self/smaps_rollup")?;
    let mut words = text.split_whitespace().skip_while(|word| *word != "Rss:");
    Ok(words.nth(1).context("no Rss")?.parse()?)
}

struct Player {
    node: Node,
    buffer: Option<Buffer>,
    entries: Vec<Completion>,
}

impl Player {
    fn new() -> Result<Self> {
        Ok(Self { node: Node::open()?, buffer: Some(Buffer::zeroed(8)), entries: Vec::new() })
    }

    fn send(&self, peer: PeerId) -> Result<()> {
        Ok(self.node.endpoint.inject(Message::borrowed(&[0; 8]).to(peer).tag(1))?)
    }

    /// Returns the sender.
    fn receive(&mut self) -> Result<PeerId> {
        self.node.endpoint.recv(Receive::new(self.buffer.take().context("no buffer")?).tag(1))?;
        while self.node.queue.read(&mut self.entries, 1)? == 0 {}
        let mut entry = self.entries.remove(0).into_result()?;
        self.buffer = entry.take_buffer();
        self.node.endpoint.insert_sender(&entry)?.context("no sender")
    }

    fn answer(&mut self, count: u32) -> Result<()> {
        (0..count).try_for_each(|_| self.receive().and_then(|peer| self.send(peer)))
    }
}

/// Prints the latency in µs, and the resident KiB per idle peer. Before it falls silent, each
/// such peer makes `messages` round trips.
pub fn measure(peers: u32, messages: u32) -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let mut player = Player::new()?;
    let (address, before) = (player.node.endpoint.address().to_string(), resident_kib()?);
    let mut crowd = start(&["crowd", &address, &peers.to_string(), &messages.to_string()])?;
    player.answer(peers * messages)?;
    let each = (resident_kib()? - before) / f64::from(peers.max(1));

    let mut echo = start(&["echo", &address])?;
    pin(0)?;
    player.answer(WARM_UP)?;
    let start = Instant::now();
    player.answer(ROUNDS)?;
    println!("{} {each}", start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * ROUNDS));
    echo.wait()?;
    crowd.wait()?;
    Ok(())
}

pub fn echo(server: &Address) -> Result<()> {
    pin(1)?;
    let mut player = Player::new()?;
    let server = player.node.endpoint.peers().insert(server)?;
    (0..WARM_UP + ROUNDS)
        .try_for_each(|_| player.send(server).and_then(|()| player.receive().map(drop)))
}

/// Holds the idle peers, until its input ends.
pub fn crowd(server: &Address, peers: u32, messages: u32) -> Result<()> {
    let (mut player, mut silent) = (Player::new()?, Vec::new());
    for _ in 0..peers {
        let server = player.node.endpoint.peers().insert(server)?;
        for _ in 0..messages {
            player.send(server)?;
            player.receive()?;
        }
        let next = player.node.domain.endpoint(EndpointOptions::new(&player.node.queue))?;
        silent.push(std::mem::replace(&mut player.node.endpoint, next));
    }
    io::stdin().read_to_end(&mut Vec::new())?;
    Ok(())
}
