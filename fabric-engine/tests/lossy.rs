//! Reliable sessions on a simulated link, in simulated time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRng};
use selvedge_engine::reliable::{Header, STAMP_DELAY, Session, Silent};

const PATIENCE: Duration = Duration::from_secs(4);
const ROOM: usize = 16;

fn session() -> Session {
    Session::new(PATIENCE, ROOM)
}

/// Chances, in hundredths.
#[derive(Clone, Copy, Debug, Default)]
struct Faults {
    loss: u32,
    reordering: u32,
    doubling: u32,
}

struct World {
    sessions: [Session; 2],
    now: Instant,
    /// Packets by arrival time and serial number, with the side that they go to.
    flying: BTreeMap<(Instant, usize), (usize, Header, Vec<u8>)>,
    packets: usize,
    unsent: [std::ops::Range<u32>; 2],
    delivered: [Vec<u32>; 2],
    settled: [u64; 2],
    is_awaited: bool,
    /// How many times a frame repeats its number. Five fill more than a packet.
    words: fn(u32) -> usize,
    /// Whether each side sends only in answer to the other, and does not wait for its frames.
    is_ping_pong: bool,
    /// When each side's timer is due for its traffic.
    stamps: [Option<Instant>; 2],
}

impl World {
    fn new(counts: [u32; 2]) -> Self {
        let (sessions, unsent) = ([0; 2].map(|_| session()), counts.map(|count| 0..count));
        let (flying, delivered) = Default::default();
        Self {
            sessions,
            now: Instant::now(),
            flying,
            packets: 0,
            unsent,
            delivered,
            settled: [0; 2],
            is_awaited: false,
            words: |_| 1,
            is_ping_pong: false,
            stamps: [None; 2],
        }
    }

    /// Runs until nothing is left to happen, or `limit` has passed. Returns whether it came to rest.
    fn run(
        &mut self,
        faults: Faults,
        limit: Duration,
        mut percent: impl FnMut() -> u32,
    ) -> Result<bool, Silent> {
        let end = self.now + limit;
        while self.now < end {
            for (side, session) in self.sessions.iter_mut().enumerate() {
                if session.deadline().into_iter().chain(self.stamps[side]).any(|at| at <= self.now)
                {
                    self.stamps[side] = None;
                    session.on_timer(self.now, || self.is_awaited)?;
                }
                let unsent = &mut self.unsent[side];
                let allowed = if self.is_ping_pong {
                    (self.delivered[side].len() + 1 - side) as u32
                } else {
                    u32::MAX
                };
                while unsent.start < unsent.end.min(allowed)
                    && session.push(
                        [(&unsent.start.to_le_bytes().repeat((self.words)(unsent.start))).into()],
                        !self.is_ping_pong,
                    )
                {
                    unsent.start += 1;
                }
                session.transmit(
                    || self.now,
                    |header, frame| {
                        assert!(frame.len() <= ROOM);
                        self.stamps[side].get_or_insert(self.now + STAMP_DELAY);
                        let copies = u32::from(percent() >= faults.loss)
                            + u32::from(percent() < faults.doubling);
                        self.packets += 1;
                        for copy in 0..copies as usize {
                            let delay = 100
                                + if percent() < faults.reordering { 50 * percent() } else { 0 };
                            let arrival = self.now + Duration::from_micros(delay.into());
                            self.flying.insert(
                                (arrival, 2 * self.packets + copy),
                                (1 - side, header, frame.to_vec()),
                            );
                        }
                        true
                    },
                );
            }
            let arrival = self.flying.first_key_value().map(|((time, _), _)| *time);
            let Some(next) = self
                .sessions
                .iter()
                .filter_map(Session::deadline)
                .chain(arrival)
                .chain(self.stamps.into_iter().flatten())
                .min()
            else {
                return Ok(true);
            };
            self.now = self.now.max(next);
            while let Some(packet) =
                self.flying.first_entry().filter(|packet| packet.key().0 <= self.now)
            {
                let (side, header, frame) = packet.remove();
                self.stamps[side].get_or_insert(self.now + STAMP_DELAY);
                self.settled[side] += self.sessions[side].receive(
                    || self.now,
                    header,
                    (&frame).into(),
                    |frame| {
                        let number = u32::from_le_bytes(frame.split_off().unwrap().0);
                        assert_eq!(
                            frame.to_vec(),
                            number.to_le_bytes().repeat((self.words)(number))
                        );
                        self.delivered[side].push(number);
                    },
                );
                assert!(
                    self.settled[side] <= self.delivered[1 - side].len() as u64,
                    "a frame settled before it arrived"
                );
            }
        }
        Ok(false)
    }
}

