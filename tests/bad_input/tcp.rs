//! A real peer's stream, cut anywhere and damaged on its way; and damaged datagrams.

use std::collections::VecDeque;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use selvedge::*;

use crate::mangle::{Damage, damage, seeded};
use crate::victim::{Node, Partner, Victim, WATCHDOG, eventually, pattern};

/// Past the eager limit, and more than one read takes.
const LEN: usize = 70_000;
/// What an acceptor says before its frames.
const GREETING: usize = 36;
const HANDSHAKE: usize = GREETING + 2;
/// What goes before a payload of this length.
fn lead(len: usize) -> usize {
    if len < 16 << 10 { 28 } else { 64 }
}

/// Stands between a victim and the partner that it dials.
struct Relay {
    victim: Victim,
    partner: Partner,
    streams: [TcpStream; 2],
    /// The partner's bytes that are not yet a whole frame, and how many parts came before.
    unfinished: Vec<u8>,
    parts: usize,
    /// What waits to be written to each side.
    waiting: [VecDeque<u8>; 2],
}

impl Relay {
    fn new(victims: Tcp) -> Self {
        let mut victim = Victim::new(victims, &Hints::new());
        let partner = Partner::new(Node::open(Tcp::new(), &Hints::new()), &victim, LEN);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = Address::new("tcp", listener.local_addr().unwrap()).unwrap();
        victim.engage(&address, partner.region.token(), LEN);
        let onward = TcpStream::connect(partner.node.endpoint.address().location()).unwrap();
        let streams = [listener.accept().unwrap().0, onward];
        for stream in &streams {
            stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true)).unwrap();
        }
        Self {
            victim,
            partner,
            streams,
            unfinished: Vec::new(),
            parts: 0,
            waiting: Default::default(),
        }
    }

    fn next_part(&mut self) -> Option<Vec<u8>> {
        let len = match self.parts {
            0 => GREETING,
            1 => HANDSHAKE - GREETING,
            _ => {
                let len = u32::from_le_bytes(*self.unfinished.first_chunk()?) as usize;
                lead(len) + len
            }
        };
        self.parts += usize::from(self.unfinished.len() >= len);
        (self.unfinished.len() >= len).then(|| self.unfinished.drain(..len).collect())
    }

    /// Gives the victim up to `most` bytes. The lead of the `target`th frame gets the damage.
    fn turn(&mut self, most: usize, target: usize, damage: &Damage) {
        self.victim.turn();
        self.partner.turn();
        // Each read and write ends when it would block, or once a side has been cut off.
        let mut onward = Vec::new();
        let _ = self.streams[0].read_to_end(&mut onward);
        let _ = self.streams[1].read_to_end(&mut self.unfinished);
        self.waiting[1].extend(onward);
        while let Some(mut part) = self.next_part() {
            if self.parts == 3 + target {
                let lead = lead(part.len() - lead(0));
                part.splice(..lead, damage.to(&part[..lead]));
            }
            self.waiting[0].extend(part);
        }
        for ((stream, waiting), most) in
            self.streams.iter_mut().zip(&mut self.waiting).zip([most, usize::MAX])
        {
            let (bytes, _) = waiting.as_slices();
            let written = stream.write(&bytes[..most.min(bytes.len())]).unwrap_or(0);
            waiting.drain(..written);
        }
    }
}

fn cuts() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![1..40usize, 1..40usize, 1..300usize, 1..LEN], 1..30)
        .prop_map(|cuts| [cuts, vec![20_000]].concat())
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_stream_may_be_cut_anywhere(cuts in cuts()) {
        let (mut relay, mut cuts) = (Relay::new(Tcp::new()), cuts.into_iter().cycle());
        eventually(|| {
            relay.turn(cuts.next()?, 0, &Damage::default());
            (relay.victim.waiting() == 1).then_some(())
        });
        for entry in &relay.victim.ended {
            prop_assert!(entry.error().is_none() && entry.bytes() == pattern(entry.len()), "{entry:?}");
        }
    }

    #[test]
    fn a_damaged_stream_ends_every_operation_once(cuts in cuts(), target in 0..14usize, damage in damage()) {
        // In the end, the victim calls the relay again for this long.
        let mut relay = Relay::new(Tcp::new().timeout(Duration::from_millis(250)));
        relay.victim.chat(LEN);
        for cut in cuts.into_iter().chain([usize::MAX; 30]) {
            relay.turn(cut, target, &damage);
        }
        drop(relay.streams);
        relay.victim.cause();
    }

    #[test]
    fn damaged_datagrams_are_dropped_or_harmless(
        datagrams in prop::collection::vec((damage(), prop::option::of(select(Vec::from_iter(0..16u8)))), 1..40),
    ) {
        let mut victim = Victim::new(Tcp::new(), &Hints::new().endpoint_type(EndpointType::Dgram));
        let (socket, mut valid) = (UdpSocket::bind("127.0.0.1:0").unwrap(), vec![0; 200]);
        let peer = victim.node.insert(&Address::new("tcp", socket.local_addr().unwrap()).unwrap());
        victim.node.endpoint.inject(Message::borrowed(&[1; 40]).to(peer).tag(7)).unwrap();
        socket.set_read_timeout(Some(WATCHDOG)).unwrap();
        let len = socket.recv(&mut valid).unwrap();
        valid.truncate(len);
        for (damage, kind) in datagrams {
            let mut datagram = valid.clone();
            datagram[2] = kind.unwrap_or(datagram[2]);
            let datagram = damage.to(datagram);
            socket.send_to(&datagram, victim.node.endpoint.address().location()).unwrap();
            victim.turn();
        }
        victim.assert_serves_its_friend(100);
    }
}
