//! Probes quiet peers while something waits on them, since a dead host says nothing.
//!
//! A probe is an empty RDMA write, or on iWARP a [read](super::beacon). The peer's device answers it, with no receive and no help from
//! its process, and the device here gives up if it does not.

use std::time::{Duration, Instant};

use selvedge_engine::{LinkId, Sink};

use super::RcTransport;

/// The time between looks. A link is probed at the second look after it was last heard from.
const PERIOD: Duration = Duration::from_millis(500);
/// Short, so that a link which falls idle is soon done with waking its thread.
const LONGEST_LAG: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Vigil {
    /// The peer's pair can't answer yet. Until it can, the connection manager keeps the time.
    Connecting,
    /// It has been heard from since the last look.
    Heard,
    Quiet,
    /// Nothing waited on it at the last look.
    Off,
}

impl RcTransport {
    #[inline]
    pub(super) fn hear(&mut self, index: usize) {
        if self.links[index].vigil != Vigil::Heard {
            self.keep_vigil(index, Vigil::Heard);
        }
    }

    /// Something may now wait on the peer.
    #[inline]
    pub(super) fn attend(&mut self, index: usize) {
        if self.links[index].vigil == Vigil::Off {
            self.keep_vigil(index, Vigil::Quiet);
        }
    }

    #[cold]
    fn keep_vigil(&mut self, index: usize, vigil: Vigil) {
        self.links[index].vigil = vigil;
        self.next_look.get_or_insert_with(|| Instant::now() + PERIOD);
    }

    /// Notes that a link's last sends were not signalled. If none follows that is, the next look probes it.
    #[cold]
    pub(super) fn note_lag(&mut self, index: usize) {
        self.links[index].is_lagging = true;
        self.lagging.push(index);
        let soon = Instant::now() + LONGEST_LAG;
        self.next_look = Some(self.next_look.map_or(soon, |at| at.min(soon)));
    }

    pub(super) fn probe_lagging(&mut self) {
        while let Some(index) = self.lagging.pop() {
            let link = &mut self.links[index];
            link.is_lagging = false;
            if link.own.outbox.has_unsignalled() && !link.is_down {
                link.wants_probe = true;
                self.touch(index);
            }
        }
    }

    pub(super) fn look_if_due(&mut self, sink: &mut impl Sink) {
        if self.next_look.take_if(|at| *at <= Instant::now()).is_none() {
            return;
        }
        self.probe_lagging();
        for index in Vec::from_iter(self.links.iter().map(|(index, _)| index)) {
            match self.links[index].vigil {
                Vigil::Connecting | Vigil::Off => {}
                _ if !sink.is_awaited(LinkId(index)) => self.links[index].vigil = Vigil::Off,
                Vigil::Heard => self.keep_vigil(index, Vigil::Quiet),
                Vigil::Quiet => {
                    self.links[index].probe();
                    self.touch(index);
                    self.keep_vigil(index, Vigil::Quiet);
                }
            }
        }
    }
}
