//! Starts this program again to play a part in a case.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::process::{self, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, panic, thread};

use rustix::process::{Resource, Signal, getrlimit, set_parent_process_death_signal, setrlimit};

use crate::Trial;

const VARIABLE: &str = "SELVEDGE_CONFORMANCE_ORDER";
/// The exit code of a part that was played to its end. Not 0, which a program that never reached
/// the suite might also give.
pub(crate) const FINISHED: i32 = 42;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Lead,
    /// The lead's peer with this number, from 1.
    Helper(usize),
}

/// Tells a process its part.
#[derive(PartialEq, Eq)]
pub(crate) struct Order {
    pub role: Role,
    pub domain: String,
    pub is_brief: bool,
    trial: String,
}

impl Order {
    pub fn new(role: Role, trial: &Trial) -> Self {
        Self {
            role,
            domain: trial.info.domain.clone(),
            is_brief: trial.is_brief,
            trial: format!("{} {}", trial.endpoint_type(), trial.name()),
        }
    }

    pub fn received() -> Option<Self> {
        let text = env::var(VARIABLE).ok()?;
        let mut lines = text.lines().map(str::to_owned);
        let number = lines.next()?.parse().ok()?;
        let role = if number == 0 { Role::Lead } else { Role::Helper(number) };
        let is_brief = lines.next()?.parse().ok()?;
        Some(Self { role, is_brief, domain: lines.next()?, trial: lines.next()? })
    }

    /// Makes a failure in any thread, or the parent's end, end this process.
    pub fn prepare_process(&self) {
        let who = if self.role == Role::Lead { "lead" } else { "peer" };
        panic::set_hook(Box::new(move |panic| {
            // In one write, since both sides may fail at once.
            let _ = io::stderr().write_all(format!("the {who} {panic}\n").as_bytes());
            process::exit(1);
        }));
        set_parent_process_death_signal(Some(Signal::KILL)).expect("the signal is valid");
        let mut files = getrlimit(Resource::Nofile);
        files.current = files.maximum;
        setrlimit(Resource::Nofile, files).expect("a soft limit may be raised to the hard one");
    }

    pub fn finish(&self) -> ! {
        process::exit(FINISHED)
    }
}

pub(crate) struct Launcher {
    arguments: Vec<OsString>,
}

impl Launcher {
    pub fn new(arguments: Vec<OsString>) -> Self {
        Self { arguments }
    }

    pub fn command(&self, order: &Order) -> io::Result<Command> {
        let number = if let Role::Helper(number) = order.role { number } else { 0 };
        let mut command = Command::new(env::current_exe()?);
        command.args(&self.arguments).env(
            VARIABLE,
            format!("{number}\n{}\n{}\n{}", order.is_brief, order.domain, order.trial),
        );
        command.stdin(Stdio::null()).stdout(Stdio::null());
        Ok(command)
    }

    /// Runs a lead to its end, or until `watchdog` has passed. The error says what went wrong.
    pub fn supervise(&self, order: &Order, watchdog: Duration) -> Result<(), String> {
        let run = || -> io::Result<_> {
            let (mut pipe, stderr) = io::pipe()?;
            let mut lead = self.command(order)?.stderr(stderr).spawn()?;
            // The pipe ends once the lead and all its helpers have gone.
            let (sender, ended) = mpsc::channel();
            thread::spawn(move || {
                let mut output = Vec::new();
                let _ = pipe.read_to_end(&mut output);
                let _ = sender.send(String::from_utf8_lossy(&output).trim().to_owned());
            });
            let output = ended.recv_timeout(watchdog);
            if output.is_err() {
                lead.kill()?;
            }
            let status = lead.wait()?;
            Ok(match output {
                Ok(_) if status.code() == Some(FINISHED) => Ok(()),
                Ok(output) if output.is_empty() => Err(format!("it ended early, with {status}")),
                Ok(output) => Err(output),
                Err(_) => {
                    let output = ended.recv_timeout(Duration::from_secs(1)).unwrap_or_default();
                    Err(format!("it hung for {watchdog:?} {output}").trim().to_owned())
                }
            })
        };
        run().unwrap_or_else(|error| Err(format!("could not run the case: {error}")))
    }
}
