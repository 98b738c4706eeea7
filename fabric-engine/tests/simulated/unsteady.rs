//! A network on which connections break and hosts die. Nothing moves unless a test reads a queue.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use selvedge_core::provider::{EventFd, HeapArena, Span};
use selvedge_core::{Address, Capabilities, Domain, DomainOptions, Result};
use selvedge_engine::cause::{ABSENT, ENDED};
use selvedge_engine::{
    Cause, CauseKind, LinkId, Outgoing, PortId, Rest, Shape, Sink, Transport, open_domain,
};

use crate::link::Frame;

const PIPE_FRAMES: usize = 4;
const GIVEN_UP: Cause = Cause::fixed(CauseKind::Unreachable, "it was given up");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// As tcp: greetings are answered, a frame settles once it has left, and a reset loses what is on its way.
    Stream,
    /// As shm: a dialer sends at once, and can see what a dead peer never read.
    Ring,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Up,
    /// The last frame in the inbox is cut after so many bytes.
    Reset(usize),
    Interrupted,
    GivenUp,
    Down,
}

#[derive(Default)]
struct End {
    /// `None` once closed.
    host: Option<usize>,
    other: Option<usize>,
    dialed: Option<Address>,
    unaccepted: Option<PortId>,
    inbox: VecDeque<Frame>,
    phase: Phase,
    unsettled: u64,
    is_blocked: bool,
}

#[derive(Default)]
struct State {
    is_dead: Vec<bool>,
    ports: Vec<Option<(Address, usize)>>,
    ends: Vec<End>,
}

impl State {
    /// Makes the acceptor's end of a call, if anything listens.
    fn call(&mut self, from: usize) {
        let is_there = |port: &Option<(Address, usize)>| {
            port.as_ref().map(|(bound, _)| bound) == self.ends[from].dialed.as_ref()
        };
        let port = self.ports.iter().position(is_there);
        self.ends[from].other = port.map(|_| self.ends.len());
        let host = port.and_then(|port| Some(self.ports[port].as_ref()?.1));
        self.ends.push(End {
            host,
            other: Some(from),
            unaccepted: port.map(PortId),
            ..End::default()
        });
    }
}

#[derive(Clone)]
pub struct Network(Medium, Arc<Mutex<State>>);

impl Network {
    pub fn new(medium: Medium) -> Self {
        Self(medium, Arc::default())
    }

    /// A new host's number and domain.
    pub fn host(&self, options: &DomainOptions) -> (usize, Arc<dyn Domain>) {
        let number = self.1.lock().is_dead.len();
        self.1.lock().is_dead.push(false);
        let host = Host { network: self.clone(), number, fd: EventFd::new().unwrap() };
        let offers = host.shape().offers("sim", "sim", "sim", Capabilities::LOCAL_COMM);
        (number, open_domain(host, HeapArena, &offers[0], options).unwrap())
    }

    pub fn kill(&self, host: usize) {
        let mut state = self.1.lock();
        state.is_dead[host] = true;
        state.ports.iter_mut().for_each(|port| drop(port.take_if(|(_, owner)| *owner == host)));
        state.ends.iter_mut().for_each(|end| _ = end.host.take_if(|owner| *owner == host));
    }

    /// Breaks one of the connections whose ends both live, and loses some of what is on its way.
    pub fn reset(&self, random: &mut fastrand::Rng) {
        let ends = &mut self.1.lock().ends;
        let is_up = |index: usize| ends[index].host.is_some() && ends[index].phase == Phase::Up;
        let up: Vec<_> = (0..ends.len())
            .filter_map(|index| Some([index, ends[index].other?]))
            .filter(|pair| pair.iter().copied().all(is_up))
            .collect();
        for index in random.choice(up).filter(|_| self.0 == Medium::Stream).into_iter().flatten() {
            let end = &mut ends[index];
            end.inbox.truncate(random.usize(0..=end.inbox.len()));
            (end.phase, end.other) = (Phase::Reset(random.usize(0..Shape::MIN_PAYLOAD)), None);
        }
    }

    /// Times out those of the broken links that are `chosen`.
    pub fn give_up(&self, mut chosen: impl FnMut() -> bool) {
        let ends = &mut self.1.lock().ends;
        ends.iter_mut()
            .filter(|end| end.phase == Phase::Interrupted && chosen())
            .for_each(|end| end.phase = Phase::GivenUp);
    }
}

struct Host {
    network: Network,
    number: usize,
    fd: EventFd,
}

