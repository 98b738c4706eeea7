//! Requests and replies: a [`Client`] calls, and [`serve`] answers.
//!
//! ```
//! use selvedge::Hints;
//! use selvedge::tokio::{Endpoint, rpc};
//!
//! # #[tokio::main] async fn main() -> selvedge::Result<()> {
//! let domain = selvedge::open(&Hints::new())?;
//! let server = Endpoint::open(&domain)?;
//! let client = rpc::Client::new(&domain, server.address(), 4096)?;
//! tokio::spawn(rpc::serve(server, 4096, |request| async move { request.body.to_ascii_uppercase() }));
//!
//! assert_eq!(&client.call(b"hello".to_vec()).await?[..], b"HELLO");
//! # Ok(()) }
//! ```
//!
//! A request is a tagged message, and its reply has the same tag. A reply that has CQ data is a refusal.

mod client;
mod server;

pub use client::Client;
pub use server::{Request, serve};

/// The calls that one client may have unanswered. Further ones wait.
pub const WINDOW: usize = 64;

/// What a server says in place of a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Refusal {
    /// The client is past its window.
    Busy,
    Panicked,
    /// With the longest request that it takes.
    TooLong(usize),
}

impl Refusal {
    fn to_word(self) -> u64 {
        match self {
            Self::Busy => 0,
            Self::Panicked => 1,
            Self::TooLong(limit) => (limit as u64).saturating_add(2),
        }
    }

    fn from_word(word: u64) -> Self {
        match word {
            0 => Self::Busy,
            1 => Self::Panicked,
            _ => Self::TooLong(word as usize - 2),
        }
    }
}
