//! Takes blocks out of a cache whose owner is busy computing, in one post for each batch.
//!
//! `cargo run --release --example block_cache`

use std::error::Error;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, thread};

use selvedge::{
    Access, Domain, Endpoint, EndpointOptions, Hints, Memory, Message, Receive, Rma, Token,
};

const BLOCK: usize = 32 << 10;
const BLOCKS: usize = 2048;
const BATCH: usize = 128;
const BATCHES: usize = 8;

fn main() -> Result<(), Box<dyn Error>> {
    let domain = selvedge::open(&Hints::new())?;
    let queue = domain.completion_queue(16)?;
    let endpoint = domain.endpoint(EndpointOptions::new(&queue))?;
    if let Some(reader) = env::args().nth(1) {
        let _region = offer_cache(&*domain, &*endpoint, &reader)?;
        // From here on the owner makes no call to the fabric. It computes until its input ends.
        let input = thread::spawn(|| BufReader::new(std::io::stdin()).lines().count());
        while !input.is_finished() {
            std::hint::spin_loop();
        }
        return Ok(());
    }

    let mut owner = Command::new(env::current_exe()?)
        .arg(endpoint.address().as_str())
        .stdin(Stdio::piped())
        .spawn()?;
    endpoint.recv(Receive::pooled(1024))?;
    let offer = queue.next(None)?.expect("there is no time-out").into_result()?;
    let (cache, peer) = (Token::from_bytes(offer.bytes())?, endpoint.insert_sender(&offer)?);

    let (mut buffer, start) = (domain.alloc(BATCH * BLOCK)?, Instant::now());
    for batch in 0..BATCHES {
        let wanted = (0..BATCH).map(|index| (batch * BATCH + index) * 37 % BLOCKS);
        let ranges = wanted.clone().map(|block| (cache.at((block * BLOCK) as u64), BLOCK));
        endpoint.read(Rma::ranges(buffer, ranges).to(peer))?;
        let mut entry = queue.next(None)?.expect("there is no time-out").into_result()?;
        buffer = entry.take_buffer().expect("a read gives its buffer back");
        assert!(
            buffer.chunks(BLOCK).zip(wanted).all(|(bytes, block)| bytes == [block as u8; BLOCK])
        );
    }
    println!("{} blocks came in {BATCHES} posts, in {:.1?}", BATCHES * BATCH, start.elapsed());
    drop(owner.stdin.take());
    assert!(owner.wait()?.success());
    Ok(())
}

/// Fills a cache, and sends its token to the reader.
fn offer_cache(
    domain: &dyn Domain,
    endpoint: &dyn Endpoint,
    reader: &str,
) -> selvedge::Result<selvedge::Region> {
    let region = domain.register(Memory::new(BLOCKS * BLOCK)?, Access::READ)?;
    (0..BLOCKS).try_for_each(|block| region.copy_in(block * BLOCK, &[block as u8; BLOCK]))?;
    let reader = endpoint.peers().insert(&reader.parse()?)?;
    endpoint.inject(Message::borrowed(&region.token().to_bytes()).to(reader))?;
    Ok(region)
}
