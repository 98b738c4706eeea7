//! The bytes that `-c` sends. They differ by position and by message, so a stale buffer shows.

use anyhow::{Result, bail, ensure};

fn word(seed: u64, index: usize) -> [u8; 8] {
    (seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        ^ (index as u64).wrapping_mul(0x0123_4567_89ab_cdef))
    .to_le_bytes()
}

pub fn fill(bytes: &mut [u8], seed: u64) {
    for (index, chunk) in bytes.chunks_mut(8).enumerate() {
        chunk.copy_from_slice(&word(seed, index)[..chunk.len()]);
    }
}

pub fn verify(bytes: &[u8], size: usize, seed: u64) -> Result<()> {
    ensure!(bytes.len() == size, "a message of {size} bytes arrived as {} bytes", bytes.len());
    match bytes
        .chunks(8)
        .enumerate()
        .position(|(index, chunk)| chunk != &word(seed, index)[..chunk.len()])
    {
        Some(index) => bail!("a message of {size} bytes is corrupt near byte {}", index * 8),
        None => Ok(()),
    }
}

#[test]
fn a_flipped_stale_or_short_message_is_caught() {
    let mut bytes = [0; 21];
    fill(&mut bytes, 3);
    assert!(verify(&bytes, 21, 3).is_ok());
    assert!(verify(&bytes, 21, 4).is_err() && verify(&bytes[..20], 21, 3).is_err());
    bytes[20] ^= 1;
    assert!(verify(&bytes, 21, 3).is_err());
}
