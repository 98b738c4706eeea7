//! The connection manager, after the kernel's core/cma.c and core/ucma.c.

use std::collections::VecDeque;
use std::mem;

use super::State;
use super::memory::Process;
use super::pairs::{PATH_MASK, RETRY_MASK};
use crate::abi::*;
use crate::call::{self, Answer, Errno, Event, Handle, IdCall, Place, Pointer};
use crate::host::{Card, PARTITIONS};
use crate::profile::Network;

const EPHEMERAL_PORTS: std::ops::Range<u16> = 32768..61000;
const MOST_BACKLOG: i32 = 1024;
/// The statuses of a refusal and of an absence, for a connection and for a lookup.
const REFUSED: [i32; 2] = [28, 2];
const ABSENT: [i32; 2] = [8, 1];
/// The private data of a request, an answer and a refusal, for a connection and for a lookup.
const REQUEST_DATA: [usize; 2] = [92, 216];
const ANSWER_DATA: [usize; 2] = [196, 136];
const REFUSAL_DATA: [usize; 2] = [148, 136];
/// Between IP addresses, a request starts with them.
const IP_HEADER: usize = 36;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    Listening {
        backlog: usize,
    },
    Routed,
    Calling,
    Called,
    Accepted,
    Connected,
}

#[derive(Default)]
pub(super) struct Id {
    pub file: Handle,
    /// Its structure in the library. That of a request has none until its event is read.
    own: Option<Pointer>,
    space: u32,
    stage: Stage,
    place: Option<Place>,
    to: Option<Place>,
    peer: Option<Handle>,
    listener: Option<Handle>,
    /// What this side and the other gave to connect or accept.
    ours: Terms,
    theirs: Terms,
}

#[derive(Clone, Copy, Default)]
struct Terms {
    pair: u32,
    reads: u8,
}

/// A channel's unread events. Its fd holds one byte while there are any.
#[derive(Default)]
pub(super) struct Events {
    unread: VecDeque<(Handle, IdEvent, Vec<u8>)>,
    is_raised: bool,
}

// The pointers in an event are only numbers here.
fn event(event: u32, status: i32) -> IdEvent {
    IdEvent { event, status, ..Default::default() }
}

impl Id {
    pub fn new(file: Handle, own: Pointer, space: u32) -> Self {
        Self { file, own: Some(own), space, ..Self::default() }
    }

    fn pick<T: Copy>(&self, [connection, lookup]: [T; 2]) -> T {
        if self.space == RDMA_PS_TCP { connection } else { lookup }
    }
}

impl State {
    fn is_iwarp(&self) -> bool {
        self.profile.network == Network::Iwarp
    }

    fn tell(&mut self, id: Handle, event: IdEvent, data: Vec<u8>) {
        if let Ok(&mut Id { file, .. }) = self.ids.get(id) {
            self.files
                .get(file)
                .into_iter()
                .for_each(|file| file.events.unread.push_back((id, event, data.clone())));
            self.raise(file);
        }
    }

    fn raise(&mut self, file: Handle) {
        if let Ok(file) = self.files.get(file)
            && !file.events.unread.is_empty()
            && !mem::replace(&mut file.events.is_raised, true)
        {
            call::send(&file.socket, 0u8);
        }
    }

    pub(super) fn next_event(&mut self, file: Handle, spare: Pointer) -> Result<Event, Errno> {
        let events = &mut self.files.get(file)?.events;
        events.is_raised = false;
        let (handle, mut public, bytes) = events.unread.pop_front().ok_or(libc::EAGAIN)?;
        self.raise(file);
        let id = self.ids.get(handle)?;
        (public.id, public.private_data_len) =
            (*id.own.get_or_insert(spare) as *mut _, bytes.len() as u8);
        let (card, listener) =
            (id.place.and_then(|place| place.card).unwrap_or(Card(0)), id.listener.take());
        let listener =
            listener.and_then(|listener| self.ids.get(listener).ok()?.own).unwrap_or_default();
        let mut data = [0; 256];
        data[..bytes.len()].copy_from_slice(&bytes);
        Ok(Event { public, data, listener, handle, card })
    }

