//! A channel between two real endpoints, which the test holds too, and overwrites.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use selvedge::{Address, Hints, Shm};
use selvedge_engine::ring::Channel;

use crate::mangle::{Damage, damage, garbage, seeded};
use crate::unix::{Place, Socket};
use crate::victim::{Node, Partner, Victim, fresh_name};

/// More than a ring and its bays hold, so that it takes several turns.
const LEN: usize = 1200 << 10;
const RING: usize = 64 << 10;
const CONTROL: Range<usize> = 0..4096;
const RINGS: Range<usize> = CONTROL.end..CONTROL.end + 2 * RING;
const INBOUND_RING: Range<usize> = RINGS.start + RING..RINGS.end;
const ALL: Range<usize> = 0..Channel::SIZE;
const LINE: usize = 64;

struct Tapped {
    victim: Victim,
    partner: Partner,
    sockets: [Socket; 2],
    channel: File,
}

impl Tapped {
    fn new(shm: Shm) -> Self {
        let mut victim = Victim::new(shm.clone(), &Hints::new());
        let partner = Partner::new(Node::open(shm, &Hints::new()), &victim, LEN);
        let address = Address::new("shm", fresh_name()).unwrap();
        let door = Place::of_shm(&address).listen();
        victim.engage(&address, partner.region.token(), LEN);
        let sockets = [door.accept(), Place::of_shm(partner.node.endpoint.address()).dial(None)];
        let (note, mut fds) = sockets[0].receive().unwrap();
        sockets[1].send(&note, &fds);
        Self { victim, partner, sockets, channel: fds.remove(0).into() }
    }

    fn relay_notes(&self) {
        for side in 0..2 {
            while let Ok((note, fds)) = self.sockets[side].receive() {
                self.sockets[1 - side].send(&note, &fds);
            }
        }
    }

    /// Leaves the partner's latest frames unread.
    fn turn(&mut self) {
        self.victim.turn();
        self.relay_notes();
        self.partner.turn();
        self.relay_notes();
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        self.channel.write_all_at(bytes, at as u64).unwrap();
    }

    /// Damages a line that is in use: a frame's start, or an index or flag.
    fn damage(&self, choice: Index, damage: &Damage) {
        let mut bytes = vec![0; RINGS.end];
        self.channel.read_exact_at(&mut bytes, 0).unwrap();
        // A mark's length is short, and the test's payloads have no zeroes.
        let lines = bytes.chunks(LINE).enumerate();
        let used: Vec<_> = lines.filter(|(_, line)| line[..8] != [0; 8] && line[7] == 0).collect();
        let (index, line) = choice.get(&used);
        self.write(index * LINE, &damage.to(line));
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_peer_that_fills_its_ring_with_garbage_is_cut_off(
        turns in select(&[0, 0, 1, 2, 3, 4]),
        range in select(&[ALL, INBOUND_RING, CONTROL]),
        garbage in garbage(),
    ) {
        let mut link = Tapped::new(Shm::new().cross_memory(false));
        link.victim.assert_serves_its_friend(8);
        (0..turns).for_each(|_| link.turn());
        prop_assert!(link.victim.waiting() > 1, "no transfer is under way");
        link.victim.chat(LEN / 2);
        link.write(range.start, &garbage.bytes(range.len()));
        let cause = link.victim.cause();
        prop_assert!(cause.starts_with("it was cut off, having"), "{cause}");
    }

    #[test]
    fn scattered_damage_to_a_busy_channel_ends_every_operation_once(
        cross_memory in any::<bool>(),
        turns in prop::collection::vec(prop::collection::vec((any::<Index>(), damage()), 0..4), 1..8),
    ) {
        let mut link = Tapped::new(Shm::new().cross_memory(cross_memory));
        link.victim.chat(LEN / 2);
        for damages in turns {
            link.turn();
            damages.iter().for_each(|(choice, damage)| link.damage(*choice, damage));
        }
        (0..3).for_each(|_| link.turn());
        drop(link.sockets);
        link.victim.cause();
    }
}
