//! How shm's costs grow with load. `benches/run` drives this, and each command prints its figures.

mod growth;
mod idle;
mod matching;
mod scatter;
mod tasks;
mod threads;

use std::sync::Arc;

use anyhow::{Result, bail};
use selvedge::{CompletionQueue, Domain, Endpoint, EndpointOptions, Hints};

use crate::matching::Key;

const USAGE: &str = "usage: scale idle PEERS MESSAGES_EACH | match posted|unexpected tags|masks|sources DEPTH COUNT \
                     | threads separate|shared COUNT | tokio THREADS | scatter rma|memcpy | growth WORK COUNT COPIES";

struct Node {
    domain: Arc<dyn Domain>,
    queue: Arc<dyn CompletionQueue>,
    endpoint: Arc<dyn Endpoint>,
}

impl Node {
    fn open() -> Result<Self> {
        Self::of(selvedge::open(&Hints::new().provider("shm"))?)
    }

    fn of(domain: Arc<dyn Domain>) -> Result<Self> {
        let queue = domain.completion_queue(1 << 20)?;
        let endpoint = domain.endpoint(EndpointOptions::new(&queue).unexpected_cap(1 << 30))?;
        Ok(Self { domain, queue, endpoint })
    }
}

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["idle", peers, messages] => idle::measure(peers.parse()?, messages.parse()?),
        ["crowd", address, peers, messages] => {
            idle::crowd(&address.parse()?, peers.parse()?, messages.parse()?)
        }
        ["echo", address] => idle::echo(&address.parse()?),
        ["match", side @ ("posted" | "unexpected"), key, depth, count] => {
            matching::run(side == "posted", Key::parse(key)?, depth.parse()?, count.parse()?)
        }
        ["threads", sharing @ ("separate" | "shared"), count] => {
            threads::measure(sharing == "shared", count.parse()?)
        }
        ["tokio", threads] => tasks::measure(threads.parse()?),
        ["scatter", way @ ("rma" | "memcpy")] => scatter::measure(way == "rma"),
        ["growth", work, count, copies] => growth::measure(work, count.parse()?, copies.parse()?),
        _ => bail!(USAGE),
    }
}