    pub(super) fn obey_id(&mut self, caller: &Process, id: Handle, call: IdCall) -> Answer {
        let read_terms = |at, most_reads| {
            let given: ConnParam = caller.read(at)?;
            let data =
                caller.read_bytes(given.private_data.addr(), given.private_data_len.into())?;
            let terms = Terms { pair: given.qp_num, reads: given.initiator_depth };
            if given.initiator_depth.max(given.responder_resources) > most_reads {
                Err(libc::EINVAL)
            } else {
                Ok((terms, data))
            }
        };
        let (most_reads, stage) = (self.profile.max_reads, self.ids.get(id)?.stage);
        match (call, stage) {
            (IdCall::Bind(place), Stage::Idle) => return self.bind(id, place).map(usize::from),
            (IdCall::Listen(backlog), Stage::Idle) => {
                self.ids.get(id)?.stage =
                    Stage::Listening { backlog: backlog.min(MOST_BACKLOG) as usize }
            }
            (IdCall::ResolveAddress { from, to }, Stage::Idle)
                if from.native.is_some() == to.native.is_some() =>
            {
                self.bind(id, from)?;
                self.ids.get(id)?.to = Some(to);
                // A GID needs no resolving, so an unknown one shows only at the next step.
                let is_found = to.card.is_some() || to.native.is_some();
                self.tell(
                    id,
                    event(
                        if is_found {
                            RDMA_CM_EVENT_ADDR_RESOLVED
                        } else {
                            RDMA_CM_EVENT_ADDR_ERROR
                        },
                        0,
                    ),
                    Vec::new(),
                );
            }
            (IdCall::ResolveRoute, Stage::Idle) => {
                let own = self.ids.get(id)?;
                let is_found = own.to.ok_or(libc::EINVAL)?.card.is_some();
                own.stage = if is_found { Stage::Routed } else { Stage::Idle };
                self.tell(
                    id,
                    event(
                        if is_found {
                            RDMA_CM_EVENT_ROUTE_RESOLVED
                        } else {
                            RDMA_CM_EVENT_ROUTE_ERROR
                        },
                        0,
                    ),
                    Vec::new(),
                );
            }
            (IdCall::Connect(at), Stage::Routed) => {
                self.connect(id, read_terms(at, most_reads)?)?
            }
            (IdCall::Accept(at), Stage::Called) => self.accept(id, read_terms(at, most_reads)?)?,
            (IdCall::Reject { data, len }, Stage::Called) => {
                self.reject(id, caller.read_bytes(data, len.into())?)
            }
            (IdCall::Establish, Stage::Accepted) => {
                let peer = self.ids.get(id)?.peer.ok_or(libc::EINVAL)?;
                (self.ids.get(id)?.stage, self.ids.get(peer)?.stage) =
                    (Stage::Connected, Stage::Connected);
                self.tell(peer, event(RDMA_CM_EVENT_ESTABLISHED, 0), Vec::new());
            }
            (IdCall::PairAttributes(at), _) => {
                let (attributes, mask) =
                    self.pair_attributes(id, caller.read::<QpAttr>(at)?.qp_state)?;
                return caller.write(at, &attributes).map(|()| (mask | IBV_QP_STATE) as usize);
            }
            (IdCall::Destroy, _) => self.destroy_id(id),
            _ => return Err(libc::EINVAL),
        }
        Ok(0)
    }

    fn bind(&mut self, id: Handle, mut place: Place) -> Result<u16, Errno> {
        let (space, network) = (self.ids.get(id)?.space, self.profile.network);
        if place.card.is_none()
            || network == Network::Efa
            || place.native.is_some() && network != Network::InfiniBand
        {
            return Err(libc::ENODEV);
        }
        if place.native.is_some_and(|(_, service)| service != u64::from(space)) {
            return Err(libc::EPROTONOSUPPORT);
        }
        let holders = |place: Place| {
            let is_there = move |other: &&Id| {
                other.space == space
                    && other
                        .place
                        .is_some_and(|held| (held.card, held.port) == (place.card, place.port))
            };
            self.ids.objects.values().filter(is_there)
        };
        if place.port == 0 {
            let mut ports = (self.last_port.max(EPHEMERAL_PORTS.start) + 1..EPHEMERAL_PORTS.end)
                .chain(EPHEMERAL_PORTS);
            place.port = ports
                .find(|port| holders(Place { port: *port, ..place }).next().is_none())
                .ok_or(libc::EADDRNOTAVAIL)?;
            self.last_port = place.port;
        } else if holders(place).any(|other| matches!(other.stage, Stage::Listening { .. })) {
            return Err(libc::EADDRINUSE);
        }
        self.ids.get(id)?.place = Some(place);
        Ok(place.port)
    }

    /// Pads private data to its field, as InfiniBand's messages do.
    fn padded(&self, mut data: Vec<u8>, room: usize) -> Result<Vec<u8>, Errno> {
        if !self.is_iwarp() {
            data.resize(if data.len() <= room { room } else { return Err(libc::EINVAL) }, 0);
        }
        Ok(data)
    }

