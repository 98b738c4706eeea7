//! `with-verbs-model PROFILE COMMAND [ARG...]` runs a command on the model.

use std::process::{Command, ExitCode};
use std::{env, io};

use selvedge_verbs_model::{Model, Profile};

fn main() -> io::Result<ExitCode> {
    let mut words = env::args_os().skip(1);
    let profile = words.next().and_then(|name| Profile::named(name.to_str()?));
    let (Some(profile), Some(program)) = (profile, words.next()) else {
        let names = Vec::from_iter(Profile::ALL.iter().map(|profile| profile.name)).join(", ");
        eprintln!("usage: with-verbs-model PROFILE COMMAND [ARG...]; the profiles are {names}");
        return Ok(ExitCode::from(2));
    };
    let build = env::current_exe()?.with_file_name("deps");
    let status = Model::new(profile).run(Command::new(program).args(words), &build)?;
    Ok(ExitCode::from(status.code().unwrap_or(1) as u8))
}
