//! Intel SCIF, which joins a host to its Xeon Phi cards: a safe API, and a provider built on it.
//!
//! A [`Node`] is the driver's device, or a [software node](SoftwareNode) that gives the same API to
//! ordinary processes. No libscif is needed.
//!
//! ```
//! use std::thread;
//! use std::time::Duration;
//!
//! use selvedge_scif::{Initiator, Node, Port, Protection, Signal, Token, Transfer};
//!
//! let node = Node::open()?;
//! let listener = node.bind(Port::ANY)?.listen(8)?;
//! let address = listener.address();
//! let writer = thread::spawn(move || {
//!     let connection = node.connect(address)?;
//!     let mut token = [0; Token::LEN];
//!     connection.recv_exact(&mut token)?;
//!     let token = Token::from_bytes(&token)?;
//!     connection.vwrite_to(b"hello", token.at(8), Transfer::empty())?;
//!     // The value appears only after the bytes have landed.
//!     connection.signal(Initiator::This, Signal::remote(token.at(0), 1))
//! });
//!
//! let connection = listener.accept()?;
//! let window = connection.register(13, Protection::WRITE)?;
//! connection.send_all(&window.token().to_bytes())?;
//! window.wait_for(0, 1, Duration::from_secs(60))?;
//! let mut text = [0; 5];
//! window.copy_out(8, &mut text)?;
//! assert_eq!(&text, b"hello");
//! # writer.join().unwrap()?;
//! # Ok::<(), selvedge_scif::Error>(())
//! ```
//!
//! # Fork
//! Listeners and connections cross a `fork`, and own no thread. Windows and mappings stay with the
//! process that made them, so a child registers its own.

mod access;
mod address;
mod backend;
mod connection;
mod descriptor;
mod device;
mod error;
mod fence;
mod fresh;
mod identity;
mod node;
mod offset;
mod pages;
mod provider;
mod room;
mod software;
mod transfer;
mod window;
mod witness;
mod word;

pub use address::{NodeId, Port, PortAddress};
pub use connection::{Connection, Ready};
pub use device::Driver;
pub use error::{Error, Result};
pub use fence::{Initiator, Mark, Signal};
pub use node::{Bound, Connecting, Listener, Node};
pub use offset::{LocalOffset, RemoteOffset, Token};
pub use pages::{Pages, PeerPages, ReadOnlyPages};
pub use provider::Scif;
pub use software::SoftwareNode;
pub use transfer::Transfer;
pub use window::{Protection, Window};