    fn turn_down(&mut self, caller: Handle, statuses: [i32; 2], data: Vec<u8>) {
        let is_iwarp = self.is_iwarp();
        let Ok(id) = self.ids.get(caller) else { return };
        (id.stage, id.peer) = (Stage::Idle, None);
        let status = if is_iwarp { -libc::ECONNREFUSED } else { id.pick(statuses) };
        let (kind, room) =
            (id.pick([RDMA_CM_EVENT_REJECTED, RDMA_CM_EVENT_UNREACHABLE]), id.pick(REFUSAL_DATA));
        self.tell(caller, event(kind, status), self.padded(data, room).unwrap_or_default());
    }

    fn connect(&mut self, id: Handle, (terms, data): (Terms, Vec<u8>)) -> Result<(), Errno> {
        let own = self.ids.get(id)?;
        let (space, from, to) = (own.space, own.place, own.to.ok_or(libc::EINVAL)?);
        let room = own.pick(REQUEST_DATA) - if to.native.is_some() { 0 } else { IP_HEADER };
        let mut data = self.padded(data, room)?;
        if to.native.is_some() {
            // `cma_format_hdr` writes its version over the first byte. The listener's kernel takes the next for an IP version.
            data[0] = 0;
            if matches!(data[1] >> 4, 4 | 6) {
                self.turn_down(id, REFUSED, Vec::new());
                return Ok(());
            }
        }
        let listener = self.ids.objects.iter().find_map(|(handle, other)| match other.stage {
            Stage::Listening { backlog } if (other.space, other.place) == (space, Some(to)) => {
                Some((*handle, other.file, backlog))
            }
            _ => None,
        });
        let Some((listener, file, backlog)) = listener else {
            self.turn_down(id, ABSENT, Vec::new());
            return Ok(());
        };
        if self.ids.those(|other| other.listener == Some(listener)).len() == backlog {
            self.turn_down(id, REFUSED, Vec::new());
            return Ok(());
        }
        let (peer, listener) = (Some(id), Some(listener));
        let called = self.ids.add(Id {
            file,
            space,
            stage: Stage::Called,
            place: Some(to),
            to: from,
            peer,
            listener,
            theirs: terms,
            ..Id::default()
        });
        let own = self.ids.get(id)?;
        (own.stage, own.peer, own.ours) = (Stage::Calling, Some(called), terms);
        self.tell(called, event(RDMA_CM_EVENT_CONNECT_REQUEST, 0), data);
        Ok(())
    }

    fn accept(&mut self, id: Handle, (terms, data): (Terms, Vec<u8>)) -> Result<(), Errno> {
        let own = self.ids.get(id)?;
        let (peer, space, card, room) =
            (own.peer, own.space, own.place.and_then(|place| place.card), own.pick(ANSWER_DATA));
        let data = self.padded(data, room)?;
        if space == RDMA_PS_UDP {
            let answer = IdEvent {
                ah_attr: card.ok_or(libc::EINVAL)?.path(self.profile),
                qp_num: terms.pair,
                ..event(RDMA_CM_EVENT_ESTABLISHED, 0)
            };
            peer.into_iter().for_each(|peer| self.tell(peer, answer, data.clone()));
            self.part(id);
            return Ok(());
        }
        let (peer, stage) = (
            peer.ok_or(libc::ECONNRESET)?,
            if self.is_iwarp() { Stage::Connected } else { Stage::Accepted },
        );
        let own = self.ids.get(id)?;
        (own.stage, own.ours) = (stage, terms);
        let caller = self.ids.get(peer)?;
        (caller.stage, caller.theirs) = (stage, terms);
        if !self.is_iwarp() {
            self.tell(peer, event(RDMA_CM_EVENT_CONNECT_RESPONSE, 0), data);
            return Ok(());
        }
        // There the kernel moves the pairs on by itself.
        for (id, data) in [(id, Vec::new()), (peer, data)] {
            let ((set, _), Terms { pair, reads }) =
                (self.pair_attributes(id, IBV_QPS_RTR)?, self.ids.get(id)?.ours);
            let pair = self.pairs.get(pair as Handle)?;
            pair.set = QpAttr {
                qp_state: IBV_QPS_RTS,
                qp_access_flags: pair.set.qp_access_flags,
                max_rd_atomic: reads,
                rq_psn: 0,
                ..set
            };
            (pair.connection, pair.is_muted) = (Some(id), id != peer);
            self.tell(id, event(RDMA_CM_EVENT_ESTABLISHED, 0), data);
        }
        Ok(())
    }

