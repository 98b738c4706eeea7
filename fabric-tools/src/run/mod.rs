//! `selvedge run`: starts an agent on each host, which starts that host's ranks and reports on them.

pub mod agent;
mod hosts;
mod link;
mod messages;
mod pmi;
mod supervisor;

use std::env;
use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::process::ExitCode;

use anyhow::{Context, Result};
use messages::Program;
use selvedge::Tcp;
use selvedge_core::provider::random_key;

/// A prompt for a password would stop ssh, which has no terminal.
const SSH: &str = "ssh -x -o BatchMode=yes -o ConnectTimeout=30";

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start [default: one for each slot of the hosts]
    #[arg(short = 'n', long = "np", value_name = "RANKS", required_unless_present = "hosts")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=hosts::MOST_RANKS as i64))]
    ranks: Option<u32>,
    /// Hosts such as east,west or east:4,west:2, or a host file [default: this host]
    #[arg(short = 'H', long, visible_alias = "hostfile", value_name = "LIST|FILE")]
    hosts: Option<OsString>,
    /// The command that reaches a host. It is given the host and `sh`, and must pass on its standard input
    #[arg(long, value_name = "COMMAND", default_value = SSH)]
    launcher: String,
    /// A variable for every rank, as NAME=VALUE or as a NAME of this shell. Those that start with SELVEDGE_ go anyway
    #[arg(short = 'x', long = "env", value_name = "NAME[=VALUE]")]
    variables: Vec<OsString>,
    /// Don't put each rank's number before its lines
    #[arg(long)]
    no_labels: bool,
    /// The program, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

impl Args {
    fn program(&self) -> Result<Program> {
        let mut variables = Vec::from_iter(
            env::vars_os().filter(|(name, _)| name.as_bytes().starts_with(b"SELVEDGE_")),
        );
        // Unless the user has given a key, or chosen to do without.
        if Tcp::new().check_listener(Ipv4Addr::UNSPECIFIED.into()).is_err() {
            variables.push(("SELVEDGE_TCP_KEY".into(), random_key()?.into()));
        }
        for word in &self.variables {
            let mut parts =
                word.as_bytes().splitn(2, |byte| *byte == b'=').map(std::ffi::OsStr::from_bytes);
            let name = parts.next().unwrap_or_default();
            let value = parts.next().map(OsString::from).or_else(|| env::var_os(name));
            variables.push((
                name.into(),
                value.with_context(|| format!("-x names {name:?}, which is not set"))?,
            ));
        }
        let folder = env::current_dir().context("could not find the current folder")?.into();
        Ok(Program { command: self.command.clone(), folder, variables })
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let hosts = hosts::read(args.hosts.as_deref().unwrap_or(hosts::LOCAL.as_ref()))?;
    let shares = hosts::place(hosts, args.ranks.map(|ranks| ranks as usize))?;
    supervisor::run(shares, &args.program()?, &args.launcher, !args.no_labels)
}
