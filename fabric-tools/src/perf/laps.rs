//! The warm-up and the timed lap of one size, with both sides in step.

use std::num::NonZeroU32;

use anyhow::Result;

use super::control::Role;
use super::pace::Pace;
use super::report::Figures;
use super::session::{Lap, Session};

/// Runs a short warm-up and then `iterations`.
pub fn counted(
    session: &mut Session,
    iterations: u64,
    run: impl Fn(&mut Session, u64) -> Result<Lap>,
) -> Result<Figures> {
    session.lap((iterations / 10).clamp(1, 10_000), &run)?;
    let own = session.lap(iterations, &run)?;
    combine(session, iterations, own)
}

/// Runs the laps that the client's `pace` asks for. Returns the last one's count and figures.
pub fn paced(
    session: &mut Session,
    mut pace: Pace,
    run: impl Fn(&mut Session, u64) -> Result<Lap>,
) -> Result<(u64, Figures)> {
    let mut count = NonZeroU32::MIN;
    loop {
        let iterations = count.get().into();
        let own = session.lap(iterations, &run)?;
        let next = if session.control.role == Role::Client {
            let next = pace.after(count, own.seconds);
            session.control.send(&next)?;
            next
        } else {
            session.control.receive()?
        };
        match next {
            Some(next) => count = next,
            None => return Ok((iterations, combine(session, iterations, own)?)),
        }
    }
}

/// Both sides' figures as one. The times are the client's.
fn combine(session: &mut Session, iterations: u64, own: Figures) -> Result<Figures> {
    let theirs = session.exchange(&own)?;
    Ok(Figures {
        lost: own.lost.max(theirs.lost).min(iterations),
        wakeups: own.wakeups.saturating_add(theirs.wakeups),
        empty_wakeups: own.empty_wakeups.saturating_add(theirs.empty_wakeups),
        ..if session.control.role == Role::Client { own } else { theirs }
    })
}
