//! Tests each path to a peer, by a read with a key that names no region. The peer refuses it, and its program sees nothing.

use std::io::{Write, stdout};
use std::time::{Duration, Instant};

use anyhow::Result;
use selvedge::{Address, Auto, Capabilities, CauseKind, EndpointOptions, Error, Hints, Rma, Token};

use super::{Finding, Verdict};

/// Longer than a transport takes to give up on an address that no host has.
const PATIENCE: Duration = Duration::from_secs(8);

pub fn serve() -> Result<()> {
    let domain =
        selvedge::open(&Hints::new().provider("auto").capabilities(Capabilities::REMOTE_COMM))?;
    let queue = domain.completion_queue(1)?;
    let endpoint = domain.endpoint(EndpointOptions::new(&queue))?;
    writeln!(stdout(), "selvedge doctor {}", endpoint.address())?;
    loop {
        queue.next(None)?;
    }
}

pub fn findings(peer: &Address) -> Result<Vec<Finding>> {
    let parts = if peer.scheme() == "auto" { Auto::parts(peer)? } else { vec![peer.clone()] };
    let outcomes = Vec::from_iter(parts.iter().map(round_trip));
    let is_reached = outcomes.iter().any(|outcome| matches!(outcome, Ok(Some(_))));
    let finding = |(part, outcome): (&Address, selvedge::Result<Option<Duration>>)| {
        let topic = format!("path {part}");
        match outcome {
            Ok(Some(time)) => {
                Finding::new(Verdict::Ok, topic, format!("it connected and answered in {time:.1?}"))
            }
            Ok(None) => Finding::new(
                Verdict::Mend,
                topic,
                format!("no answer came in {PATIENCE:?}"),
            )
            .remedy(
                "Look for a firewall, and check that the peer's program is reading or waiting.",
            ),
            // Its name is only on its own host, and this one may lack its kind of device.
            Err(error)
                if is_reached
                    && (part.scheme() == "shm" || !matches!(error, Error::PeerGone { .. })) =>
            {
                Finding::new(Verdict::Note, topic, error)
            }
            Err(error) => {
                let remedy = match &error {
                    Error::PeerGone { cause, .. } if cause.kind() == CauseKind::Absent => Some(
                        "Check that the peer runs, and asked for REMOTE_COMM if it is on another host.",
                    ),
                    Error::PeerGone { cause, .. } if cause.kind() == CauseKind::Unreachable => {
                        Some(
                            "Check the route and the firewall, or leave this interface out of the peer's SELVEDGE_AUTO_INTERFACES.",
                        )
                    }
                    _ => None,
                };
                remedy.into_iter().fold(Finding::new(Verdict::Mend, topic, error), Finding::remedy)
            }
        }
    };
    Ok(parts.iter().zip(outcomes).map(finding).collect())
}

fn round_trip(address: &Address) -> selvedge::Result<Option<Duration>> {
    // It knows which of this host's ports is nearest.
    let provider =
        if ["shm", "tcp", "verbs"].contains(&address.scheme()) { "auto" } else { address.scheme() };
    let domain = selvedge::open(&Hints::new().provider(provider))?;
    let queue = domain.completion_queue(1)?;
    let endpoint = domain.endpoint(EndpointOptions::new(&queue))?;
    let (peer, start) = (endpoint.peers().insert(address)?, Instant::now());
    endpoint.read(Rma::new(Vec::new(), Token::from_key(u64::MAX).at(0)).to(peer))?;
    let entry = queue.next(Some(PATIENCE))?;
    let time = start.elapsed();
    let _ = endpoint.close(Duration::ZERO);
    match entry.as_ref().map(|entry| entry.error()) {
        None => Ok(None),
        Some(None | Some(Error::Access(_))) => Ok(Some(time)),
        Some(Some(error)) => Err(error.clone()),
    }
}
