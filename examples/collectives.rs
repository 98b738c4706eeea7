//! Starts 16 processes, which pass 1,000 barriers and broadcasts, sleeping rather than spinning.
//!
//! `cargo run --release --example collectives`

use std::env;
use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use selvedge::{DomainOptions, EndpointOptions, Group, GroupOptions, Hints, SharedBuffer};

const SIZE: usize = 16;
const ROUNDS: usize = 1000;

fn main() -> Result<(), Box<dyn Error>> {
    // With more processes than cores, a spinning wait would only keep its peer from running.
    let domain = selvedge::discover(&Hints::new())
        .best()?
        .open_with(&DomainOptions::new().spin(Duration::ZERO))?;
    let endpoint = domain.endpoint(EndpointOptions::new(&domain.completion_queue(1)?))?;

    let mut others = Vec::new();
    let (rank, first) = match &env::args().collect::<Vec<_>>()[1..] {
        [rank, first] => (rank.parse()?, first.parse()?),
        _ => {
            for rank in 1..SIZE {
                others.push(
                    Command::new(env::current_exe()?)
                        .args([&rank.to_string(), endpoint.address().as_str()])
                        .spawn()?,
                );
            }
            (0, endpoint.address().clone())
        }
    };

    let mut group = Group::join(&domain, &endpoint, rank, SIZE, &first, &GroupOptions::new())?;
    let start = Instant::now();
    for round in 0..ROUNDS {
        group.barrier()?;
        let (root, news) = (round % SIZE, format!("round {round}").into_bytes());
        let heard =
            group.broadcast(root, (rank == root).then(|| SharedBuffer::new(news.clone())))?;
        assert_eq!(*heard, *news);
    }
    let elapsed = start.elapsed();

    for other in &mut others {
        assert!(other.wait()?.success());
    }
    if rank == 0 {
        println!("{SIZE} processes passed {ROUNDS} barriers and broadcasts in {elapsed:.2?}");
    }
    Ok(())
}
