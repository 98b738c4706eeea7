//! Proofs that a peer holds the shared key: HMAC-SHA-256.

use std::fmt;

use hmac::{Hmac, Mac};
use sha2::Sha256;

pub(crate) const PROOF_LEN: usize = 32;

/// What a proof is for, so that one can't be passed off as another.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Dialer,
    Acceptor,
    Datagram,
}

#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(Hmac::new_from_slice(secret).expect("HMAC takes a key of any length"))
    }

    fn digest(&self, purpose: Purpose, bytes: &[u8]) -> Hmac<Sha256> {
        self.0.clone().chain_update([purpose as u8]).chain_update(bytes)
    }

    pub fn prove(&self, purpose: Purpose, bytes: &[u8]) -> [u8; PROOF_LEN] {
        self.digest(purpose, bytes).finalize().into_bytes().into()
    }

    pub fn is_proof(&self, purpose: Purpose, bytes: &[u8], proof: &[u8]) -> bool {
        self.digest(purpose, bytes).verify_slice(proof).is_ok()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
