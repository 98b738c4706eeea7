//! A transport's fixed traits, and what the engine can offer on them.

use std::time::Duration;

use selvedge_core::{Address, Capabilities, EndpointType, Info, Limits};

use crate::wire::{MAX_EXTRA, MAX_PRIVATE_DATA};

const USUAL_SHARE: u32 = 128 << 10;

/// A transport's fixed traits. Both ends of a link must have the same.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub(crate) max_body: usize,
    pub(crate) max_eager: usize,
    /// The longest inject, if that is more.
    pub(crate) max_inject: usize,
    asked_share: u32,
    pub(crate) share: usize,
    pub(crate) settles_later: bool,
    pub(crate) probes: bool,
    reports_deaths: bool,
    pub(crate) confirms: bool,
    pub(crate) stands_by: bool,
    pub(crate) resumes: bool,
    /// Whether a link that is interrupted goes on under the same number at its acceptor too.
    pub(crate) resumes_in_place: bool,
    pub(crate) is_lossy: bool,
    /// Whether the transport is made of others, and so takes the addresses of them all.
    pub(crate) is_composite: bool,
    /// How long a removed peer's operations may stand still, and its link lie idle.
    pub(crate) removal_grace: Duration,
    pub(crate) types: &'static [EndpointType],
}

const _: () = assert!(Shape::MIN_PAYLOAD >= MAX_EXTRA + Address::MAX_LEN + MAX_PRIVATE_DATA);

impl Shape {
    /// The least payload that a frame must hold, so that a greeting fits in one. It never rises.
    pub const MIN_PAYLOAD: usize = 424;

    /// Frames hold up to `max_payload` bytes after the header.
    ///
    /// # Panics
    /// If that is less than [`Self::MIN_PAYLOAD`]. In a constant, this is a compile error.
    pub const fn new(max_payload: usize) -> Self {
        assert!(max_payload >= Self::MIN_PAYLOAD, "frames are too small for a greeting");
        let max_body = max_payload - MAX_EXTRA;
        Self {
            max_body,
            max_eager: max_body,
            max_inject: 0,
            asked_share: 0,
            share: 0,
            settles_later: false,
            probes: false,
            reports_deaths: true,
            confirms: false,
            stands_by: false,
            resumes: false,
            resumes_in_place: false,
            is_lossy: false,
            is_composite: false,
            removal_grace: Duration::from_secs(1),
            types: EndpointType::ALL,
        }
        .share(USUAL_SHARE)
    }

    /// Messages longer than this wait for their receive. By default, those that fill a frame.
    pub const fn max_eager(self, len: usize) -> Self {
        Self { max_eager: if len < self.max_body { len } else { self.max_body }, ..self }
            .share(self.asked_share)
    }

    /// Each peer's sure share of credit in bytes: 128 KiB by default, and at least four eager
    /// messages.
    pub const fn share(self, bytes: u32) -> Self {
        let (asked, least) = (bytes as usize, 4 * self.max_eager);
        // Credit that can't run out needs no test on the path of each message.
        let share = if self.is_lossy {
            usize::MAX / 4
        } else if asked > least {
            asked
        } else {
            least
        };
        Self { asked_share: bytes, share, ..self }
    }

    /// A sent frame survives this process only once [`Sink::settled`](super::Sink::settled) has counted it.
    pub const fn settles_later(self) -> Self {
        Self { settles_later: true, ..self }
    }

    /// It learns of a death only by probing a peer that it is told to [`watch`](super::Transport::watch).
    pub const fn probes(self) -> Self {
        Self { probes: true, reports_deaths: false, ..self }
    }

    /// It learns at once when a peer's process ends, but must probe as above to learn that a host has died.
    pub const fn probes_hosts(self) -> Self {
        Self { probes: true, ..self }
    }

    /// Connectionless endpoints send nothing on a link until the peer has answered. That costs a
    /// round trip, and two that dial each other at once end with one link.
    pub const fn confirms(self) -> Self {
        Self { confirms: true, ..self }
    }