    fn reject(&mut self, id: Handle, data: Vec<u8>) {
        self.part(id).into_iter().for_each(|caller| self.turn_down(caller, REFUSED, data.clone()));
    }

    /// Leaves an id and its peer with no connection, and returns the peer.
    fn part(&mut self, id: Handle) -> Option<Handle> {
        let own = self.ids.get(id).ok()?;
        own.stage = Stage::Idle;
        let peer = own.peer.take()?;
        self.ids.get(peer).ok()?.peer = None;
        Some(peer)
    }

    fn pair_attributes(&mut self, id: Handle, qp_state: u32) -> Result<(QpAttr, i32), Errno> {
        let (profile, own) = (self.profile, self.ids.get(id)?);
        let (base, far) =
            (QpAttr { qp_state, port_num: 1, ..Default::default() }, own.to.and_then(|to| to.card));
        // Each side's first sequence number is made from its port.
        let [sq_psn, rq_psn] =
            [own.place, own.to].map(|place| place.map_or(0, |place| place.port.into()));
        Ok(match (qp_state, profile.network) {
            (IBV_QPS_INIT, Network::Iwarp) => (base, IBV_QP_ACCESS_FLAGS),
            (IBV_QPS_INIT, network) => {
                // IPoIB's interface is in the partition that the port is a full member of.
                let partition = own
                    .place
                    .ok_or(libc::EINVAL)?
                    .native
                    .map_or(PARTITIONS[1], |(partition, _)| partition);
                let index = PARTITIONS
                    .iter()
                    .position(|known| known & 0x7fff == partition & 0x7fff)
                    .ok_or(libc::ENOENT)?;
                let pkey_index = if network == Network::InfiniBand { index as u16 } else { 0 };
                let mask =
                    IBV_QP_PKEY_INDEX | IBV_QP_PORT | own.pick([IBV_QP_ACCESS_FLAGS, IBV_QP_QKEY]);
                (QpAttr { pkey_index, qkey: RDMA_UDP_QKEY, ..base }, mask)
            }
            (IBV_QPS_RTR, _) => {
                let (ah_attr, Terms { pair, reads }) =
                    (far.ok_or(libc::EINVAL)?.path(profile), own.theirs);
                (
                    QpAttr {
                        ah_attr,
                        dest_qp_num: pair,
                        rq_psn,
                        max_dest_rd_atomic: reads,
                        ..base
                    },
                    PATH_MASK,
                )
            }
            _ => (
                QpAttr {
                    sq_psn,
                    timeout: 19,
                    retry_cnt: 7,
                    max_rd_atomic: own.theirs.reads,
                    ..base
                },
                RETRY_MASK,
            ),
        })
    }

    /// Ends an iWARP connection, which fails both of its pairs.
    pub(super) fn close_stream(&mut self, id: Handle) {
        let Some(peer) = self.part(id) else { return };
        for id in [id, peer] {
            self.tell(id, event(RDMA_CM_EVENT_DISCONNECTED, 0), Vec::new());
            self.pairs
                .those(|pair| pair.connection == Some(id))
                .into_iter()
                .for_each(|pair| self.fail_pair(pair));
        }
    }

    pub(super) fn destroy_id(&mut self, id: Handle) {
        let Ok(&mut Id { file, stage, space, .. }) = self.ids.get(id) else { return };
        match stage {
            Stage::Listening { .. } => self
                .ids
                .those(|other| other.listener == Some(id))
                .into_iter()
                .for_each(|unread| self.destroy_id(unread)),
            Stage::Called => self.reject(id, Vec::new()),
            Stage::Connected if self.is_iwarp() => self.close_stream(id),
            Stage::Connected => self
                .part(id)
                .into_iter()
                .for_each(|peer| self.tell(peer, event(RDMA_CM_EVENT_DISCONNECTED, 0), Vec::new())),
            Stage::Calling | Stage::Accepted => {
                let is_told = space == RDMA_PS_TCP && !self.is_iwarp();
                let peer = self.part(id).filter(|_| is_told);
                peer.into_iter().for_each(|peer| {
                    self.tell(peer, event(RDMA_CM_EVENT_REJECTED, REFUSED[0]), Vec::new())
                });
            }
            Stage::Idle | Stage::Routed => {}
        }
        let _ = self.ids.remove(id);
        self.files
            .get(file)
            .into_iter()
            .for_each(|file| file.events.unread.retain(|(about, ..)| *about != id));
    }
}
