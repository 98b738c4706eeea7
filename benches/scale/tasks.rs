//! The rate of tokio's multi-threaded runtime, with a worker for each of its threads. Each endpoint sends to itself.

use std::time::Instant;

use anyhow::Result;
use selvedge::tokio::Endpoint;
use selvedge::{Hints, Message, Receive};
use tokio::task::JoinSet;

const WINDOW: u64 = 64;
const WINDOWS: u64 = 8_000;

async fn work(endpoint: Endpoint, windows: u64) -> Result<()> {
    let itself = endpoint.peers().insert(endpoint.address())?;
    let mut messages = endpoint.receiver(Receive::pooled(8), WINDOW as usize)?;
    for _ in 0..windows {
        for _ in 0..WINDOW {
            endpoint.inject(Message::borrowed(&[0; 8]).to(itself)).await?;
        }
        for _ in 0..WINDOW {
            messages.next().await.transpose()?;
        }
    }
    Ok(())
}

/// Prints millions of messages a second.
pub fn measure(threads: usize) -> Result<()> {
    let domain = selvedge::open(&Hints::new().provider("shm"))?;
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()?
        .block_on(async {
            let (mut tasks, start) = (JoinSet::new(), Instant::now());
            for _ in 0..threads {
                tasks.spawn(work(Endpoint::open(&domain.worker()?)?, WINDOWS));
            }
            tasks.join_all().await.into_iter().collect::<Result<()>>()?;
            println!(
                "{}",
                (threads as u64 * WINDOWS * WINDOW) as f64 / start.elapsed().as_secs_f64() / 1e6
            );
            Ok(())
        })
}
