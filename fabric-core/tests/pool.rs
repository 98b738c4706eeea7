//! The pool, on an arena that counts what it is asked for.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use selvedge_core::provider::{Arena, Chunk, Mapping, Pool};
use selvedge_core::{Buffer, Error, Result};

const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;
/// What a pool with nothing lent may keep.
const FLOOR: usize = 16 * MIB;

#[derive(Default)]
struct Tally {
    mapped: AtomicUsize,
    chunks_made: AtomicUsize,
}

impl Tally {
    fn mapped(&self) -> usize {
        self.mapped.load(Relaxed)
    }
}

struct Counted(Arc<Tally>, usize);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.mapped.fetch_sub(self.1, Relaxed);
    }
}

struct Counting {
    tally: Arc<Tally>,
    /// As a limit on locked memory would be.
    most: usize,
}

impl Arena for Counting {
    fn grow(&self, len: usize) -> Result<Chunk> {
        if self.tally.mapped() + len > self.most {
            return Err(Error::os("pin memory", libc::ENOMEM));
        }
        self.tally.mapped.fetch_add(len, Relaxed);
        self.tally.chunks_made.fetch_add(1, Relaxed);
        Ok(Chunk::new(Mapping::anonymous(len)?, Counted(self.tally.clone(), len)))
    }
}

fn limited_pool(cap: usize, most: usize) -> (Pool, Arc<Tally>) {
    let tally = Arc::new(Tally::default());
    (Pool::new(Box::new(Counting { tally: tally.clone(), most }), cap), tally)
}

fn pool(cap: usize) -> (Pool, Arc<Tally>) {
    limited_pool(cap, usize::MAX)
}

fn burst(pool: &Pool, count: usize, len: usize) -> Vec<Buffer> {
    (0..count).map(|_| pool.alloc(len).unwrap()).collect()
}

/// Numbers below a bound, the same on each run.
fn dice() -> impl FnMut(usize) -> usize {
    let mut state = 1u64;
    move |bound| {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 33) as usize % bound
    }
}

#[test]
fn it_recycles_and_stops_at_its_cap() {
    let (pool, tally) = pool(MIB);
    let (first, second) = (pool.alloc(MIB / 2).unwrap(), pool.alloc(MIB / 2).unwrap());
    assert!(matches!(pool.alloc(1), Err(Error::PoolExhausted { len: 1, cap: MIB, .. })));
    assert!(pool.alloc(usize::MAX).is_err());
    assert!(pool.can_ever_hold(MIB) && !pool.can_ever_hold(MIB + 1));
    let place = first.as_ptr();
    drop(first);
    assert_eq!(pool.alloc(MIB / 2).unwrap().as_ptr(), place);
    drop(pool);
    assert!(second.iter().all(|byte| *byte == 0), "a buffer outlives its pool");
    drop(second);
    assert_eq!(tally.mapped(), 0);
}

#[test]
fn it_refuses_pages_that_others_can_write() {
    struct Aliased;
    impl Arena for Aliased {
        fn grow(&self, len: usize) -> Result<Chunk> {
            Mapping::share("aliased", len, true).map(|(pages, _)| Chunk::new(pages, ()))
        }
    }
    let error = Pool::new(Box::new(Aliased), MIB).alloc(1).unwrap_err();
    assert!(error.to_string().contains("others can write"), "{error}");
}

#[test]
fn a_huge_buffer_takes_only_its_length() {
    let (pool, _) = pool(GIB);
    let _held = [64, 600 * MIB, 423 * MIB].map(|len| pool.alloc(len).unwrap());
    assert!(pool.alloc(MIB).is_err());
}

#[test]
fn each_size_in_turn_gets_the_whole_cap() {
    let (pool, tally) = pool(MIB);
    for len in (6..=20).chain((6..20).rev()).map(|power| 1 << power) {
        let held = burst(&pool, MIB / len, len);
        assert!(pool.alloc(len).is_err() && tally.mapped() <= MIB, "{len}");
        drop(held);
    }
}

