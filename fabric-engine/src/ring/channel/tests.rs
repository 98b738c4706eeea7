use std::sync::atomic::Ordering::Release;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use selvedge_core::Address;
use selvedge_core::provider::Span;

use super::*;
use crate::ring::{Bell, Carrier, Rings};
use crate::transport::{Blank, Cause, LinkId, PortId, Remainder, Sink, Ticket, sealed};
use crate::wire::{Caching, FrameHeader, Handling, Outgoing};

fn pair() -> (Channel, Channel) {
    let (pages, fd) = Mapping::share("test", Channel::SIZE, true).unwrap();
    let other = Channel::new(Mapping::attach(fd, true).unwrap(), Side::Acceptor).unwrap();
    (Channel::new(pages, Side::Connector).unwrap(), other)
}

fn push(channel: &mut Channel, number: u64, body: &[u8]) -> bool {
    let caching = [Caching::Usual, Caching::Bypass][number as usize % 2];
    let frame = Outgoing {
        header: FrameHeader([number; 3]),
        prefix: &[],
        body: body.into(),
        handling: Handling { caching, ..Handling::default() },
    };
    channel.short_writer().is_some_and(|mut writer| writer.push(frame)) || channel.push(frame)
}

fn drain(channel: &mut Channel) -> Vec<(u64, Vec<u8>)> {
    let mut frames = Vec::new();
    loop {
        if channel.has_space_to_give() {
            channel.give_back();
        }
        let frame = match channel.look() {
            Found::Nothing => break,
            Found::Short(frame) => Some((frame.header(), frame.payload())),
            Found::Other => channel.take_frame(),
        };
        frames.extend(frame.map(|(header, payload)| (header.0[2], payload.to_vec())));
        assert!(!channel.is_corrupt);
    }
    channel.give_back();
    assert!(!channel.audit());
    frames
}

#[test]
fn frames_of_any_size_cross_in_order_and_a_full_ring_recovers() {
    let (mut writer, mut reader) = pair();
    let mut sent = Vec::new();
    for number in 0..2000 {
        let most = if number % 3 == 0 || number > 1800 {
            Channel::MAX_WIDE_PAYLOAD
        } else {
            Channel::MAX_PAYLOAD
        };
        let len = if number < 200 { number / 2 } else { number * 7919 % (most as u64 + 1) };
        let body: Vec<_> = (0..len).map(|index| (index % 251 + number) as u8).collect();
        if !push(&mut writer, number, &body) {
            assert!(!writer.has_space());
            assert!(drain(&mut reader) == std::mem::take(&mut sent));
            assert!(writer.has_space() && push(&mut writer, number, &body));
        }
        sent.push((number, body));
    }
}

#[test]
fn old_payload_is_never_taken_for_a_mark() {
    let (mut writer, mut reader) = pair();
    let mut forged = [0; LINE];
    forged[LINE - LEAD..][..8].copy_from_slice(&mark((RING + LINE) as u64, 0).to_ne_bytes());
    assert!(push(&mut writer, 0, &forged));
    assert_eq!(drain(&mut reader).len(), 1);
    for number in 0..(RING / LINE) as u64 {
        assert!(push(&mut writer, number, &[]));
        assert_eq!(drain(&mut reader), [(number, vec![])]);
    }
}

#[test]
fn an_impossible_length_is_corruption() {
    let (writer, mut reader) = pair();
    writer.mark_at(writer.ours, 0).store(mark(0, Channel::MAX_WIDE_PAYLOAD as u32 + 1), Release);
    assert!(reader.take_frame().is_none() && reader.is_corrupt);
}

/// Notes what polling finds. It copies each payload, so that one out of bounds would fault.
#[derive(Default)]
struct Findings {
    corrupt: Vec<LinkId>,
}

impl Findings {
    fn poll(&mut self, rings: &mut Rings) -> bool {
        let (busy, deaths) = (rings.poll(self, &mut Mute), rings.take_deaths());
        rings.report_deaths(deaths, self, &mut Mute);
        busy
    }
}

impl sealed::Engine for Findings {}

impl Sink for Findings {
    fn frame(&mut self, _: LinkId, _: FrameHeader, payload: Span<'_>) {
        assert!(payload.to_vec().len() <= Channel::MAX_WIDE_PAYLOAD);
    }
    fn interrupted(&mut self, _: LinkId) {}

