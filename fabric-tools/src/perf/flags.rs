//! The flags that each side was given, and those that it runs with.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory};
use serde::{Deserialize, Serialize};

use super::args::{Args, BwArgs, StreamArgs};
use super::control::{Control, OTHER_VERSION, Role};
use crate::Command;
use crate::stderr::say;

/// Both sides need the same of these, so the client's win. Each side takes any other unless it has its own.
const SHARED: [&str; 7] = ["provider", "ep-type", "mode", "iterations", "size", "check", "op"];
/// These concern one host or its terminal.
const PRIVATE: [&str; 8] = [
    "domain",
    "destination-port",
    "source-port",
    "ipv6",
    "verbose",
    "json",
    "local",
    "local-client",
];

#[derive(Clone, Serialize, Deserialize)]
pub struct Flags {
    tool: String,
    /// By their long names. A switch has no value.
    given: BTreeMap<String, Option<String>>,
}

impl Flags {
    pub fn of(matches: &ArgMatches) -> Result<Self> {
        let (tool, matches) = matches.subcommand().context("no tool was named")?;
        let typed = |flag: &clap::Arg| {
            let id = flag.get_id().as_str();
            matches.value_source(id).filter(|source| *source != ValueSource::DefaultValue)?;
            let values = Vec::from_iter(matches.get_raw(id)?.map(|value| value.to_string_lossy()));
            let value = flag.get_action().takes_values().then(|| values.join(","));
            (value.as_deref() != Some("")).then_some((flag.get_long()?.to_owned(), value))
        };
        Ok(Self { tool: tool.to_owned(), given: flags_of(tool).iter().filter_map(typed).collect() })
    }

    /// Trades flags with the other side, and returns this side's settings.
    pub fn settle(mut self, control: &mut Control) -> Result<(Args, Option<StreamArgs>)> {
        let mut theirs = control.greet(&self)?;
        theirs.given.retain(|name, _| !PRIVATE.contains(&name.as_str()));
        if control.role == Role::Client {
            theirs.keep_those_of(&self.tool);
        } else {
            self.yield_to(&theirs);
        }
        theirs.given.append(&mut self.given);
        let word = |(name, value): (&String, &Option<String>)| match value {
            Some(value) => format!("--{name}={value}"),
            None => format!("--{name}"),
        };
        let words =
            ["selvedge".to_owned(), self.tool].into_iter().chain(theirs.given.iter().map(word));
        match Command::read(words) {
            Ok((Command::Pingpong(args), _)) => Ok((args, None)),
            Ok((Command::Bw(BwArgs { common, stream }), _)) => Ok((common, Some(stream))),
            _ => bail!(OTHER_VERSION),
        }
    }

    fn keep_those_of(&mut self, tool: &str) {
        let known = flags_of(tool);
        self.given.retain(|name, _| known.iter().any(|flag| flag.get_long() == Some(name)));
    }

    /// Drops what the client overrules, and says so.
    fn yield_to(&mut self, client: &Self) {
        if self.tool != client.tool {
            say(format_args!("running {:?}, as the client does", client.tool));
            self.keep_those_of(&client.tool);
            self.tool.clone_from(&client.tool);
        }
        for name in SHARED {
            if let Some(Some(theirs)) = client.given.get(name)
                && let Some(Some(own)) = self.given.remove(name)
                && !own.eq_ignore_ascii_case(theirs)
            {
                say(format_args!("taking the client's --{name} {theirs:?}, and not {own:?}"));
            }
        }
    }
}

fn flags_of(tool: &str) -> Vec<clap::Arg> {
    Command::command()
        .find_subcommand(tool)
        .into_iter()
        .flat_map(|tool| tool.get_arguments().cloned())
        .collect()
}