#[test]
fn whatever_fits_beside_what_is_held_is_given_and_overlaps_nothing() {
    const CAP: usize = 24 * MIB;
    // The most that a buffer may count for.
    let charge = |len: usize| match len {
        ..=0x40000 => len.next_power_of_two().max(64),
        _ => len.next_multiple_of(4096),
    };
    let ((pool, tally), mut roll) = (pool(CAP), dice());
    let (mut held, mut ends) = (Vec::<Buffer>::new(), BTreeMap::new());
    let mut refusals = 0;
    for _ in 0..100_000 {
        if roll(100) < 48 && !held.is_empty() {
            ends.remove(&held.swap_remove(roll(held.len())).as_ptr().addr());
            continue;
        }
        let bound = 2 << roll(23);
        let len = 1 + roll(bound);
        let Ok(buffer) = pool.alloc(len) else {
            assert!(held.iter().map(|held| charge(held.len())).sum::<usize>() + len > CAP);
            refusals += 1;
            continue;
        };
        let start = buffer.as_ptr().addr();
        assert!(start.is_multiple_of(if len >= 4096 { 4096 } else { 64 }));
        assert!(ends.range(..start + len).next_back().is_none_or(|(_, end)| *end <= start));
        ends.insert(start, start + len);
        held.push(buffer);
        assert!(held.iter().map(Buffer::len).sum::<usize>() <= CAP);
        assert!(tally.mapped() <= 2 * CAP, "{}", tally.mapped());
    }
    assert!(refusals > 100, "the cap was hardly reached");
    drop(held);
    drop(pool.alloc(CAP).unwrap());
}

#[test]
fn a_burst_goes_back_in_whatever_order_it_is_dropped() {
    for len in [1000, 8 << 10, MIB, 100 * MIB] {
        let ((pool, tally), mut roll) = (pool(GIB), dice());
        let mut held = burst(&pool, 200 * MIB / len, len);
        assert!(tally.chunks_made.load(Relaxed) < 40, "on shm, each chunk costs an fd");
        while !held.is_empty() {
            held.swap_remove(roll(held.len()));
        }
        assert!(tally.mapped() <= FLOOR, "{} bytes after buffers of {len}", tally.mapped());
    }
}

#[test]
fn steady_laps_map_nothing() {
    for (window, len) in [(1, MIB), (64, MIB), (512, MIB), (1, 600 * MIB), (4096, 8 << 10)] {
        let (pool, tally) = pool(GIB);
        let lap = || drop((pool.alloc(8), burst(&pool, window, len)));
        let maps_in = |laps| {
            let before = tally.chunks_made.load(Relaxed);
            (0..laps).for_each(|_| lap());
            tally.chunks_made.load(Relaxed) - before
        };
        // The first laps teach it, and so do those after a stall of this process.
        assert!((0..10).any(|_| maps_in(20) == 0), "{window} of {len} bytes");
    }
}

#[test]
fn what_laps_needed_goes_back_once_only_small_buffers_are_used() {
    let (pool, tally) = pool(GIB);
    (0..20).for_each(|_| drop((pool.alloc(8), burst(&pool, 64, MIB))));
    let start = Instant::now();
    while tally.mapped() > FLOOR {
        assert!(start.elapsed() < Duration::from_secs(60), "{} bytes stay", tally.mapped());
        drop(pool.alloc_at_once(8).unwrap_or_else(|| pool.alloc(8).unwrap()));
        std::thread::sleep(Duration::from_millis(1));
    }
    drop(burst(&pool, 64, MIB));
    assert!(tally.mapped() <= FLOOR, "a later burst is on its own again");
}

#[test]
fn at_a_limit_of_the_system_idle_memory_makes_way() {
    let (pool, _) = limited_pool(GIB, 5 * MIB);
    drop(burst(&pool, 500, 8 << 10));
    drop(burst(&pool, 5, MIB));
    drop(pool.alloc(5 * MIB).unwrap());
    assert!(matches!(pool.alloc(6 * MIB), Err(Error::Os { errno: libc::ENOMEM, .. })));
}