impl Host {
    fn serve(&self, state: &mut State, index: usize, sink: &mut impl Sink) {
        let (link, end) = (LinkId(index), &mut state.ends[index]);
        end.unaccepted.take().into_iter().for_each(|port| sink.accepted(link, port));
        if let frames @ 1.. = mem::take(&mut end.unsettled) {
            sink.settled(link, frames);
        }
        while let Some((header, payload)) = end.inbox.pop_front() {
            match end.phase {
                Phase::Reset(cut) if end.inbox.is_empty() && cut < payload.len() => drop(
                    sink.begin_frame(link, header, Span::from(&payload).take(cut), payload.len()),
                ),
                _ => sink.frame(link, header, (&payload).into()),
            }
        }
        if mem::take(&mut end.is_blocked) {
            sink.writable(link);
        }
        let cause = match (end.phase, end.other) {
            (Phase::Reset(_), _) => {
                end.phase = Phase::Interrupted;
                return sink.interrupted(link);
            }
            (Phase::Interrupted, _) if end.dialed.is_some() => {
                end.phase = Phase::Up;
                state.call(index);
                if state.ends[index].other.is_some() {
                    return sink.writable(link);
                }
                ENDED
            }
            (Phase::GivenUp, _) => GIVEN_UP,
            (Phase::Up, None) => ABSENT,
            (Phase::Up, Some(other)) if state.ends[other].host.is_none() => {
                for (header, payload) in
                    state.ends[other].inbox.iter().filter(|_| self.network.0 == Medium::Ring)
                {
                    sink.unread(link, *header, payload.into());
                }
                ENDED
            }
            _ => return,
        };
        state.ends[index].phase = Phase::Down;
        sink.down(link, cause);
    }
}

impl Transport for Host {
    fn shape(&self) -> Shape {
        let shape = Shape::new(Shape::MIN_PAYLOAD).share(0).removal_grace(Duration::from_micros(1));
        if self.network.0 == Medium::Stream {
            shape.settles_later().confirms().resumes()
        } else {
            shape
        }
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        Ok(address.clone())
    }

    fn bind(&mut self, wanted: Option<&Address>) -> Result<(PortId, Address)> {
        let (ports, address) = (&mut self.network.1.lock().ports, wanted.unwrap());
        ports.push(Some((address.clone(), self.number)));
        Ok((PortId(ports.len() - 1), address.clone()))
    }

    fn unbind(&mut self, port: PortId) {
        let mut state = self.network.1.lock();
        state.ports[port.0] = None;
        state
            .ends
            .iter_mut()
            .filter(|end| end.unaccepted == Some(port))
            .for_each(|end| end.host = None);
    }

    fn connect(&mut self, _: Option<PortId>, address: &Address) -> Result<LinkId> {
        let mut state = self.network.1.lock();
        let index = state.ends.len();
        state.ends.push(End {
            host: Some(self.number),
            dialed: Some(address.clone()),
            ..End::default()
        });
        state.call(index);
        Ok(LinkId(index))
    }

    fn close(&mut self, LinkId(index): LinkId) {
        self.network.1.lock().ends[index].host = None;
    }

    fn hang_up(&mut self, LinkId(index): LinkId) {
        let end = &mut self.network.1.lock().ends[index];
        if self.network.0 == Medium::Stream && end.phase != Phase::Down {
            end.phase = Phase::GivenUp;
        }
    }

    fn send(&mut self, LinkId(index): LinkId, frame: Outgoing<'_>) -> bool {
        let mut state = self.network.1.lock();
        let (is_dead, ends) = (state.is_dead[self.number], &mut state.ends);
        // Nothing shows yet that the connection is broken, so the frame is taken, and lost.
        let is_lost = matches!(ends[index].phase, Phase::Reset(_));
        let other =
            ends[index].other.filter(|other| !is_dead && ends[*other].inbox.len() < PIPE_FRAMES);
        other.into_iter().for_each(|other| {
            ends[other]
                .inbox
                .push_back((frame.header, [frame.prefix, &frame.body.to_vec()].concat()))
        });
        let is_taken = is_lost || other.is_some();
        ends[index].is_blocked |= !is_taken;
        ends[index].unsettled += u64::from(is_taken && self.network.0 == Medium::Stream);
        is_taken
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        let mut state = self.network.1.lock();
        for index in 0..state.ends.len() {
            if state.ends[index].host == Some(self.number) && !state.is_dead[self.number] {
                self.serve(&mut state, index, sink);
            }
        }
        false
    }

    fn arm(&mut self) -> Rest {
        Rest::Busy
    }
}
