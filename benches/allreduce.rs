//! Prints the microseconds of one allreduce: `allreduce BYTES COUNT`, under a launcher. `allreduce_mpi.c` is its twin.

use std::time::Instant;

use anyhow::{Result, ensure};
use selvedge::{AtomicOp, Job};

fn main() -> Result<()> {
    let numbers =
        std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<usize>, _>>()?;
    let [bytes, count] = numbers[..] else { anyhow::bail!("usage: allreduce BYTES COUNT") };
    let mut job = Job::join()?;
    let mut values = vec![0.0f64; bytes / 8];
    let mut lap = |count: usize| -> Result<f64> {
        job.group.barrier()?;
        let start = Instant::now();
        for _ in 0..count {
            values[0] = 1.0;
            job.group.allreduce(AtomicOp::Sum, &mut values)?;
        }
        Ok(start.elapsed().as_secs_f64() * 1e6 / count as f64)
    };
    let micros = lap(count / 10).and_then(|_| lap(count))?;
    ensure!(values[0] == job.size() as f64, "the sum is wrong");
    if job.rank() == 0 {
        println!("{micros}");
    }
    Ok(())
}
