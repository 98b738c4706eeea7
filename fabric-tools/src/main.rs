//! The `selvedge` command.

mod completions;
mod conform;
mod doctor;
mod help;
mod info;
mod perf;
mod selection;
mod stderr;
mod units;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind as Usage;

use crate::stderr::say;

/// Inspect, measure and check selvedge's fabric providers
#[derive(Parser)]
#[command(name = "selvedge", version, after_long_help = help::OVERVIEW)]
enum Command {
    /// List what the providers offer, and why any is unavailable
    #[command(after_long_help = help::INFO)]
    Info(info::Args),
    /// Say why a fabric doesn't work or is slow, and what to do about it
    #[command(after_long_help = help::DOCTOR)]
    Doctor(doctor::Args),
    /// Measure latency between two processes, as fi_pingpong does
    #[command(after_long_help = help::PINGPONG)]
    Pingpong(perf::Args),
    /// Measure bandwidth and message rate between two processes
    #[command(after_long_help = help::BW)]
    Bw(perf::BwArgs),
    /// Run the conformance suite on a provider
    #[command(after_long_help = help::CONFORM)]
    Conform(conform::Args),
    /// Print a script that completes this command in a shell
    #[command(after_long_help = help::COMPLETIONS)]
    Completions(completions::Args),
}

fn main() -> ExitCode {
    let result = match Command::try_parse() {
        Ok(Command::Info(args)) => info::run(&args),
        Ok(Command::Doctor(args)) => doctor::run(&args),
        Ok(Command::Pingpong(args)) => perf::run(&args, None),
        Ok(Command::Bw(args)) => perf::run(&args.common, Some(&args.stream)),
        Ok(Command::Conform(args)) => conform::run(&args),
        Ok(Command::Completions(args)) => completions::run(&args),
        Err(usage) => return report_usage(&usage),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // A reader such as `head` may stop early, which needs no comment.
    let is_bare_io = error.chain().count() == 1;
    if !(is_bare_io
        && error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe))
    {
        say(format_args!("selvedge: {error:#}"));
    }
    ExitCode::FAILURE
}

/// Prints help as it is, and a mistake as one line.
fn report_usage(usage: &clap::Error) -> ExitCode {
    if !usage.use_stderr() || usage.kind() == Usage::DisplayHelpOnMissingArgumentOrSubcommand {
        usage.exit();
    }
    let text = usage.to_string();
    let mistake: Vec<_> = text.lines().take_while(|line| !line.is_empty()).map(str::trim).collect();
    say(format_args!("selvedge: {}; see --help", mistake.join(" ").trim_start_matches("error: ")));
    ExitCode::from(2)
}
