//! What lies between a connection's two ends, which decides what its end means.
//!
//! On a direct connection, only the peer's own kernel sends a FIN, so that is a death. A reset or a refusal may come from
//! anything on the way. Through a relay or NAT, no sign can be trusted.

use std::net::SocketAddr;

use sha2::{Digest, Sha256};

/// A connection's two addresses, as this side sees them.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub near: SocketAddr,
    pub far: SocketAddr,
}

pub(crate) const VIEW_LEN: usize = 8;

/// What each side's greeting says of the path.
#[derive(Clone, Copy, Default)]
pub(crate) struct View {
    /// A digest of the two addresses, which is the same at both ends of a direct connection.
    pub ends: [u8; VIEW_LEN],
    /// The port on which the dialer takes calls, at the IP address that it dialed from. Otherwise 0.
    pub port: u16,
}

/// What the handshake has shown.
#[derive(Clone, Copy, Default)]
pub(crate) struct Path {
    pub is_direct: bool,
    /// Whether it is direct, and stays within this host.
    pub is_local: bool,
    /// Where an acceptor can call its dialer.
    pub callback: Option<SocketAddr>,
}

impl Ends {
    pub fn new(mut near: SocketAddr, mut far: SocketAddr) -> Self {
        [&mut near, &mut far].into_iter().for_each(|end| end.set_ip(end.ip().to_canonical()));
        Self { near, far }
    }

    /// `listener` is the dialing endpoint's own address.
    pub fn view(self, listener: Option<SocketAddr>) -> View {
        // A scope is only this host's name for an interface.
        let mut both = [self.near, self.far].map(|end| format!("{} {} ", end.ip(), end.port()));
        both.sort();
        let is_reached = |own: &SocketAddr| {
            own.ip() == self.near.ip()
                || own.ip().is_unspecified() && own.is_ipv4() == self.near.is_ipv4()
        };
        let ends = std::array::from_fn({
            let digest = Sha256::digest(both.concat());
            move |index| digest[index]
        });
        View { ends, port: listener.filter(is_reached).map_or(0, |own| own.port()) }
    }

    pub fn path(self, theirs: View) -> Path {
        let (is_direct, mut callback) = (self.view(None).ends == theirs.ends, self.far);
        callback.set_port(theirs.port);
        let is_local =
            is_direct && (self.far.ip().is_loopback() || self.far.ip() == self.near.ip());
        Path { is_direct, is_local, callback: (is_direct && theirs.port != 0).then_some(callback) }
    }
}

#[test]
fn only_a_dialer_that_is_seen_as_it_sees_itself_is_called_back() {
    let ends = |near: &str, far: &str| Ends::new(near.parse().unwrap(), far.parse().unwrap());
    let view = |listener: &str| ends("10.0.0.1:40000", "10.0.0.2:7000").view(listener.parse().ok());
    let direct = ends("[::ffff:10.0.0.2]:7000", "[::ffff:10.0.0.1]:40000");
    assert_eq!(direct.path(view("0.0.0.0:9")).callback, "10.0.0.1:9".parse().ok());
    let unheard = direct.path(view("127.0.0.1:9"));
    assert!(unheard.is_direct && !unheard.is_local && unheard.callback.is_none());
    let translated = ends("10.0.0.2:7000", "192.0.2.1:40000").path(view("0.0.0.0:9"));
    assert!(!translated.is_direct && translated.callback.is_none());
}
