//! Gathers scattered blocks from an owner that computes on the other core, in one post or with `memcpy`.

use std::hint::{black_box, spin_loop};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use selvedge::{Access, Memory, Rma};

use crate::Node;

const BLOCK: usize = 32 << 10;
const HELD: usize = 4096;
const WANTED: usize = 1000;
/// The first passes make the link, and touch the pages.
const WARM_UPS: usize = 2;
const PASSES: usize = 20;

fn gather(is_rma: bool) -> Result<f64> {
    let (owner, reader, plain) = (Node::open()?, Node::open()?, vec![1; HELD * BLOCK]);
    let region = owner.domain.register(Memory::new(plain.len())?, Access::READ)?;
    region.copy_in(0, &plain)?;
    let (peer, token) = (reader.endpoint.peers().insert(owner.endpoint.address())?, region.token());
    let offsets = || (0..WANTED).map(|index| index * 1237 % HELD * BLOCK);
    let (mut buffer, mut start) = (reader.domain.alloc(WANTED * BLOCK)?, Instant::now());
    for pass in 0..WARM_UPS + PASSES {
        if pass == WARM_UPS {
            start = Instant::now();
        }
        if is_rma {
            reader.endpoint.read(
                Rma::ranges(buffer, offsets().map(|at| (token.at(at as u64), BLOCK))).to(peer),
            )?;
            buffer = reader
                .queue
                .next(None)?
                .context("no entry")?
                .into_result()?
                .take_buffer()
                .context("no buffer")?;
        } else {
            buffer
                .chunks_mut(BLOCK)
                .zip(offsets())
                .for_each(|(block, at)| block.copy_from_slice(&plain[at..][..BLOCK]));
            black_box(&buffer);
        }
    }
    Ok((PASSES * WANTED * BLOCK) as f64 / start.elapsed().as_secs_f64() / 1e9)
}

/// Prints GB/s.
pub fn measure(is_rma: bool) -> Result<()> {
    let reader = thread::spawn(move || gather(is_rma));
    while !reader.is_finished() {
        spin_loop();
    }
    println!("{}", reader.join().expect("the reader panicked")?);
    Ok(())
}
