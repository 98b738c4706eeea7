//! A transport unlike shared memory: tiny frames, a short pipe, seldom a single copy, and a frame is
//! safe only once the other side has taken it. Nothing moves unless a test reads a queue.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Barrier};

use parking_lot::Mutex;
use selvedge_core::provider::{EventFd, HeapArena};
use selvedge_core::{Address, Buffer, Capabilities, Domain, DomainOptions, Error, Result};
use selvedge_engine::{
    FrameHeader, LinkId, Offer, Outgoing, PortId, Rest, Shape, Sink, Transport, open_domain,
};

const PIPE_FRAMES: usize = 3;
const SHAPE: Shape = Shape::new(Shape::MIN_PAYLOAD).share(0).settles_later();

/// A look-up of `sim://slow` waits here twice.
pub static SLOW_LOOK_UP: Barrier = Barrier::new(2);

pub type Frame = (FrameHeader, Vec<u8>);

/// One end of a link. Ends come in pairs, at an even index and the next.
#[derive(Default)]
struct End {
    /// `None` once closed, or if nobody was listening.
    host: Option<usize>,
    unaccepted: Option<PortId>,
    inbox: VecDeque<Frame>,
    settled: u64,
    blocked: bool,
    reported_down: bool,
    is_watched: bool,
}

#[derive(Default)]
struct State {
    hosts: usize,
    ports: Vec<Option<(Address, usize)>>,
    ends: Vec<End>,
    offered: Vec<Vec<u8>>,
    /// So many bytes can be pulled before pulls fail.
    pullable: usize,
    pulls_slowly: bool,
    confirms: bool,
    probes: bool,
}

#[derive(Clone, Default)]
pub struct Network(Arc<Mutex<State>>);

impl Network {
    /// One whose greetings are answered, if `confirms`.
    pub fn new(confirms: bool) -> Self {
        Self(Arc::new(Mutex::new(State { confirms, ..State::default() })))
    }

    /// One whose engines must say which links to probe.
    pub fn probing() -> Self {
        Self(Arc::new(Mutex::new(State { probes: true, ..State::default() })))
    }

    pub fn host(&self) -> Host {
        let mut state = self.0.lock();
        state.hosts += 1;
        let shape = if state.confirms { SHAPE.confirms() } else { SHAPE };
        let shape = if state.probes { shape.probes() } else { shape };
        Host { network: self.clone(), number: state.hosts, shape, fd: EventFd::new().unwrap() }
    }

    pub fn domain(&self) -> Arc<dyn Domain> {
        let offers = SHAPE.offers("sim", "sim", "sim", Capabilities::LOCAL_COMM);
        open_domain(self.host(), HeapArena, &offers[0], &DomainOptions::new()).unwrap()
    }

    pub fn allow_pulls(&self, bytes: usize, slowly: bool) {
        let mut state = self.0.lock();
        (state.pullable, state.pulls_slowly) = (bytes, slowly);
    }

    /// Changes the `choice`th frame in flight, if there is any.
    pub fn damage(&self, choice: usize, change: impl FnOnce(&mut Frame)) {
        let mut state = self.0.lock();
        let mut frames: Vec<_> = state.ends.iter_mut().flat_map(|end| &mut end.inbox).collect();
        let count = frames.len().max(1);
        frames
            .get_mut(choice % count)
            .into_iter()
            .zip([change])
            .for_each(|(frame, change)| change(frame));
    }
}

pub struct Host {
    pub network: Network,
    number: usize,
    shape: Shape,
    fd: EventFd,
}

/// For a test that plays a peer itself, with no engine.
impl Host {
    /// Its open links, oldest first, and whether the other side of each is open too.
    pub fn links(&self) -> Vec<(LinkId, bool)> {
        let ends = &self.network.0.lock().ends;
        let own = (0..ends.len()).filter(|index| ends[*index].host == Some(self.number));
        own.map(|index| (LinkId(index), ends[index ^ 1].host.is_some())).collect()
    }

    pub fn take(&self, LinkId(index): LinkId) -> VecDeque<Frame> {
        let ends = &mut self.network.0.lock().ends;
        ends[index ^ 1].settled += ends[index].inbox.len() as u64;
        std::mem::take(&mut ends[index].inbox)
    }

    /// Whether the other side has asked for probes.
    pub fn is_watched(&self, LinkId(index): LinkId) -> bool {
        self.network.0.lock().ends[index ^ 1].is_watched
    }

    pub fn unwatch(&self, LinkId(index): LinkId) {
        self.network.0.lock().ends[index ^ 1].is_watched = false;
    }

    /// Sends a frame, whatever its length and however full the pipe.
    pub fn put(&self, LinkId(index): LinkId, frame: Frame) {
        self.network.0.lock().ends[index ^ 1].inbox.push_back(frame);
    }
}

