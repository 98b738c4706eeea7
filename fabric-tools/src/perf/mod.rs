//! `selvedge pingpong` and `selvedge bw`: a server and a client, measuring one size after another.

mod args;
mod control;
mod flags;
mod laps;
mod local;
mod pace;
mod pattern;
mod pingpong;
mod remote;
mod report;
mod session;
mod stopwatch;
mod stream;

use anyhow::{Context, Result, bail, ensure};
use args::Operation;
pub use args::{Args, BwArgs};
use clap::ArgMatches;
use control::{Control, Role};
use flags::Flags;
use pace::Pace;
use report::Report;
use rustix::thread::{CpuSet, sched_setaffinity};
use selvedge::{Candidate, Capabilities, EndpointType};
use session::Session;

use crate::stderr::say;

const CONTROL_PORT: u16 = 47592;

pub fn run(args: &Args, matches: &ArgMatches) -> Result<()> {
    // Before any wait for the other side, so that a mistake shows at once.
    sizes_for(args, &args.selection.best(Some(args.endpoint_type))?)?;
    let (flags, port) = (Flags::of(matches)?, args.port());
    let measure = |control| measure(flags, control);
    match (&args.server, args.local, args.local_client) {
        (_, _, Some(port)) => measure(Control::connect(local::host(args), port, args.ipv6)?),
        (_, true, _) => local::with_client(args, port.unwrap_or(0), measure),
        (Some(server), ..) => {
            measure(Control::connect(&server.host, port.unwrap_or(CONTROL_PORT), args.ipv6)?)
        }
        (None, ..) => measure(Control::listen(port.unwrap_or(CONTROL_PORT), args.verbose)?),
    }
}

fn sizes_for(args: &Args, candidate: &Candidate) -> Result<Vec<usize>> {
    if args.op != Operation::Send && args.endpoint_type == EndpointType::Dgram {
        bail!("datagram endpoints have no RMA; use -e rdm or -e msg");
    }
    args.sizes(candidate.info.limits)
}

/// The best offer that reaches the other side. The data takes the way that the control connection came, if a
/// domain lies on it.
fn candidate_for(args: &Args, control: &Control) -> Result<Candidate> {
    let (arrived_at, hints) =
        (control.local_ip()?, args.selection.hints(Some(args.endpoint_type))?);
    let found = selvedge::discover(&hints);
    let reaches = |one: &&Candidate| {
        arrived_at.is_loopback() || one.info.capabilities.contains(Capabilities::REMOTE_COMM)
    };
    let Some(best) = found.candidates.iter().find(reaches) else { return Ok(found.best()?) };
    let lies_on_it = |one: &&Candidate| {
        one.info.provider == best.info.provider && one.info.ip == Some(arrived_at)
    };
    Ok(found.candidates.iter().find(lies_on_it).unwrap_or(best).clone())
}

fn measure(flags: Flags, mut control: Control) -> Result<()> {
    let (args, stream) = &flags.settle(&mut control)?;
    let candidate = &candidate_for(args, &control)?;
    let sizes = &sizes_for(args, candidate)?;
    // The hosts may differ in what they offer.
    control.agree(&[("-p", candidate.info.provider.clone()), ("-S", format!("{sizes:?}"))])?;
    if let Some([server, client]) = args.pin {
        pin(if control.role == Role::Server { server } else { client })?;
    }
    let mut session = Session::open(args, candidate, control)?;
    let mut report = Report::new(
        args.json,
        stream.is_none() && matches!(args.op, Operation::Send | Operation::Write),
    );
    for &size in sizes {
        let run = |session: &mut Session, count| match (stream, args.op) {
            (None, Operation::Send) => pingpong::run(session, size, count),
            (None, Operation::Write) => remote::trade_writes(session, size, count),
            (None, op) => remote::run(session, op, size, count, 1),
            (Some(stream), op) => stream::run(session, op, stream, size, count),
        };
        let (iterations, figures) = match args.iterations {
            Some(count) => (count.get(), laps::counted(&mut session, count.get(), run)?),
            None => laps::paced(&mut session, Pace::new(sizes.len()), run)?,
        };
        if args.verbose {
            say(format_args!("{:?}", session.endpoint.statistics()?));
            session.path.iter().for_each(say);
        }
        report.row(size, iterations, &figures)?;
    }
    Ok(())
}

fn pin(cpu: usize) -> Result<()> {
    ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu} to pin to");
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set).with_context(|| format!("could not pin to CPU {cpu}"))
}
