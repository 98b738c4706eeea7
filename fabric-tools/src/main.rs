//! The `selvedge` command.

mod completions;
mod conform;
mod doctor;
mod help;
mod host;
mod info;
mod perf;
mod run;
mod selection;
mod stderr;
mod top;
mod units;

use std::env;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

use clap::error::ErrorKind as Usage;
use clap::{Arg, ArgMatches, CommandFactory, FromArgMatches, Parser};

use crate::stderr::say;

/// Launch and inspect jobs, and measure and check selvedge's providers
#[derive(Parser)]
#[command(name = "selvedge", version, after_long_help = help::OVERVIEW)]
enum Command {
    /// Start the ranks of a parallel job, here or on several hosts
    #[command(after_long_help = help::RUN)]
    Run(run::Args),
    /// Show what a running program or job sends, and what it waits for
    #[command(after_long_help = help::TOP)]
    Top(top::Args),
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
    /// Start and watch one host's ranks, for `run`
    #[command(hide = true)]
    Agent,
}

impl Command {
    /// Every named value may be typed in any letter case.
    fn read(
        words: impl IntoIterator<Item: Into<OsString> + Clone>,
    ) -> Result<(Self, ArgMatches), clap::Error> {
        let lenient = |flag: Arg| {
            let takes_values = flag.get_action().takes_values();
            flag.ignore_case(takes_values)
        };
        let matches = Self::command()
            .mut_subcommands(|tool| tool.mut_args(lenient))
            .try_get_matches_from(words)?;
        Ok((Self::from_arg_matches(&matches)?, matches))
    }
}

fn main() -> ExitCode {
    let (command, matches) = match Command::read(env::args_os()) {
        Ok(read) => read,
        Err(usage) => return report_usage(&usage),
    };
    let result = match command {
        Command::Run(args) => match run::run(&args) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Agent => run::agent::serve(),
        Command::Top(args) => top::run(&args),
        Command::Info(args) => info::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Pingpong(args) | Command::Bw(perf::BwArgs { common: args, .. }) => {
            perf::run(&args, &matches)
        }
        Command::Conform(args) => conform::run(&args),
        Command::Completions(args) => completions::run(&args),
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
