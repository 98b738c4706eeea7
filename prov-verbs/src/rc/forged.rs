//! Sends that no honest peer makes. These tests need a device.

use super::*;
use crate::Verbs;
use crate::sys::{Action, CmEvent, Request};
use crate::victim::{Victim, eventually, garbage, port, rounds};

struct Forger {
    transport: RcTransport,
    address: Address,
}

impl Forger {
    fn new() -> Self {
        let mut transport = RcTransport::new("verbs", port()).unwrap();
        Self { address: transport.bind(None).unwrap().1, transport }
    }

    /// Waits for a receive or else a send to complete on the link. It may have failed.
    fn await_completion(&mut self, index: usize, is_receive: bool) {
        let own = &mut self.transport;
        eventually(|| {
            own.refill().unwrap();
            own.fabric.drain();
            let done = own.fabric.polled.pop()?;
            (own.inbox.spend(&done) == is_receive && done.qp_num == own.links[index].pair.number)
                .then_some(())
        });
    }

    /// Has the victim connect, sends each immediate word with its bytes, and hangs up.
    fn misbehave(&mut self, victim: &Victim, sends: &[(u32, Vec<u8>)]) -> String {
        victim.engage(&self.address);
        let index = eventually(|| match self.transport.fabric.channel.next_event()? {
            (_, CmEvent::Request { id, data }) => Some(self.transport.accept(id, &data).unwrap()),
            _ => None,
        });
        self.await_completion(index, true);

        let own = &mut self.transport;
        let packets: Vec<_> =
            sends.iter().map(|(_, bytes)| own.fabric.packets.of([bytes.into()]).unwrap()).collect();
        let requests = sends.iter().zip(&packets).map(|((immediate, bytes), packet)| Request {
            action: Action::Send { immediate: *immediate },
            bytes: (!bytes.is_empty()).then_some(packet.segment),
        });
        // SAFETY: the packets outlive the pair, which is closed below.
        unsafe { own.links[index].pair.post(requests, 0) }.unwrap();
        self.await_completion(index, false);
        self.transport.close(LinkId(index));
        victim.cause()
    }
}

#[test]
fn an_unknown_kind_and_a_short_frame_or_note_are_named() {
    let (victim, mut forger) = (Victim::new(Verbs), Forger::new());
    for (kind, len) in [(4, 40), (1, FrameHeader::LEN - 1), (2, 3), (3, 0)] {
        let cause = forger.misbehave(&victim, &[(kind, vec![6; len])]);
        assert_eq!(cause, "it was cut off, having sent a malformed packet", "kind {kind}");
    }
}

#[test]
fn garbage_ends_only_its_own_link() {
    let (victim, mut forger) = (Victim::new(Verbs), Forger::new());
    for mut random in rounds() {
        let count = random.usize(1..8);
        let mut send = |_| {
            let credit = if random.bool() { 0 } else { random.u32(..) << 8 };
            let kind = if random.u8(..16) == 0 { random.u8(..) } else { random.u8(..4) };
            (credit | u32::from(kind), garbage(&mut random, PACKET))
        };
        forger.misbehave(&victim, &Vec::from_iter((0..count).map(&mut send)));
    }
}
