//! Opens what each provider offers, and looks at each RDMA port.

use std::fs;
use std::path::Path;

use selvedge::{Candidate, EndpointOptions, EndpointType, Hints, Verbs};

use super::{Finding, Verdict};

/// A job of 64 peers fits in the first. Under the second, RDMA has less than 256 MiB.
const LEAST_LOCKED: usize = 8 << 20;
const AMPLE_LOCKED: usize = 1 << 30;

pub fn findings() -> Vec<Finding> {
    let offers = |provider: &str| {
        selvedge::discover(&Hints::new().provider(provider).endpoint_type(EndpointType::Rdm))
    };
    let mut findings = Vec::new();
    for provider in ["auto", "shm", "tcp", "scif"] {
        findings.push(match offers(provider).best() {
            Ok(best) => try_out(&best),
            Err(error) => Finding::new(Verdict::Mend, provider, error),
        });
    }
    findings.extend(rdma_ports());
    let usable = offers("verbs").candidates;
    findings.extend(usable.iter().chain(&offers("verbs-ud").candidates).map(try_out));
    findings.extend(usable.first().map(|_| locked_memory(Verbs::locked_memory_limit())));
    findings
}

fn try_out(candidate: &Candidate) -> Finding {
    let info = &candidate.info;
    let topic = format!("{} on {}", info.provider, info.domain);
    let open = || {
        let domain = candidate.open()?;
        domain.endpoint(EndpointOptions::new(&domain.completion_queue(1)?))
    };
    match open() {
        Ok(_) => {
            Finding::new(Verdict::Ok, topic, format!("it opens, on the fabric {}", info.fabric))
        }
        Err(error) => Finding::new(Verdict::Mend, topic, error),
    }
}

/// The ports that can't be used. Their errors hold their remedies.
fn rdma_ports() -> Vec<Finding> {
    let known = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let known =
        Vec::from_iter(known.map(|device| device.file_name().to_string_lossy().into_owned()))
            .join(", ");
    let unseen = |remedy| {
        Finding::new(
            Verdict::Mend,
            "RDMA",
            format!("the kernel has {known}, but libibverbs finds no device"),
        )
        .remedy(remedy)
    };
    vec![match Verbs::ports() {
        Ok(ports) if !ports.is_empty() => {
            // A card's spare port is often left down.
            let verdict =
                if ports.iter().any(Result::is_ok) { Verdict::Note } else { Verdict::Mend };
            return ports
                .into_iter()
                .filter_map(Result::err)
                .map(|error| Finding::new(verdict, "RDMA", error))
                .collect();
        }
        _ if known.is_empty() => Finding::new(
            Verdict::Note,
            "RDMA",
            "this host has no device, so other hosts are reached by tcp",
        ),
        Err(error) => Finding::new(Verdict::Mend, "RDMA", error),
        Ok(_) if Path::new("/dev/infiniband").exists() => {
            unseen("Install the card's driver for it; on Debian, ibverbs-providers.")
        }
        Ok(_) => unseen("Load the module ib_uverbs, or give the container /dev/infiniband."),
    }]
}

fn locked_memory(limit: usize) -> Finding {
    let finding = |verdict, effect| {
        Finding::new(verdict, "locked memory", format!("{} KiB, {effect}", limit >> 10))
            .remedy("Raise it with ulimit -l, LimitMEMLOCK in a systemd unit, or docker's --ulimit memlock=-1.")
    };
    match limit {
        ..LEAST_LOCKED => finding(Verdict::Mend, "too little for a job on verbs"),
        LEAST_LOCKED..AMPLE_LOCKED => {
            finding(Verdict::Note, "of which RDMA may use a quarter; other transfers are copied")
        }
        usize::MAX => Finding::new(Verdict::Ok, "locked memory", "no limit"),
        _ => Finding::new(Verdict::Ok, "locked memory", format!("{} MiB", limit >> 20)),
    }
}