/// Mostly a distance within the window, or just outside either end of it.
fn number() -> impl Strategy<Value = u64> {
    prop_oneof![4 => 0..4u64, 2 => 0..70u64, 1 => u64::MAX - 2..=u64::MAX, 1 => any::<u64>()]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn frames_arrive_once_and_in_order_and_then_all_is_still(
        counts in [0..600u32, 0..600u32],
        (loss, reordering, doubling) in (0..30u32, 0..50u32, 0..20u32),
        mut random in Just(()).prop_perturb(|(), random: TestRng| random),
    ) {
        let mut world = World::new(counts);
        world.words = |number| [1, 1, 4, 5, 40][number as usize % 5];
        let outcome = world.run(Faults { loss, reordering, doubling }, Duration::from_secs(600), || random.next_u32() % 100);
        prop_assert_eq!(outcome, Ok(true));
        for (side, count) in counts.into_iter().enumerate() {
            prop_assert!(world.delivered[1 - side].iter().copied().eq(0..count));
            prop_assert_eq!(world.settled[side], u64::from(count));
        }
    }

    #[test]
    fn forged_packets_settle_no_more_than_was_sent_and_silence_still_ends_the_link(
        packets in prop::collection::vec(([number(), number(), number()], 0..3usize, 0..8u64, 0..300u64), 0..200),
    ) {
        let (mut session, mut now) = (session(), Instant::now());
        let (mut pushed, mut settled, mut delivered) = (0, 0, 0u64);
        for ([sequence, expected, selective], len, pushes, millis) in packets {
            pushed += (0..pushes).filter(|_| session.push([b"x".into()], true)).count() as u64;
            // The device may have no room, so that frames are acknowledged before they are sent.
            session.transmit(|| now, |_, _| millis % 4 != 0);
            now += Duration::from_millis(millis);
            let sequence = sequence.wrapping_add(delivered);
            let header = zerocopy::transmute!([sequence, expected.wrapping_add(settled), selective].map(u64::to_le));
            settled += session.receive(|| now, header, (&sequence.to_le_bytes().repeat(len)).into(), |frame| {
                assert_eq!(frame.take(8).to_vec(), delivered.to_le_bytes(), "out of order");
                delivered += 1;
            });
            prop_assert!(settled <= pushed);
            prop_assert!(session.on_timer(now, || true).is_ok());
        }
        session.watch();
        let is_given_up = |_| {
            session.transmit(|| now, |_, _| true);
            session.on_timer(now, || true).unwrap_or_default();
            now = now.max(session.deadline().expect("the timers stopped"));
            session.on_timer(now, || true) == Err(Silent)
        };
        prop_assert!((0..100_000).any(is_given_up));
    }
}

#[test]
fn a_clean_link_repeats_nothing_and_acknowledgements_ride_on_data() {
    let mut world = World::new([6400, 6400]);
    assert_eq!(world.run(Faults::default(), Duration::from_secs(60), || 50), Ok(true));
    assert!(world.packets < 12_800 + 250, "{} packets", world.packets);
}

#[test]
fn a_burst_is_answered_in_runs_and_its_end_does_not_wait_for_a_timer() {
    let (sender, receiver) = (&mut session(), &mut session());
    (0..41).for_each(|_| assert!(sender.push([b"x".into()], true)));
    let packets_of = |session: &mut Session| {
        let mut packets = Vec::new();
        session
            .transmit(Instant::now, |header, data| (packets.push((header, data.to_vec())), true).1);
        packets
    };
    let (mut settled, mut answers, mut flying) = (0, 0, packets_of(sender));
    while !flying.is_empty() {
        for (header, data) in std::mem::take(&mut flying) {
            receiver.receive(Instant::now, header, (&data).into(), |_| {});
            for (header, data) in packets_of(receiver) {
                answers += 1;
                settled += sender.receive(Instant::now, header, (&data).into(), |_| {});
                flying.extend(packets_of(sender));
            }
        }
    }
    assert_eq!((settled, answers), (41, 4 + 2 + 1));
}

#[test]
fn a_ping_pong_takes_one_packet_a_message_and_its_last_is_acknowledged() {
    let mut world = World::new([1000, 1000]);
    world.is_ping_pong = true;
    assert_eq!(world.run(Faults::default(), Duration::from_secs(60), || 50), Ok(true));
    assert_eq!(world.settled, [1000; 2]);
    assert!(world.packets <= 2200, "{} packets", world.packets);
}

#[test]
fn an_awaited_peer_is_probed_and_given_up_in_time() {
    let mut world = World::new([1, 0]);
    world.is_awaited = true;
    assert_eq!(world.run(Faults::default(), 10 * PATIENCE, || 50), Ok(false));
    let cut = world.now;
    assert_eq!(
        world.run(Faults { loss: 100, ..Faults::default() }, 10 * PATIENCE, || 50),
        Err(Silent)
    );
    assert!((PATIENCE * 3 / 4..PATIENCE * 9 / 8).contains(&(world.now - cut)));
}

#[test]
fn a_pause_on_this_side_is_not_blamed_on_the_peer() {
    let mut world = World::new([1, 0]);
    world.is_awaited = true;
    assert_eq!(world.run(Faults::default(), PATIENCE / 8, || 50), Ok(false));
    world.now += 15 * PATIENCE;
    assert_eq!(world.run(Faults::default(), 10 * PATIENCE, || 50), Ok(false));
}

#[test]
fn an_answer_that_is_read_after_a_pause_does_not_hold_up_later_repeats() {
    let ([mut own, mut peer], start) = ([0; 2].map(|_| session()), Instant::now());
    own.push([b"x".into()], true);
    own.transmit(
        || start,
        |header, frame| peer.receive(|| start, header, frame.into(), |_| {}) == 0,
    );
    let resumed = start + 15 * PATIENCE;
    assert_eq!(own.receive(|| resumed, peer.acknowledgement(), b"".into(), |_| {}), 1);
    own.push([b"y".into()], true);
    own.transmit(|| resumed, |_, _| true);
    assert_eq!(own.on_timer(resumed, || true), Ok(0));
    assert_eq!(own.on_timer(resumed + PATIENCE * 7 / 8, || true), Ok(1));
}

#[test]
fn a_silent_peer_is_waited_for_while_it_is_vouched_for() {
    let (mut world, cut) = (World::new([100, 0]), Faults { loss: 100, ..Faults::default() });
    for _ in 0..30 {
        assert_eq!(world.run(cut, PATIENCE / 2, || 50), Ok(false));
        assert!(world.sessions[0].unanswered_probes() > 1);
        world.sessions[0].vouch();
        world.stamps[0] = Some(world.now);
    }
    assert_eq!(world.run(Faults::default(), 10 * PATIENCE, || 50), Ok(true));
    assert!(world.delivered[1].iter().copied().eq(0..100));
}
