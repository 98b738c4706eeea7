//! `selvedge completions`

use std::io::{Write, stdout};

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use clap::{Arg, CommandFactory};
use clap_complete::Shell;
use selvedge::EndpointType;

#[derive(clap::Args)]
pub struct Args {
    /// The shell to complete in
    shell: Shell,
}

/// These flags take other spellings too, so only a shell is given their values as a list.
fn with_values(flag: Arg) -> Arg {
    let values: Vec<String> = match flag.get_id().as_str() {
        "provider" => selvedge::providers().iter().map(|provider| provider.name().into()).collect(),
        "endpoint_type" => EndpointType::ALL.iter().map(EndpointType::to_string).collect(),
        _ => return flag,
    };
    flag.value_parser(PossibleValuesParser::new(values))
}

pub fn run(args: &Args) -> Result<()> {
    let mut command = crate::Command::command().mut_subcommands(|tool| tool.mut_args(with_values));
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut command, "selvedge", &mut script);
    Ok(stdout().write_all(&script)?)
}
