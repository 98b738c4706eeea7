//! Sends that no honest peer makes. These tests need a device.

use std::time::Duration;

use selvedge_core::{Message, Peek, Receive};
use selvedge_engine::CauseKind;
use selvedge_engine::cause::cut_off;

use super::*;
use crate::Verbs;
use crate::arena::RegisteredArena;
use crate::meddled::{LINK, Meddled};
use crate::sys::{Action, CmEvent, CmId};
use crate::victim::{Victim, eventually, garbage, port, rounds};
use crate::work::{Work, WorkId};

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
    fn await_completion(&mut self, index: usize, of_a_receive: bool) {
        let own = &mut self.transport;
        eventually(|| {
            own.fabric.drain();
            let number = own.links[index].pair().number;
            let mut polled = own.fabric.polled.iter_mut();
            let done = polled.find(|done| {
                (WorkId::of(done).work == Work::Receive) == of_a_receive && done.qp_num == number
            })?;
            done.qp_num = 0;
            Some(())
        });
    }

    /// Has the victim dial, and returns its request with the private data.
    fn await_request(&mut self, victim: &Victim) -> (CmId, Vec<u8>) {
        victim.engage(&self.address);
        eventually(|| match self.transport.fabric.next_event()? {
            (_, CmEvent::Request { id, data }) => Some((id, data)),
            _ => None,
        })
    }

    /// Has the victim connect, sends each lead with its bytes, and hangs up.
    fn misbehave(&mut self, victim: &Victim, sends: &[(u32, Vec<u8>)]) -> Cause {
        let (id, data) = self.await_request(victim);
        let index = self.transport.accept(id, &data).unwrap();
        self.await_completion(index, true);

        let own = &mut self.transport;
        let (outbox, staging) = (&mut own.links[index].own.outbox, &mut own.fabric.staging);
        for (lead, bytes) in sends {
            outbox
                .stage(
                    staging,
                    Work::Control,
                    Action::Send,
                    [(&lead.to_le_bytes()).into(), bytes.into()],
                )
                .unwrap();
        }
        outbox.ask_for_signal();
        own.post(index);
        self.await_completion(index, false);
        self.transport.close(LinkId(index));
        victim.cause()
    }
}

#[test]
fn an_unknown_kind_and_a_short_frame_or_note_are_named() {
    let (victim, mut forger) = (Victim::new(Verbs), Forger::new());
    for (kind, len) in [(6, 40), (5, 3), (1, FrameHeader::LEN - 1), (2, 3), (3, 0), (4, 1)] {
        let cause = forger.misbehave(&victim, &[(kind, vec![6; len])]);
        assert_eq!(cause, cut_off("a malformed packet"), "kind {kind}");
    }
}

#[test]
fn a_listener_that_refuses_says_why() {
    let (victim, mut forger) = (Victim::new(Verbs), Forger::new());
    forger.await_request(&victim).0.reject(b"slv9").unwrap();
    assert_eq!(victim.cause().kind(), CauseKind::Incompatible);

    forger.transport.promised = forger.transport.fabric.completions.capacity;
    let (id, data) = forger.await_request(&victim);
    forger.transport.accept(id, &data).unwrap_err();
    assert_eq!(victim.cause().kind(), CauseKind::Rejected);
}

#[test]
fn garbage_ends_only_its_own_link() {
    let (victim, mut forger) = (Victim::new(Verbs), Forger::new());
    for mut random in rounds() {
        let count = random.usize(1..8);
        let mut send = |_| {
            let credit = if random.bool() { 0 } else { random.u32(..) << 8 };
            let kind = if random.u8(..16) == 0 { random.u8(..) } else { random.u8(..6) };
            (credit | u32::from(kind), garbage(&mut random, PACKET))
        };
        forger.misbehave(&victim, &Vec::from_iter((0..count).map(&mut send)));
    }
}

fn meddled() -> Meddled<RcTransport> {
    let transport = RcTransport::new("verbs", port()).unwrap();
    let arena = RegisteredArena::new(&transport.fabric.active);
    Meddled::new(Verbs, transport, arena)
}

#[test]
fn a_link_that_is_down_acknowledges_nothing() {
    meddled().assert_a_late_send_fails(|own| own.fail(LINK.0, "a test ended it".into()));
}

/// While the transport is locked, a message can arrive only by the peer's reading it.
#[test]
fn a_revoked_offer_is_not_read_and_a_later_one_is() {
    const LEN: usize = 100_000;
    let pair = meddled();
    let (own, honest) = (&pair.own, &pair.honest);
    let offer = |tag: u8| {
        let mut buffer = own.domain.alloc(LEN).unwrap();
        buffer.fill(tag);
        own.endpoint.send(Message::new(buffer).to(own.know(honest)).tag(u64::from(tag))).unwrap();
        eventually(|| honest.endpoint.peek(Peek::new().tag(u64::from(tag))).unwrap());
    };
    let receive = |tag: u8| honest.endpoint.recv(Receive::pooled(LEN).tag(u64::from(tag))).unwrap();
    let expect = |tag| assert!(honest.next().into_result().unwrap().bytes() == [tag; LEN]);
    offer(1);
    assert!(pair.transport().revoke(LINK));
    pair.transport().flush();
    [2, 3, 4].into_iter().for_each(offer);
    // This opens a pair, through which the first could be read too.
    receive(3);
    expect(3);

    let locked = pair.transport();
    [1, 4].into_iter().for_each(receive);
    expect(4);
    drop(locked);
    expect(1);

    let mut locked = pair.transport();
    assert!(locked.revoke(LINK));
    receive(2);
    assert!(honest.queue.next(Some(Duration::from_millis(300))).unwrap().is_none());
    locked.flush();
    drop(locked);
    expect(2);
}

#[test]
fn a_message_whose_read_is_revoked_comes_in_frames() {
    const LEN: usize = 100_000;
    let pair = meddled();
    let (own, honest) = (&pair.own, &pair.honest);
    honest.endpoint.send(Message::new(vec![7; LEN]).to(honest.know(own))).unwrap();
    eventually(|| own.endpoint.peek(Peek::new()).unwrap());
    // With no credit, the pair for the read can't be opened.
    let credit = mem::take(&mut pair.transport().links[LINK.0].credit);
    own.endpoint.recv(Receive::pooled(LEN)).unwrap();
    eventually(|| pair.transport().links[LINK.0].notes.front().copied());
    assert!(pair.transport().revoke(LINK));
    pair.transport().links[LINK.0].credit += credit;
    pair.transport().flush();
    assert!(own.next().into_result().unwrap().bytes() == [7; LEN]);
}
