//! A process that is never signalled, and whose echoes must keep coming.

use std::thread;
use std::time::{Duration, Instant};

use selvedge::{
    Address, Buffer, Completion, CompletionKind, EndpointType, Message, PeerId, Receive,
};

use super::ledger::Purpose;
use super::station::{Station, Waiting};
use crate::payload::{Source, Stamp};
use crate::process::Line;
use crate::site::Site;
use crate::{dice, spread};

/// In the order of the bystander's addresses.
pub const TYPES: [EndpointType; 2] = [EndpointType::Rdm, EndpointType::Dgram];
const TAG: u64 = u64::MAX;
const LONGEST: usize = 64 << 10;
/// When a datagram is taken for lost.
const REPEAT: Duration = Duration::from_millis(10);

pub fn serve(site: &Site, mut line: Line) {
    let offered = TYPES.into_iter().filter(|kind| site.offer(*kind).is_some());
    let stations: Vec<_> =
        offered.map(|kind| Station::open(site, kind, Waiting::Block, 1 << 20)).collect();
    let addresses: Vec<_> =
        stations.iter().map(|station| station.endpoint.address().to_string()).collect();
    line.tell(&addresses);
    thread::scope(|scope| stations.iter().for_each(|station| drop(scope.spawn(|| echo(station)))));
}

fn echo(Station { endpoint, queue, .. }: &Station) {
    loop {
        endpoint.recv(Receive::pooled(LONGEST).tag(TAG)).unwrap();
        // A send that fails shows as an echo that never comes.
        let entries = std::iter::from_fn(|| queue.next(None).unwrap());
        let mut ping = { entries }.find(|entry| entry.kind() == CompletionKind::Recv).unwrap();
        assert_eq!(ping.error(), None);
        let reply =
            Message::new(ping.take_buffer().unwrap()).to(endpoint.insert_sender(&ping).unwrap());
        endpoint.send(reply.tag(TAG).data(ping.data().unwrap())).unwrap();
    }
}

/// The survivor's side of the exchange.
pub struct Pings {
    pub peer: PeerId,
    pub echoes: u64,
    sent: u32,
    /// When the ping that awaits its echo left.
    awaited: Option<Instant>,
    is_lossy: bool,
}

impl Pings {
    pub fn new(station: &Station, address: &Address) -> Self {
        let peer = station.endpoint.peers().insert(address).unwrap();
        let is_lossy = station.domain.info().endpoint_type == EndpointType::Dgram;
        Self { peer, echoes: 0, sent: 0, awaited: None, is_lossy }
    }

    /// Keeps one ping under way, or if the echoes are `enough`, only sees the last one through.
    /// Returns when it must be called again.
    pub fn tend(&mut self, station: &mut Station, enough: bool) -> Option<Duration> {
        let (endpoint, longest) =
            (station.endpoint.clone(), LONGEST.min(station.limits().max_message));
        let is_due = self.awaited.map_or(!enough, |left| self.is_lossy && left.elapsed() > REPEAT);
        if is_due {
            let mut dice = dice(self.sent.into());
            if self.awaited.replace(Instant::now()).is_none() {
                let room = Source::Either.alloc(&*station.domain, longest, &mut dice);
                station.recv(&*endpoint, Purpose::Bystander, room, (Some(self.peer), TAG)).unwrap();
            }
            self.sent += 1;
            let stamp = Stamp { number: self.sent, len: spread(&mut dice, 0, longest) };
            let payload = (stamp, Source::Either.alloc(&*station.domain, stamp.len, &mut dice));
            let dress = |ping: Message| ping.to(self.peer).tag(TAG);
            station.send(&*endpoint, Purpose::Bystander, payload, dress).unwrap();
        }
        self.is_lossy.then_some(REPEAT)
    }

    pub fn on_entry(&mut self, entry: &Completion, buffer: &Buffer) {
        assert_eq!(entry.error(), None, "the bystander's traffic failed");
        if entry.kind() == CompletionKind::Recv {
            let number = Stamp::of(entry, buffer).number;
            assert!(number == self.sent || self.is_lossy, "echo {number} of ping {}", self.sent);
            (self.echoes, self.awaited) = (self.echoes + 1, None);
        }
    }
}
