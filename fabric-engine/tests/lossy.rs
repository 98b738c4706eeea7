//! Reliable sessions on a simulated link, in simulated time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRng};
use selvedge_engine::reliable::{Header, Session, Silent};

const PATIENCE: Duration = Duration::from_secs(4);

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
}

impl World {
    fn new(counts: [u32; 2]) -> Self {
        let (sessions, unsent) =
            ([0; 2].map(|_| Session::new(PATIENCE)), counts.map(|count| 0..count));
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
                session.on_timer(self.now, || self.is_awaited)?;
                let unsent = &mut self.unsent[side];
                while unsent.start < unsent.end
                    && session.push(&[(&unsent.start.to_le_bytes()).into()])
                {
                    unsent.start += 1;
                }
                session.transmit(self.now, |header, frame| {
                    let copies = u32::from(percent() >= faults.loss)
                        + u32::from(percent() < faults.doubling);
                    self.packets += 1;
                    for copy in 0..copies as usize {
                        let delay =
                            100 + if percent() < faults.reordering { 50 * percent() } else { 0 };
                        let arrival = self.now + Duration::from_micros(delay.into());
                        self.flying.insert(
                            (arrival, 2 * self.packets + copy),
                            (1 - side, header, frame.to_vec()),
                        );
                    }
                    true
                });
            }
            let arrival = self.flying.first_key_value().map(|((time, _), _)| *time);
            let Some(next) =
                self.sessions.iter().filter_map(Session::deadline).chain(arrival).min()
            else {
                return Ok(true);
            };
            self.now = self.now.max(next);
            while let Some(packet) =
                self.flying.first_entry().filter(|packet| packet.key().0 <= self.now)
            {
                let (side, header, frame) = packet.remove();
                self.settled[side] +=
                    self.sessions[side].receive(self.now, header, (&frame).into(), |frame| {
                        self.delivered[side].push(u32::from_le_bytes(frame.split_off().unwrap().0));
                    });
                assert!(
                    self.settled[side] <= self.delivered[1 - side].len() as u64,
                    "a frame settled before it arrived"
                );
            }
        }
        Ok(false)
    }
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
        let outcome = world.run(Faults { loss, reordering, doubling }, Duration::from_secs(600), || random.next_u32() % 100);
        prop_assert_eq!(outcome, Ok(true));
        for (side, count) in counts.into_iter().enumerate() {
            prop_assert!(world.delivered[1 - side].iter().copied().eq(0..count));
            prop_assert_eq!(world.settled[side], u64::from(count));
        }
    }
}

#[test]
fn a_clean_link_repeats_nothing_and_acknowledgements_ride_on_data() {
    let mut world = World::new([6400, 6400]);
    assert_eq!(world.run(Faults::default(), Duration::from_secs(60), || 50), Ok(true));
    assert!(world.packets < 12_800 + 250, "{} packets", world.packets);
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
