//! The rate of calls on tokio's multi-threaded runtime. Each of its threads adds a worker, with a server and a client of that server.

use std::time::Instant;

use anyhow::Result;
use selvedge::Hints;
use selvedge::tokio::{Endpoint, rpc};
use tokio::task::JoinSet;

const IN_FLIGHT: usize = 64;
const CALLS_EACH: usize = 4_000;
const LEN: usize = 64;

async fn call(client: rpc::Client) -> Result<()> {
    let mut body = selvedge::Buffer::zeroed(LEN);
    for _ in 0..CALLS_EACH {
        body = client.call(body).await?;
    }
    Ok(())
}

/// Prints millions of calls a second.
pub fn measure(threads: usize) -> Result<()> {
    let domain = selvedge::open(&Hints::new().provider("shm"))?;
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()?
        .block_on(async {
            let (mut callers, start) = (JoinSet::new(), Instant::now());
            for _ in 0..threads {
                let worker = domain.worker()?;
                let server = Endpoint::open(&worker)?;
                let client = rpc::Client::new(&worker, server.address(), LEN)?;
                tokio::spawn(rpc::serve(server, LEN, |request| async { request.body }));
                (0..IN_FLIGHT).for_each(|_| drop(callers.spawn(call(client.clone()))));
            }
            callers.join_all().await.into_iter().collect::<Result<()>>()?;
            println!(
                "{}",
                (threads * IN_FLIGHT * CALLS_EACH) as f64 / start.elapsed().as_secs_f64() / 1e6
            );
            Ok(())
        })
}
