//! Packets that no honest peer sends. These tests need a device.

use fastrand::Rng;
use rustc_hash::FxHashSet;
use selvedge_core::provider::HeapArena;
use selvedge_engine::cause::{cut_off, other_version};

use super::*;
use crate::VerbsUd;
use crate::meddled::Meddled;
use crate::victim::{Victim, WATCHDOG, eventually, garbage, port, rounds};
use crate::work::WorkId;

struct Forger {
    transport: UdTransport,
    address: Address,
    names: FxHashSet<u64>,
    polled: VecDeque<crate::sys::WorkCompletion>,
}

impl Forger {
    fn new() -> Self {
        let mut transport =
            UdTransport::new("verbs-ud", port(), &[EndpointType::Rdm], Duration::MAX).unwrap();
        Self {
            address: transport.bind(None).unwrap().1,
            transport,
            names: FxHashSet::default(),
            polled: VecDeque::new(),
        }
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
        if let Some((_, CmEvent::Request { id, .. })) = own.fabric.next_event() {
            id.accept(own.outbox.pair.number, 0, &[]).unwrap();
        }
        own.refill().unwrap();
        own.fabric.drain();
        self.polled.extend(own.fabric.polled.iter_mut().map(|done| *done));
        own.fabric.polled.clear();
        let done = self.polled.pop_front()?;
        let id = WorkId::of(&done);
        if id.work != Work::Receive {
            own.outbox.complete(id, &mut own.fabric.staging.packets);
            return None;
        }
        own.inbox.spend(id);
        let (lead, _) = own
            .inbox
            .bytes(id, done.byte_len)
            .skip(AddressHandle::HEADER)
            .split_off::<Lead>()
            .unwrap();
        Some((own.return_route(lead, done).unwrap(), lead))
    }

    fn door_of(&self, victim: &Victim) -> U16 {
        self.transport.fabric.parse(victim.endpoint.address()).unwrap().port().into()
    }

    fn send(&mut self, route: Route, lead: &[u8], rest: &[u8]) {
        let own = &mut self.transport;
        let to = Action::Datagram { to: &own.handles[route.handle], queue_pair: route.queue_pair };
        own.outbox
            .stage(&mut own.fabric.staging, Work::Control, to, [lead.into(), rest.into()])
            .unwrap();
        own.post();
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
