//! Prints fi_pingpong's table, or JSON.

use std::io::{Write, stdout};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::units::{show_count, show_size};

/// One size's measurements, from one side or from both.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Figures {
    pub seconds: f64,
    /// In seconds, for one iteration.
    pub median: f64,
    pub p99: f64,
    pub lost: u64,
    pub wakeups: u64,
    pub empty_wakeups: u64,
}

pub struct Report {
    json: bool,
    /// Messages in one iteration.
    directions: u64,
    has_header: bool,
}

impl Report {
    pub fn new(json: bool, round_trips: bool) -> Self {
        Self { json, directions: if round_trips { 2 } else { 1 }, has_header: false }
    }

    pub fn row(&mut self, size: usize, iterations: u64, figures: &Figures) -> Result<()> {
        let Figures { seconds, median, p99, lost, wakeups, empty_wakeups } = *figures;
        let messages = (iterations - lost) * self.directions;
        let total = messages * size as u64;
        let (mb_per_sec, msgs_per_sec) = (total as f64 / seconds / 1e6, messages as f64 / seconds);
        let usec_per_xfer = 1e6 / msgs_per_sec;
        let [median, p99] = [median, p99].map(|seconds| seconds * 1e6 / self.directions as f64);
        let mut out = stdout().lock();
        if self.json {
            let object = json!({
                "bytes": size,
                "iterations": iterations,
                "usec_per_xfer": usec_per_xfer,
                "usec_median": median,
            "usec_p99": p99,
            "mb_per_sec": mb_per_sec,
                "msgs_per_sec": msgs_per_sec,
                "wakeups": wakeups,
                "empty_wakeups": empty_wakeups,
                "lost": lost,
            });
            return Ok(writeln!(out, "{object}")?);
        }
        if !std::mem::replace(&mut self.has_header, true) {
            writeln!(
                out,
                "bytes   #sent   #ack     total       time     MB/sec    usec/xfer   Mxfers/sec     median        p99"
            )?;
        }
        let (size, sent, total) =
            (show_size(size as u64), show_count(iterations), show_size(total));
        let acked = if lost == 0 { format!("={sent}") } else { format!("-{}", show_count(lost)) };
        let millions = msgs_per_sec / 1e6;
        Ok(writeln!(
            out,
            "{size:<8}{sent:<8}{acked:<9}{total:<8}{seconds:8.2}s{mb_per_sec:10.2}{usec_per_xfer:11.2}{millions:11.2}{median:13.2}{p99:11.2}"
        )?)
    }
}
