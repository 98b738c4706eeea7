//! Operations as futures, and queues as streams, under tokio.
//!
//! ```
//! use selvedge::tokio::Endpoint;
//! use selvedge::{Hints, Message, Receive};
//!
//! # #[tokio::main] async fn main() -> selvedge::Result<()> {
//! let domain = selvedge::open(&Hints::new())?;
//! let (client, server) = (Endpoint::open(&domain)?, Endpoint::open(&domain)?);
//!
//! let to_server = client.peers().insert(server.address())?;
//! client.send(Message::new(b"ping".to_vec()).to(to_server)).await?;
//!
//! let request = server.recv(Receive::pooled(1024)).await?;
//! server.send(Message::new(b"pong".to_vec()).to(server.insert_sender(&request)?)).await?;
//!
//! assert_eq!(client.recv(Receive::pooled(1024)).await?.bytes(), b"pong");
//! # Ok(()) }
//! ```
//!
//! [`Endpoint`] has the operations, and says what dropping each future does. [`Receiver`] is a
//! stream of messages, and [`Listener`] takes connections. To post with the plain API instead,
//! read its queues as [`Completions`] and [`Events`]. [`rpc`] has requests and replies ready made.
//!
//! # Panics
//!
//! Like tokio's own sockets, these objects need a runtime with I/O enabled. Making one outside a
//! runtime is an error; in a runtime without I/O, tokio panics.

mod builder;
mod closers;
mod counter;
mod driver;
mod endpoint;
mod group;
mod inbox;
mod ledger;
mod listener;
mod reactor;
mod receiver;
mod request;
pub mod rpc;
mod streams;
mod terms;
mod watched;

pub use builder::{ConnectError, EndpointBuilder};
pub use counter::Counter;
pub use endpoint::Endpoint;
pub use group::Group;
pub use listener::Listener;
pub use receiver::Receiver;
pub use streams::{Completions, Events};

#[cfg(doctest)]
#[doc = include_str!("../../docs/tokio.md")]
struct Page;
