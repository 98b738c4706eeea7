//! Starts 16 processes, which pass 1,000 barriers and broadcasts, sleeping rather than spinning.
//!
//! `cargo run --release --example collectives [PROCESSES [ROUNDS]]`

use std::env;
use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use selvedge::{
    Capabilities, DomainOptions, EndpointOptions, EndpointType, Group, GroupOptions, Hints,
    SharedBuffer,
};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let number =
        |index: usize, usual| arguments.get(index).map_or(Ok(usual), |text| text.parse::<usize>());
    let (size, rounds, rank) = (number(0, 16)?, number(1, 1000)?, number(2, 0)?);

    // The members take the best provider's devices in turn, or stay on this host if it starts there.
    let mut found = selvedge::discover(&Hints::new().endpoint_type(EndpointType::Rdm));
    let best = found.clone().best()?.info;
    found.candidates.retain(|other| other.info.provider == best.provider);
    if !best.capabilities.contains(Capabilities::REMOTE_COMM) {
        found.candidates.truncate(1);
    }
    // With more processes than cores, a spinning wait would only keep its peer from running.
    let domain = found.candidates[rank % found.candidates.len()]
        .open_with(&DomainOptions::new().spin(Duration::ZERO))?;
    let endpoint = domain.endpoint(EndpointOptions::new(&domain.completion_queue(1)?))?;

    let first = arguments.get(3).map_or(Ok(endpoint.address().clone()), |text| text.parse())?;
    let mut others = Vec::new();
    for other in (1..size).filter(|_| rank == 0) {
        let numbers = [size, rounds, other].map(|number| number.to_string());
        others.push(Command::new(env::current_exe()?).args(numbers).arg(first.as_str()).spawn()?);
    }

    let mut group = Group::join(&domain, &endpoint, rank, size, &first, &GroupOptions::new())?;
    let start = Instant::now();
    for round in 0..rounds {
        group.barrier()?;
        let (root, news) = (round % size, format!("round {round}").into_bytes());
        let heard =
            group.broadcast(root, (rank == root).then(|| SharedBuffer::new(news.clone())))?;
        assert_eq!(*heard, *news);
    }
    let elapsed = start.elapsed();
    group.barrier()?;

    for other in &mut others {
        assert!(other.wait()?.success());
    }
    if rank == 0 {
        println!("{size} processes passed {rounds} barriers and broadcasts in {elapsed:.2?}");
    }
    Ok(())
}
