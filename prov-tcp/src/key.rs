//! The shared key, and the Noise handshake that turns it into a session's keys.

use std::fmt;
use std::sync::Arc;

use selvedge_core::{Error, Result};
use sha2::{Digest, Sha256};
use snow::{Builder, HandshakeState, StatelessTransportState};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
pub(crate) const TAG_LEN: usize = 16;
/// Each of the handshake's two messages is an ephemeral key and a tag.
pub(crate) const PROOF_LEN: usize = 32 + TAG_LEN;

pub(crate) type Proof = [u8; PROOF_LEN];

#[derive(Clone)]
pub(crate) struct Key([u8; 32]);

/// A handshake that waits for its answer.
pub(crate) struct Offer(Box<HandshakeState>);

/// The keys of both directions. Each nonce must be used once.
#[derive(Clone)]
pub(crate) struct Session(Arc<StatelessTransportState>);

fn failed(error: snow::Error) -> Error {
    Error::invalid(format!("the Noise handshake could not start: {error}"))
}

impl Key {
    pub fn new(secret: &[u8]) -> Self {
        Self(Sha256::digest(secret).into())
    }

    fn builder<'a>(&'a self, prologue: &'a [u8]) -> Result<Builder<'a>, snow::Error> {
        Builder::new(PROTOCOL.parse()?).psk(0, &self.0)?.prologue(prologue)
    }

    /// The handshake fails unless both sides give the same `prologue`.
    pub fn offer(&self, prologue: &[u8]) -> Result<(Offer, Proof)> {
        let (mut noise, mut proof) =
            (self.builder(prologue).and_then(Builder::build_initiator).map_err(failed)?, [0; _]);
        noise.write_message(&[], &mut proof).map_err(failed)?;
        Ok((Offer(noise.into()), proof))
    }

    /// `None` if the offer was not made with this key.
    pub fn answer(&self, prologue: &[u8], offer: &[u8]) -> Option<(Session, Proof)> {
        let (mut noise, mut proof) =
            (self.builder(prologue).and_then(Builder::build_responder).ok()?, [0; _]);
        noise
            .read_message(offer, &mut [])
            .and_then(|_| noise.write_message(&[], &mut proof))
            .ok()?;
        Some((Session::of(noise)?, proof))
    }
}

impl Offer {
    /// Returns whether that is its answer. If not, it goes on waiting.
    pub fn hear(&mut self, answer: &[u8]) -> bool {
        self.0.read_message(answer, &mut []).is_ok()
    }

    pub fn into_session(self) -> Option<Session> {
        Session::of(*self.0)
    }
}

impl Session {
    fn of(noise: HandshakeState) -> Option<Self> {
        noise.into_stateless_transport_mode().ok().map(Arc::new).map(Self)
    }

    /// Appends `plain`, encrypted, and its tag.
    pub fn encrypt(&self, nonce: u64, plain: &[u8], out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + plain.len() + TAG_LEN, 0);
        self.encrypt_to(nonce, plain, &mut out[start..]);
    }

    /// Puts those at the start of `out`, and returns their length.
    pub fn encrypt_to(&self, nonce: u64, plain: &[u8], out: &mut [u8]) -> usize {
        self.0
            .write_message(nonce, plain, out)
            .expect("a record is short enough for Noise, and has room")
    }

    /// Returns the length of what it put in `plain`, or `None` if the peer did not send this under that nonce.
    pub fn decrypt(&self, nonce: u64, sealed: &[u8], plain: &mut [u8]) -> Option<usize> {
        self.0.read_message(nonce, sealed, plain).ok()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}
