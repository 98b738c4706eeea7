//! The provider on the software node, with a peer that is written on the raw API.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use proptest::prelude::*;
use proptest::sample::select;
use selvedge::scif::{Connection, Node, PeerPages, Port, Protection, SoftwareNode, Token, Window};
use selvedge::{Address, Hints, Scif};
use selvedge_engine::ring::Channel;

use crate::mangle::{Damage, damage, garbage, seeded};
use crate::victim::{Victim, WATCHDOG, fresh_name};

const GREETING: &[u8] = b"selvedge\x04";
const BELL: u8 = 1;
const WANT_BULK: u8 = 2;
const BULK: u8 = 3;
const FREED: u8 = 4;
const BULK_WINDOW: usize = 1 << 20;
const RING_START: usize = 4096;

const ACCEPT: u64 = 3;

/// Starts a frame with a payload of `len` bytes, on this cache line of the victim's ring.
fn put_frame(far: &PeerPages, line: usize, len: u64, header: [u64; 3]) {
    let (start, mark) = (RING_START + 64 * line, len << 32 | (64 * line as u64 + 1));
    for (index, word) in (1..).zip(header).chain([(0, mark)]) {
        far.store(start + 8 * index, word).unwrap();
    }
}

struct Link {
    victim: Victim,
    connection: Connection,
    /// The peer's flags, and the ring that the victim writes.
    near: Window,
    bulk: Window,
}

impl Link {
    fn new(victim_dials: bool) -> Self {
        let software = SoftwareNode::new().name(fresh_name());
        let provider = Scif::new().software(software.clone());
        let mut victim = Victim::new(provider, &Hints::new().domain("software"));
        let bound = Node::from(software).bind(Port::ANY).unwrap();
        let connection = if victim_dials {
            let listener = bound.listen(1).unwrap();
            let address = Address::new("scif", listener.address()).unwrap();
            victim.engage(&address, selvedge::Token::from_key(1), BULK_WINDOW + 100_000);
            listener.accept().unwrap()
        } else {
            let to = victim.node.endpoint.address().location().parse().unwrap();
            let connecting = bound.start_connect(to).unwrap();
            victim.until(|_| connecting.poll(Some(Default::default())).unwrap().then_some(()));
            connecting.finish().unwrap()
        };
        let [near, bulk] = [Channel::END_SIZE, BULK_WINDOW]
            .map(|len| connection.register(len, Protection::all()).unwrap());
        Self { victim, connection, near, bulk }
    }

    fn greeting(&self) -> Vec<u8> {
        [GREETING, &self.near.token().to_bytes()].concat()
    }

    fn bulk_note(&self) -> Vec<u8> {
        [&[BULK][..], &self.bulk.token().to_bytes()].concat()
    }

    fn hear(&mut self, len: usize) -> Vec<u8> {
        let (mut bytes, mut heard) = (vec![0; len], 0);
        self.victim.until(|_| {
            heard += self.connection.try_recv(&mut bytes[heard..]).unwrap();
            (heard == len).then_some(())
        });
        bytes
    }

    /// Greets, accepts, and maps the victim's flags and the ring that it reads.
    fn open(&mut self) -> PeerPages {
        self.connection.send_all(&self.greeting()).unwrap();
        let token = Token::from_bytes(&self.hear(GREETING.len() + Token::LEN)[GREETING.len()..]);
        let far = self.connection.map(token.unwrap().at(0), Channel::END_SIZE).unwrap();
        put_frame(&far, 0, 8, [ACCEPT, 0, 0]);
        self.connection.send_all(&[BELL]).unwrap();
        far
    }

    /// Lets the victim's write fill the bulk window, which is too small for it.
    fn start_bulk(&mut self) {
        assert_eq!(self.hear(1), [WANT_BULK]);
        self.connection.send_all(&self.bulk_note()).unwrap();
        self.victim.until(|_| (self.bulk.load(BULK_WINDOW - 4096).unwrap() != 0).then_some(()));
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_peer_that_fills_its_ring_with_garbage_is_cut_off(
        (is_midway, spoils_flags) in any::<(bool, bool)>(),
        garbage in garbage(),
    ) {
        let mut link = Link::new(true);
        let far = link.open();
        if is_midway {
            link.start_bulk();
        }
        link.victim.chat(300_000);
        let (pages, start) = if spoils_flags { (&*link.near, 0) } else { (&*far, RING_START) };
        pages.copy_in(start, &garbage.bytes(Channel::END_SIZE - start)).unwrap();
        let cause = link.victim.cause();
        prop_assert!(cause.starts_with("it was cut off, having"), "{cause}");
    }

    #[test]
    fn a_frame_may_not_point_outside_the_bulk_window(
        place in prop::array::uniform2(select(&[0, 1, 256, 1 << 18, (1 << 20) - 1, 1 << 20, 1 << 63, u64::MAX])),
        (len, has_window) in (0..=100u64, prop::bool::weighted(0.9)),
    ) {
        let mut link = Link::new(true);
        let far = link.open();
        if has_window {
            link.start_bulk();
            link.connection.send_all(&[WANT_BULK]).unwrap();
            prop_assert_eq!(link.hear(1 + Token::LEN)[0], BULK);
        }
        // A header of zeroes follows, so that even a frame inside the window is malformed.
        put_frame(&far, 1, len, [0, place[0], place[1]]);
        let cause = link.victim.cause();
        prop_assert!(cause.starts_with("it was cut off, having"), "{cause}");
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_peer_with_bad_notes_or_tokens_is_cut_off(
        victim_dials in any::<bool>(),
        greeting_damage in prop::option::weighted(0.4, damage()),
        notes in prop::collection::vec((select(&[BELL, WANT_BULK, BULK, BULK, FREED, 0]), damage()), 0..5),
    ) {
        let mut link = Link::new(victim_dials);
        let later = notes.iter().map(|(kind, damage): &(u8, Damage)| match *kind {
            0 => link.greeting(),
            BULK => damage.to(link.bulk_note()),
            _ => vec![*kind],
        });
        let first = greeting_damage.unwrap_or_default().to(link.greeting());
        for note in Vec::from_iter([first].into_iter().chain(later).chain([vec![0xff; 40]])) {
            // It may have been cut off already.
            let _ = link.connection.send_all(&note);
            link.victim.assert_serves_its_friend(8);
        }
        link.victim.until(|_| link.connection.try_recv(&mut [0; 100]).err());
        if victim_dials {
            prop_assert_ne!(link.victim.cause(), "it closed or its process ended");
        }
    }
}

#[test]
fn a_flood_of_bells_does_not_starve_other_peers() {
    let (mut link, is_over, start) = (Link::new(true), AtomicBool::new(false), Instant::now());
    link.open();
    // A plain write knows no limit but the socket's.
    let flood = |byte| rustix::io::write(&link.connection, &[byte; 8192]);
    while flood(BELL).is_ok() {}
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) && start.elapsed() < WATCHDOG {
                let _ = flood(BELL).inspect_err(|_| thread::yield_now());
            }
        });
        link.victim.assert_serves_its_friend(8);
        is_over.store(true, Relaxed);
    });
    assert!(start.elapsed() < WATCHDOG, "the good peer was served only after the flood");
    link.victim.until(|_| flood(0xff).ok());
    assert_eq!(link.victim.cause(), "it was cut off, having sent a malformed note");
}