    /// Only software answers its peers. So a thread does that whenever the program's calls stop.
    #[doc(hidden)]
    pub const fn stands_by(self) -> Self {
        Self { stands_by: true, ..self }
    }

    /// A connection can break while both ends live. The engine keeps each frame until the peer has acknowledged
    /// it, and sends it again after [`Sink::interrupted`](super::Sink::interrupted).
    pub const fn resumes(self) -> Self {
        Self { resumes: true, ..self }
    }

    pub(crate) const fn resumes_in_place(self) -> Self {
        Self { resumes_in_place: true, ..self.resumes() }
    }

    /// Its frames may be lost, and its links are only names for addresses: they have no greeting
    /// and no credit, and carry datagram endpoints alone.
    pub const fn datagrams(self) -> Self {
        Self { is_lossy: true, ..self.types(&[EndpointType::Dgram]) }.share(self.asked_share)
    }

    /// The credit that a link starts with. A lossy link's leaves room for any stray grant.
    pub(crate) fn first_credit(self) -> usize {
        if self.is_lossy { self.share / 2 } else { self.share }
    }

    /// The most bytes after a frame's header.
    pub(crate) fn max_payload(self) -> usize {
        self.max_body + MAX_EXTRA
    }

    /// For a simulation, in which no second passes.
    #[doc(hidden)]
    pub const fn removal_grace(self, removal_grace: Duration) -> Self {
        Self { removal_grace, ..self }
    }

    /// It carries only these types of endpoint, rather than all.
    pub const fn types(self, types: &'static [EndpointType]) -> Self {
        Self { types, ..self }
    }

    /// What the engine offers on such a transport, for each endpoint type. `reach` holds
    /// `LOCAL_COMM`, `REMOTE_COMM` or both.
    pub fn offers(
        self,
        provider: &str,
        fabric: &str,
        domain: &str,
        reach: Capabilities,
    ) -> Vec<Info> {
        let offer = |&endpoint_type| {
            let mut info = Info::new(provider, fabric, domain, endpoint_type);
            info.capabilities = capabilities(endpoint_type) | reach;
            info.capabilities.set(Capabilities::PEER_EVENTS, self.reports_deaths && !self.is_lossy);
            info.limits = self.limits(endpoint_type);
            info
        };
        self.types.iter().map(offer).collect()
    }

    #[inline]
    pub(crate) fn limits(self, endpoint_type: EndpointType) -> Limits {
        let mut limits = Limits::default();
        (limits.max_inject, limits.max_eager) =
            (self.max_eager.max(self.max_inject), self.max_eager);
        if endpoint_type == EndpointType::Dgram {
            limits.max_message = self.max_eager;
        } else {
            limits.max_message = isize::MAX as usize;
            // Half a frame, since the values to compare with travel beside the operands.
            limits.max_atomic = (self.max_body / 2).min(self.max_eager) / 8 * 8;
        }
        if endpoint_type == EndpointType::Msg {
            limits.max_private_data = MAX_PRIVATE_DATA;
        }
        limits
    }
}

fn capabilities(endpoint_type: EndpointType) -> Capabilities {
    use Capabilities as C;
    let mut all = C::MSG | C::TAGGED | C::MULTI_RECV | C::REMOTE_CQ_DATA | C::WELL_KNOWN_ADDRESS;
    all.set(C::RMA | C::ATOMIC | C::FENCE, endpoint_type != EndpointType::Dgram);
    all.set(C::SOURCE | C::DIRECTED_RECV, endpoint_type != EndpointType::Msg);
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_settings_does_not_matter() {
        let shape = Shape::new(16 << 10);
        assert_eq!(shape.share(1 << 20).max_eager(1024).share, 1 << 20);
        assert_eq!(shape.datagrams().max_eager(1024).share(0).share, shape.datagrams().share);
    }
}
