//! Packets that no honest peer sends. These tests need a device.

use fastrand::Rng;
use rustc_hash::FxHashSet;
use selvedge_core::provider::HeapArena;
use selvedge_engine::CauseKind;

use super::*;
use crate::VerbsUd;
use crate::meddled::Meddled;
use crate::victim::{Victim, WATCHDOG, eventually, garbage, port, rounds};

struct Forger {
    transport: UdTransport,
    address: Address,
    names: FxHashSet<u64>,
}

impl Forger {
    fn new() -> Self {
        let mut transport =
            UdTransport::new("verbs-ud", port(), &[EndpointType::Rdm], Duration::MAX).unwrap();
        Self { address: transport.bind(None).unwrap().1, transport, names: FxHashSet::default() }
    }

    /// Has the victim open a link. Returns the way back, and the lead of an honest answer.
    fn meet(&mut self, victim: &Victim) -> (Route, Lead) {
        victim.engage(&self.address);
        let (route, lead) = eventually(|| {
            self.hear().filter(|(_, lead)| lead.door != 0 && self.names.insert(lead.name.get()))
        });
        let name = (lead.name.get() ^ 1).into();
        (route, Lead { door: U16::ZERO, name, header: Header::default(), ..lead })
    }

    /// The lead of a packet that has come, and the way back.
    fn hear(&mut self) -> Option<(Route, Lead)> {
        let own = &mut self.transport;
        if let Some((_, CmEvent::Request { id, .. })) = own.fabric.channel.next_event() {
            id.accept(own.pair.number, 0, &[]).unwrap();
        }
        own.refill().unwrap();
        own.fabric.drain();
        let done = own.fabric.polled.pop()?;
        if !is_receive(&done) {
            own.on_sent(done.wr_id);
            return None;
        }
        own.inbox.spend(&done);
        let (active, datagram) = (&own.fabric.active, own.inbox.bytes(&done));
        let (lead, _) = datagram.skip(AddressHandle::HEADER).split_off::<Lead>().unwrap();
        let path = AddressHandle::return_path(&active.device, active.port.number, done, datagram);
        Some((own.learn(path.unwrap(), done.src_qp).unwrap(), lead))
    }

    fn door_of(&self, victim: &Victim) -> U16 {
        self.transport.fabric.parse(victim.endpoint.address()).unwrap().port().into()
    }

    fn send(&mut self, route: Route, lead: &[u8], rest: &[u8]) {
        let packet = self.transport.fabric.packets.of([lead.into(), rest.into()]).unwrap();
        self.transport.sends.push_back((route, packet));
        self.transport.post();
    }
}

/// A header whose numbers are mostly within the window.
fn header(random: &mut Rng) -> Header {
    let mut number =
        || [random.u64(..3), random.u64(..70), random.u64(..)][random.usize(..3)].to_le();
    zerocopy::transmute!([number(), number(), number()])
}

#[test]
fn another_version_and_a_short_frame_are_named() {
    let (victim, mut forger) = (Victim::new(VerbsUd), Forger::new());
    let (route, lead) = forger.meet(&victim);
    forger.send(route, Lead { version: VERSION + 1, ..lead }.as_bytes(), &[]);
    assert_eq!(victim.cause(), other_version("verbs-ud", VERSION + 1, VERSION));

    let (route, lead) = forger.meet(&victim);
    forger.send(route, lead.as_bytes(), &[6; FrameHeader::LEN - 1]);
    assert_eq!(victim.cause(), cut_off("a malformed packet"));
}

#[test]
fn garbage_ends_only_its_own_link() {
    let (victim, mut forger) = (Victim::new(VerbsUd), Forger::new());
    let door = forger.door_of(&victim);
    for mut random in rounds() {
        let (route, honest) = forger.meet(&victim);
        for _ in 0..random.usize(1..20) {
            let mut lead = Lead { header: header(&mut random), ..honest };
            if random.u8(..4) == 0 {
                (lead.door, lead.name) = (door, random.u64(..).into());
            }
            let len = if random.u8(..8) == 0 {
                random.usize(..size_of::<Lead>())
            } else {
                size_of::<Lead>()
            };
            forger.send(route, &lead.as_bytes()[..len], &garbage(&mut random, 400));
        }
        forger.send(route, Lead { is_reset: 1, ..honest }.as_bytes(), &[]);
        let cause = victim.cause();
        assert!(!cause.contains("silent"), "{cause}");
    }
}

#[test]
fn a_link_whose_opener_never_greets_is_ended() {
    let (victim, mut forger) = (Victim::new(VerbsUd), Forger::new());
    let (route, honest) = forger.meet(&victim);
    let opening = Lead { door: forger.door_of(&victim), name: 2.into(), ..honest };
    forger.send(route, opening.as_bytes(), &[]);
    eventually(|| forger.hear().filter(|(_, lead)| lead.name == 3 && lead.is_reset == 1));
}

#[test]
fn a_link_that_is_down_acknowledges_nothing() {
    let transport = UdTransport::new("verbs-ud", port(), &[EndpointType::Rdm], WATCHDOG).unwrap();
    Meddled::new(VerbsUd, transport, HeapArena)
        .assert_a_late_send_fails(|own| own.fail_all("a test ended it".into()));
}

#[test]
fn another_mtu_is_named_before_any_packet_is_sent() {
    let (victim, forger) = (Victim::new(VerbsUd), Forger::new());
    let own = &forger.transport;
    let mut introduction = own.witnesses.introduction;
    introduction.mtu = 512.into();
    victim.engage(&forger.address);
    let cause = std::thread::scope(|scope| {
        let (victim, channel) = (scope.spawn(|| victim.cause()), &own.fabric.channel);
        // A slow answer is asked for again.
        while !victim.is_finished() {
            if let Some((_, CmEvent::Request { id, .. })) = channel.next_event() {
                id.accept(own.pair.number, 0, introduction.as_bytes()).unwrap();
            }
            std::thread::yield_now();
        }
        victim.join().unwrap()
    });
    assert_eq!(cause.kind(), CauseKind::Incompatible);
    assert!(cause.contains("MTU is 512 bytes"), "{cause}");
}