impl Transport for Host {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    fn look_up(address: &Address) -> Result<Address> {
        if address.location() == "slow" {
            (0..2).for_each(|_| _ = SLOW_LOOK_UP.wait());
        }
        Ok(address.clone())
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        Ok(address.clone())
    }

    fn anonymous(&mut self) -> Result<Address> {
        Address::new("sim", "anonymous")
    }

    fn bind(&mut self, wanted: Option<&Address>) -> Result<(PortId, Address)> {
        let ports = &mut self.network.0.lock().ports;
        let address = wanted.cloned().map_or_else(|| Address::new("sim", ports.len()), Ok)?;
        if ports.iter().flatten().any(|(bound, _)| *bound == address) {
            return Err(Error::AddressInUse(address));
        }
        ports.push(Some((address.clone(), self.number)));
        Ok((PortId(ports.len() - 1), address))
    }

    fn unbind(&mut self, port: PortId) {
        let mut state = self.network.0.lock();
        state.ports[port.0] = None;
        state
            .ends
            .iter_mut()
            .filter(|end| end.unaccepted == Some(port))
            .for_each(|end| end.host = None);
    }

    fn connect(&mut self, _from: Option<PortId>, address: &Address) -> Result<LinkId> {
        let mut state = self.network.0.lock();
        let port = state
            .ports
            .iter()
            .position(|port| port.as_ref().is_some_and(|(bound, _)| bound == address));
        let host = port.and_then(|port| Some(state.ports[port].as_ref()?.1));
        let ends = [
            End { host: Some(self.number), ..End::default() },
            End { host, unaccepted: port.map(PortId), ..End::default() },
        ];
        state.ends.extend(ends);
        Ok(LinkId(state.ends.len() - 2))
    }

    fn close(&mut self, LinkId(index): LinkId) {
        let ends = &mut self.network.0.lock().ends;
        assert!(ends[index].host.take().is_some(), "a link was closed twice");
        ends[index ^ 1].inbox.clear();
    }

    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        assert!(frame.payload_len() <= Shape::MIN_PAYLOAD, "a frame is over the MTU");
        let ends = &mut self.network.0.lock().ends;
        assert_eq!(ends[index].host, Some(self.number), "a closed link was used");
        let has_room = ends[index ^ 1].inbox.len() < PIPE_FRAMES;
        // A refusal is owed its report even if a later frame gets through.
        ends[index].blocked |= !has_room;
        if has_room {
            ends[index ^ 1]
                .inbox
                .push_back((frame.header, [frame.prefix, &frame.body.to_vec()].concat()));
        }
        has_room
    }

    fn flush(&mut self) {}

    fn watch(&mut self, LinkId(index): LinkId) {
        self.network.0.lock().ends[index].is_watched = true;
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let ends = &mut self.network.0.lock().ends;
        let own: Vec<_> =
            (0..ends.len()).filter(|index| ends[*index].host == Some(self.number)).collect();
        for index in own {
            let link = LinkId(index);
            ends[index].unaccepted.take().into_iter().for_each(|port| sink.accepted(link, port));
            if let frames @ 1.. = std::mem::take(&mut ends[index].settled) {
                sink.settled(link, frames);
                if std::mem::take(&mut ends[index].blocked) {
                    sink.writable(link);
                }
            }
            while let Some((header, payload)) = ends[index].inbox.pop_front() {
                ends[index ^ 1].settled += 1;
                sink.frame(link, header, (&payload).into());
            }
            if ends[index ^ 1].host.is_none()
                && !std::mem::replace(&mut ends[index].reported_down, true)
            {
                sink.down(link, "it closed".into());
            }
        }
        false
    }

    fn service(&mut self, _: &mut impl Sink) {}

    fn offer(&mut self, _: LinkId, buffer: &Buffer) -> Option<Offer> {
        let mut state = self.network.0.lock();
        (state.pullable > 0).then(|| {
            state.offered.push(buffer.to_vec());
            Offer([state.offered.len() as u64 - 1; 3])
        })
    }

    fn pulls_slowly(&self, _: LinkId, _: Offer) -> bool {
        self.network.0.lock().pulls_slowly
    }

    fn pull(
        &mut self,
        _: LinkId,
        offer: Offer,
        at: usize,
        len: usize,
        into: &mut Buffer,
    ) -> Option<usize> {
        let mut state = self.network.0.lock();
        state.pullable = state.pullable.checked_sub(len)?;
        into.write_at(at, state.offered.get(offer.0[0] as usize)?.get(at..at + len)?.into());
        Some(len)
    }

    fn arm(&mut self) -> Rest {
        Rest::Busy
    }
}
