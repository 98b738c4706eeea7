//! `selvedge doctor`

mod devices;
mod host;
mod paths;
mod sandbox;

use std::fmt::Display;
use std::io::{Write, stdout};

use anyhow::{Result, ensure};
use selvedge::Address;
use serde::Serialize;

#[derive(clap::Args)]
pub struct Args {
    /// An endpoint's address. Each path to it is tested too
    peer: Option<Address>,
    /// Listen on every interface, print an address for another host's doctor, and wait
    #[arg(long, conflicts_with = "peer")]
    serve: bool,
    /// Print one JSON object per line
    #[arg(long)]
    json: bool,
    /// Make only this system call, in a process that a sandbox may kill
    #[arg(long, hide = true)]
    probe: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Something is absent or slower, and programs work all the same.
    Note,
    Mend,
}

#[derive(Serialize)]
struct Finding {
    topic: String,
    verdict: Verdict,
    detail: String,
    remedy: Option<String>,
}

impl Finding {
    fn new(verdict: Verdict, topic: impl Display, detail: impl Display) -> Self {
        Self { topic: topic.to_string(), verdict, detail: detail.to_string(), remedy: None }
    }

    fn remedy(self, remedy: impl Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    fn text(&self) -> String {
        let verdict = match self.verdict {
            Verdict::Ok => "ok",
            Verdict::Note => "note",
            Verdict::Mend => "MEND",
        };
        let remedy =
            self.remedy.as_ref().map(|remedy| format!("\n      {remedy}")).unwrap_or_default();
        format!("{verdict:4}  {}: {}{remedy}", self.topic, self.detail)
    }
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(call) = &args.probe {
        sandbox::probe(call);
    }
    if args.serve {
        return paths::serve();
    }
    let mut faults = 0;
    let mut show = |findings: Vec<Finding>| -> Result<()> {
        for finding in findings {
            faults += usize::from(finding.verdict == Verdict::Mend);
            writeln!(
                stdout(),
                "{}",
                if args.json { serde_json::to_string(&finding)? } else { finding.text() }
            )?;
        }
        Ok(())
    };
    show(host::findings())?;
    let (sandbox, is_deadly) = sandbox::findings()?;
    show(sandbox)?;
    if !is_deadly {
        show(devices::findings())?;
        args.peer.iter().try_for_each(|peer| show(paths::findings(peer)?))?;
    }
    ensure!(faults == 0, "{faults} of these must be mended");
    Ok(())
}