    fn unread(&mut self, _: LinkId, _: FrameHeader, _: Span<'_>) {}

    fn down(&mut self, link: LinkId, _: Cause) {
        self.corrupt.push(link);
    }
    fn accepted(&mut self, _: LinkId, _: PortId) {}
    fn met(&mut self, _: LinkId, _: PortId, _: Address) {}
    fn begin_frame(
        &mut self,
        _: LinkId,
        _: FrameHeader,
        _: Span<'_>,
        _: usize,
    ) -> Option<Remainder> {
        None
    }
    fn fill_frame(&mut self, _: LinkId, _: &mut Remainder, _: &mut dyn FnMut(&mut Blank<'_>)) {}
    fn writable(&mut self, _: LinkId) {}
    fn settled(&mut self, _: LinkId, _: u64) {}
    fn retried(&mut self, _: LinkId) {}
    fn moved(&mut self, _: Ticket, _: bool) {}
    fn is_awaited(&mut self, _: LinkId) -> bool {
        false
    }
}

struct Mute;

impl Carrier for Mute {
    fn ring_bell(&mut self, _: LinkId, _: Bell) {}
}

/// Rings of `count` links, and their peers' ends.
fn rings(count: usize) -> (Rings, Vec<Channel>) {
    let mut rings = Rings::default();
    let open = |link| {
        let (own, peer) = pair();
        rings.insert(link);
        rings.open(link, own);
        peer
    };
    let peers = (0..count).map(LinkId).map(open).collect();
    (rings, peers)
}

#[test]
fn garbage_is_found_before_a_sleep_and_in_a_parked_ring() {
    let spoilers: [fn(&Channel); 3] = [
        |peer| peer.mark_at(peer.ours, 0).store(7, Relaxed),
        |peer| peer.ours().consumed.0.store(LINE as u64, Relaxed),
        |peer| peer.ours().closed.0.store(7, Relaxed),
    ];
    for spoil in spoilers {
        let ((mut rings, peers), mut found) = (rings(2), Findings::default());
        assert!(!rings.listen());
        spoil(&peers[1]);
        assert!(rings.listen() && found.poll(&mut rings));
        assert_eq!(found.corrupt, [LinkId(1)]);
    }
    let ((mut rings, peers), mut found) = (rings(8), Findings::default());
    (0..2).for_each(|_| rings.park_idle());
    spoilers[0](&peers[5]);
    for _ in 0..100 {
        found.poll(&mut rings);
        rings.park_idle();
    }
    assert_eq!(found.corrupt, [LinkId(5)]);
}

/// Writes as fast as it is read, for so many frames.
struct Refill(Channel, usize);

impl Carrier for Refill {
    fn ring_bell(&mut self, _: LinkId, _: Bell) {}

    fn deliver(&mut self, _: &mut impl Sink, _: LinkId, _: FrameHeader, _: Span<'_>) -> bool {
        self.1 -= usize::from(self.1 > 0 && push(&mut self.0, 0, &[0; Channel::MAX_PAYLOAD]));
        true
    }
}

#[test]
fn a_poll_that_is_cut_short_leaves_no_space_to_give_back() {
    for frames in 0..3 * Channel::PORTIONS {
        let (mut rings, mut peers) = rings(1);
        assert!(push(&mut peers[0], 0, &[]));
        rings.poll(&mut Findings::default(), &mut Refill(peers.remove(0), frames));
        assert!(!rings.channel(LinkId(0)).unwrap().has_space_to_give(), "after {frames}");
    }
}

fn len() -> impl Strategy<Value = usize> {
    let (narrow, wide) = (Channel::MAX_PAYLOAD, Channel::MAX_WIDE_PAYLOAD);
    prop_oneof![0..=LINE, 0..=narrow, narrow - 1..narrow + 2, Just(wide)]
}

#[derive(Clone, Debug)]
enum Step {
    /// The peer commits a mark of this length, and moves on so many lines.
    Mark(u32, usize),
    /// It writes a word of either side's control block: a number near its own position.
    Control(usize, i64),
    Send(usize),
    Poll,
}

fn step() -> impl Strategy<Value = Step> {
    let mark = (len(), 0..=1usize).prop_map(|(len, over)| {
        Step::Mark((len + over) as u32, (lead(len + over) + len + over).div_ceil(LINE))
    });
    let wide = Step::Mark(Channel::MAX_WIDE_PAYLOAD as u32, PORTION as usize / LINE);
    prop_oneof![
        8 => prop_oneof![4 => mark, 1 => Just(wide)],
        1 => (prop_oneof![Just(WRAP), any::<u32>()], 0..1024usize).prop_map(|(len, lines)| Step::Mark(len, lines)),
        2 => (0..8usize, prop_oneof![-70_000..70_000i64, any::<i64>()]).prop_map(|(word, by)| Step::Control(word, by)),
        4 => len().prop_map(Step::Send),
        4 => Just(Step::Poll),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(10), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_reader_that_has_caught_up_leaves_room_for_any_frame(lens in prop::collection::vec(len(), 0..60)) {
        let ((mut rings, mut peers), body) = (rings(1), vec![0xa5; Channel::MAX_WIDE_PAYLOAD]);
        for len in lens {
            prop_assert!(push(&mut peers[0], 0, &body[..len]));
            prop_assert!(Findings::default().poll(&mut rings));
            peers[0].want_any_frame();
            prop_assert!(peers[0].has_space());
        }
    }

    #[test]
    fn honest_traffic_is_never_taken_for_damage(
        runs in prop::collection::vec((len(), prop_oneof![1..4u64, 1..1100u64], any::<bool>()), 0..60),
    ) {
        let ((mut writer, mut reader), body) = (pair(), vec![0xa5; Channel::MAX_WIDE_PAYLOAD]);
        for (len, count, reads_each) in runs {
            for number in 0..if len > LINE { count.min(3) } else { count } {
                if !push(&mut writer, number, &body[..len]) || reads_each {
                    drain(&mut reader);
                }
                prop_assert!(!reader.audit() && !writer.audit());
            }
        }
    }

    #[test]
    fn other_frames_leave_room_for_answers(read_lines in 0..2048u64, lens in prop::collection::vec(len(), 0..4)) {
        let ((mut writer, mut reader), body) = (pair(), vec![0; Channel::MAX_WIDE_PAYLOAD]);
        for number in 0..read_lines {
            push(&mut writer, number, &[]);
            drain(&mut reader);
        }
        for len in lens.into_iter().chain([0]) {
            while push(&mut writer, 0, &body[..len]) {}
        }
        let handling = Handling { is_answer: true, ..Handling::default() };
        let answer = Outgoing { handling, ..Outgoing::new(FrameHeader([1; 3]), &[0; 8], Span::EMPTY) };
        prop_assert!((0..16).all(|_| writer.push(answer)));
    }

    #[test]
    fn forged_marks_indices_and_flags_stay_in_bounds(steps in prop::collection::vec(step(), 0..100)) {
        let ((mut rings, mut peers), mut found) = (rings(1), Findings::default());
        let (peer, body) = (&mut peers[0], vec![0; Channel::MAX_WIDE_PAYLOAD]);
        for step in steps {
            let own = rings.channel(LinkId(0)).unwrap();
            let (read, written) = (own.read, own.written);
            match step {
                Step::Mark(len, lines) => peer.commit(peer.line(peer.ours, peer.written), peer.written, len, lines * LINE),
                Step::Control(word, by) => {
                    let block = [peer.ours, peer.theirs][word / 4].control.cast::<Apart<AtomicU64>>();
                    // SAFETY: a control block is four such places, and any bits are valid in them.
                    unsafe { &*block.add(word % 4) }.0.store(written.wrapping_add(by as u64), Relaxed);
                }
                Step::Send(len) => {
                    rings.send(LinkId(0), Outgoing::new(FrameHeader([0; 3]), &[], body[..len].into()));
                    rings.flush(&mut Mute);
                }
                Step::Poll => drop((found.poll(&mut rings), rings.listen())),
            }
            let own = rings.channel(LinkId(0)).unwrap();
            prop_assert!(own.read.is_multiple_of(LINE as u64) && own.read - read <= 4 * RING as u64);
            prop_assert!(own.written <= own.write_limit.next_multiple_of(LINE as u64));
        }
        let own = rings.channel(LinkId(0)).unwrap();
        own.mark_at(own.theirs, own.read).store(7, Relaxed);
        // News of space may come first.
        prop_assert!((0..2).all(|_| rings.listen() && found.poll(&mut rings)) && !found.corrupt.is_empty());
    }
}

#[test]
fn the_last_page_of_a_ring_is_never_written() {
    let ((mut writer, mut reader), body) = (pair(), vec![0xa5; Channel::MAX_WIDE_PAYLOAD]);
    for len in [0, 40, 4096, Channel::MAX_PAYLOAD, Channel::MAX_WIDE_PAYLOAD, 0] {
        for number in 0..if len <= LINE { 3000 } else { 100 } {
            assert!(push(&mut writer, number, &body[..len]));
            assert_eq!(drain(&mut reader).len(), 1);
        }
    }
    let mut lines = (RING as u64 - 4096..RING as u64).step_by(LINE);
    assert!(lines.all(|line| writer.mark_at(writer.ours, line).load(Relaxed) == 0));
}

#[test]
fn a_frame_answers_the_link_that_is_paired_with_its_own() {
    let (mut rings, mut peers) = rings(3);
    let mut is_answered_on = |rings: &mut Rings, link: usize| {
        let frame = Outgoing {
            header: FrameHeader([0; 3]),
            prefix: &[],
            body: b"".as_slice().into(),
            handling: Handling::default(),
        };
        assert!(rings.send(LinkId(0), frame) && push(&mut peers[link], 0, &[]));
        assert!(Findings::default().poll(rings));
        !rings.channel(LinkId(0)).unwrap().rhythm.awaits_answer()
    };
    rings.pair([LinkId(0), LinkId(2)]);
    assert_eq!([0, 1, 2].map(|link| is_answered_on(&mut rings, link)), [true, false, true]);
}

#[test]
fn the_last_link_is_polled_whichever_others_have_gone() {
    for last in 0..3 {
        let ((mut rings, mut peers), mut found) = (rings(3), Findings::default());
        (0..3).filter(|link| *link != last).for_each(|link| rings.remove(LinkId(link)));
        assert!(!found.poll(&mut rings) && push(&mut peers[last], 0, &[]));
        assert!(rings.poll_lone(&mut found, &mut Mute).unwrap_or_else(|| found.poll(&mut rings)));
    }
}
