//! Prints the GB/s at which one core encrypts records as long as tcp's, with tcp's cipher and nothing else.

use std::hint::black_box;
use std::time::Instant;

use snow::params::CipherChoice;
use snow::resolvers::{CryptoResolver, DefaultResolver};

const RECORD: usize = 65_519;
const RECORDS: u64 = 10_000;

fn main() {
    let mut cipher = DefaultResolver.resolve_cipher(&CipherChoice::AESGCM).expect("it is built in");
    cipher.set(&[7; 32]);
    let (plain, mut sealed, start) = (vec![1; RECORD], vec![0; RECORD + 16], Instant::now());
    for nonce in 0..RECORDS {
        black_box(cipher.encrypt(nonce, &[], &plain, &mut sealed));
    }
    println!("{:.3}", RECORD as f64 * RECORDS as f64 / start.elapsed().as_secs_f64() / 1e9);
}
