//! A parallel job. Each rank greets the next, and then all add up their ranks.
//!
//! `cargo build --release --example job && selvedge run -n 4 target/release/examples/job`

use selvedge::{AtomicOp, Job, Message, Receive};

const GREETING: u64 = 1;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut job = Job::join()?;
    let (rank, size) = (job.rank(), job.size());
    let (next, previous) = (job.peer((rank + 1) % size), job.peer((rank + size - 1) % size));

    let greeting = format!("hello from rank {rank}");
    job.endpoint.recv(Receive::pooled(64).from(previous).tag(GREETING))?;
    job.endpoint.inject(Message::borrowed(greeting.as_bytes()).to(next).tag(GREETING))?;
    let entry = job.queue.next(None)?.expect("there is no time-out").into_result()?;
    let path = job.endpoint.path(Some(previous))?;
    let provider = path.as_ref().and_then(|path| path.provider()).unwrap_or("no path");

    let mut sum = [rank as u64];
    job.group.allreduce(AtomicOp::Sum, &mut sum)?;
    println!(
        "got {:?} by {provider}; the ranks add up to {}",
        str::from_utf8(entry.bytes())?,
        sum[0]
    );
    Ok(())
}
