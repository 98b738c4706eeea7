//! `selvedge conform`

use std::io::{Write, stdout};
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use selvedge::EndpointType;
use selvedge_conformance::{Outcome, Suite};
use serde_json::json;

use crate::selection::Selection;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    selection: Selection,
    /// Only this endpoint type: rdm, msg or dgram
    #[arg(short, long = "ep-type", value_name = "TYPE")]
    endpoint_type: Option<EndpointType>,
    /// Only the cases whose names hold this text
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    case: String,
    /// Seconds that a case may take before it counts as hung
    #[arg(long, value_name = "SECONDS", default_value_t = Suite::DEFAULT_WATCHDOG.as_secs())]
    watchdog: u64,
    /// Give the longest cases a quarter of their rounds and bytes, for an emulated machine
    #[arg(long)]
    brief: bool,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let candidate = args.selection.best(args.endpoint_type)?;
    let suite = Suite::new(candidate.provider, std::env::args_os().skip(1))
        .domain(&candidate.info.domain)
        .brief(args.brief)
        .watchdog(Duration::from_secs(args.watchdog));
    let mut trials = suite.trials()?;
    trials.retain(|trial| {
        trial.name().contains(&args.case)
            && args.endpoint_type.is_none_or(|wanted| wanted == trial.endpoint_type())
    });
    ensure!(!trials.is_empty(), "no case has {:?} in its name", args.case);

    let bar = ProgressBar::new(trials.len() as u64)
        .with_style(ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?);
    let (mut failed, mut skipped) = (0, 0);
    for trial in &trials {
        let (endpoint, case) = (trial.endpoint_type().name(), trial.name());
        bar.set_message(format!("{endpoint} {case}"));
        let outcome = suite.run(trial);
        let (result, detail) = match &outcome {
            Outcome::Pass => ("pass", ""),
            Outcome::Skip(reason) => ("skip", reason.as_str()),
            Outcome::Fail(reason) => ("fail", reason.as_str()),
            _ => ("fail", ""),
        };
        failed += usize::from(result == "fail");
        skipped += usize::from(result == "skip");
        let line = if args.json {
            let provider = &candidate.info.provider;
            json!({ "provider": provider, "endpoint_type": endpoint, "case": case, "result": result, "detail": detail }).to_string()
        } else {
            detail.lines().fold(format!("{result}  {endpoint:<5}  {case}"), |all, line| {
                format!("{all}\n      {line}")
            })
        };
        bar.suspend(|| writeln!(stdout(), "{line}"))?;
        bar.inc(1);
    }
    bar.finish_and_clear();
    let summary =
        format!("{} passed, {failed} failed, {skipped} skipped", trials.len() - failed - skipped);
    ensure!(failed == 0, summary);
    if !args.json {
        writeln!(stdout(), "{summary}")?;
    }
    Ok(())
}
