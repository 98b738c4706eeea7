//! Counts that show what the signals hit.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::plan::{Fate, Plan, Protocol};
use crate::seed;
use crate::site::Site;

/// What the survivor saw in one round. An operation is *cut* if it was accepted before the signal
/// was sent, and then failed.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub succeeded: u64,
    /// Sends, RMA, atomics and group calls.
    pub cut_outbound: u64,
    /// Receives that had matched, so that their payload was under way.
    pub cut_matched: u64,
    /// Receives that were still waiting.
    pub cut_waiting: u64,
    pub echoes: u64,
    pub stalls: u64,
}

const COLUMNS: [&str; 10] = [
    "rounds",
    "resumed",
    "removed",
    "hit",
    "succeeded",
    "cut out",
    "cut match",
    "cut wait",
    "stalls",
    "echoes",
];
/// With so many rounds, a protocol that is never hit is not bad luck.
const MANY: u64 = 30;

#[derive(Default)]
pub struct Tally(BTreeMap<Protocol, [u64; COLUMNS.len()]>);

impl Tally {
    pub fn add(&mut self, plan: &Plan, counts: Counts) {
        let is_hit = match plan.protocol {
            // These never fail. Their streams have no end, so one that had begun was under way.
            Protocol::Datagrams => plan.first.windows > 0.0,
            // A waiting receive is cut whenever the signal lands, and so shows nothing.
            _ => counts.cut_outbound + counts.cut_matched > 0,
        };
        let fates = [true, plan.fate == Fate::Resumed, plan.fate == Fate::Removed, is_hit];
        let Counts { succeeded, cut_outbound, cut_matched, cut_waiting, echoes, stalls } = counts;
        let amounts = [succeeded, cut_outbound, cut_matched, cut_waiting, stalls, echoes];
        let row = self.0.entry(plan.protocol).or_default();
        row.iter_mut()
            .zip(fates.map(u64::from).into_iter().chain(amounts))
            .for_each(|(sum, more)| *sum += more);
    }

    pub fn report(&self, site: &Site) {
        let mut table = format!("chaos on {}, seed {}\n{:16}", site.provider, seed(), "");
        COLUMNS.iter().for_each(|name| write!(table, "{name:>10}").unwrap());
        let total = std::array::from_fn(|column| self.0.values().map(|row| row[column]).sum());
        let rows = self.0.iter().map(|(protocol, row)| (format!("{protocol:?}"), row));
        let rows: Vec<_> = rows.chain([("all".to_owned(), &total)]).collect();
        for (name, row) in &rows {
            write!(table, "\n{name:16}").unwrap();
            row.iter().for_each(|amount| write!(table, "{amount:10}").unwrap());
        }
        eprintln!("{table}");
        for (name, &[rounds, _, _, hit, ..]) in rows {
            assert!(hit > 0 || rounds < MANY, "{name}: no signal met an operation in flight");
        }
    }
}
