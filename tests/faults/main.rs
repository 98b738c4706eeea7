//! Seeded runs that look for hangs, lost completions and leaks. By default they are short.
//!
//! | Variable | Default | Meaning |
//! |---|---|---|
//! | `FAULTS_PROVIDERS` | `shm,tcp,scif` | Also `verbs` and `verbs-ud`, between `rxe0` and `rxe1` |
//! | `FAULTS_SEED` | 1 | Fixes every choice. The kernel's schedule still varies |
//! | `FAULTS_ROUNDS` | 60 | Rounds of chaos on each provider |
//! | `FAULTS_FIRST_ROUND` | 0 | Where they start, to repeat one that failed |
//! | `FAULTS_MESSAGES` | 300000 | Messages in the soak on each provider |
//! | `FAULTS_PATIENCE` | 60 | Seconds after which a round or volley counts as hung |

mod census;
mod chaos;
mod payload;
mod process;
mod site;
mod soak;

use std::env;
use std::str::FromStr;

fn setting<T: FromStr>(name: &str, default: T) -> T {
    let parse = |text: String| text.parse().unwrap_or_else(|_| panic!("{name} can't be {text:?}"));
    env::var(name).map_or(default, parse)
}

fn seed() -> u64 {
    setting("FAULTS_SEED", 1)
}

/// The choices of one round or volley, which every process can work out for itself.
fn dice(number: u64) -> fastrand::Rng {
    fastrand::Rng::with_seed(seed().wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ number)
}

/// A number from `least` to `most`, as likely to have one order of magnitude as another.
fn spread(dice: &mut fastrand::Rng, least: usize, most: usize) -> usize {
    let (low, high) = ((least as f64 + 1.0).ln(), (most as f64 + 2.0).ln());
    ((low + dice.f64() * (high - low)).exp() as usize - 1).clamp(least, most)
}
