//! One transport made of several, which gives each peer its best path.
//!
//! A peer that shared memory reaches has a link of that transport, called with no indirection. Any other `auto` peer has
//! a bond of rails, and a peer at one provider's address has a link of that provider.

mod address;
mod bond;
mod dial;
mod links;
mod local;
mod member;
mod network;
mod news;
mod pacing;
mod packed;
mod ports;
mod transport;

use std::marker::PhantomData;
use std::mem;
use std::net::IpAddr;

use std::time::Duration;

pub use address::{AUTO, Parts, is_auto, part, socket};
use local::{LocalNews, Shared};
use member::Look;
pub use member::Member;
use network::Network;
use pacing::Pacing;

use selvedge_core::Mismatch;

use crate::transport::{Sink, Transport};

/// Enough to read all that a peer can have sent on its credit.
const LAST_LOOKS: usize = 4;

#[derive(Clone)]
pub struct Options {
    /// Why each provider that is no member is none. If shm is among them, it is never tried for an `auto` address.
    pub passed_over: Vec<Mismatch>,
    /// The IP addresses that a wildcard stands for.
    pub interfaces: Vec<IpAddr>,
    /// How long a peer may have no rail.
    pub patience: Duration,
    /// Whether tcp's peers prove who they are.
    pub has_key: bool,
}

/// `L` is the transport within this host, and `N` is the one that looks host names up.
pub struct Auto<L, N> {
    local: L,
    /// Whether the members have been given anything since they were last flushed, and since they last reported.
    is_unflushed: bool,
    is_unreported: bool,
    shared: Shared,
    network: Network,
    names: PhantomData<fn(N)>,
}

impl<L: Transport, N: Transport> Auto<L, N> {
    /// `members` come best first.
    pub fn new(
        local: L,
        names: PhantomData<fn(N)>,
        members: Vec<Member>,
        options: Options,
    ) -> Self {
        Self {
            shared: Shared {
                ports: Default::default(),
                local_shape: local.shape(),
                pacing: Pacing::default(),
                has_local_death: false,
            },
            local,
            is_unflushed: false,
            is_unreported: false,

            network: Network::new(members, options),
            names,
        }
    }

    /// The network, for a call after which it needs a flush, and an answer is likely.
    #[inline]
    fn network_for_sending(&mut self) -> &mut Network {
        self.is_unflushed = true;
        self.shared.pacing.handle_network_traffic();
        &mut self.network
    }

    #[cold]
    fn flush_network(&mut self) {
        (self.is_unflushed, self.is_unreported) = (false, true);
        self.network.flush();
    }

    /// Returns whether there was any news.
    #[inline(never)]
    fn look(&mut self, look: Look, sink: &mut impl Sink) -> bool {
        let look = if look == Look::Poll && self.shared.pacing.is_network_quiet() {
            Look::Tick
        } else {
            look
        };
        let has_news = self.network.look(look, &self.shared.ports, sink);
        // A member may have answers of its own to send.
        self.is_unflushed |= has_news || look != Look::Poll;
        self.shared.pacing.handle_look(has_news, !self.network.is_empty(), self.local.odometer());
        if mem::take(&mut self.shared.has_local_death)
            | mem::take(&mut self.network.routes.has_death)
        {
            self.take_last_frames(sink);
        }
        has_news
    }

    /// Two peers may have called each other by different paths. What one sent by either must come before its death.
    fn take_last_frames(&mut self, sink: &mut impl Sink) {
        if !self.network.is_empty() {
            self.local.service(&mut LocalNews { sink, shared: &mut self.shared });
            self.local.poll(&mut LocalNews { sink, shared: &mut self.shared });
            (0..LAST_LOOKS).find(|_| !self.network.look(Look::Service, &self.shared.ports, sink));
            self.is_unflushed = true;
        }
    }
}
