//! An endpoint's counts, and their form in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::AddAssign;

use crate::Address;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Counter,
    Gauge,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Scope {
    Endpoint,
    Peer,
}

struct Family {
    name: &'static str,
    help: &'static str,
    kind: Kind,
    /// The narrowest that has it.
    scope: Scope,
    value: fn(&Statistics) -> u64,
}

macro_rules! statistics {
    ($(#[doc = $help:literal] $name:ident: $kind:ident, $scope:ident;)+) => {
        /// The counts of an endpoint, or of one of its peers. A peer's `stalls`, `retries`, `drops` and `peers` are 0.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Statistics {
            $(#[doc = $help] pub $name: u64,)+
        }

        impl AddAssign for Statistics {
            fn add_assign(&mut self, other: Self) {
                $(self.$name = self.$name.wrapping_add(other.$name);)+
            }
        }

        const FAMILIES: &[Family] = &[$(Family {
            name: stringify!($name),
            help: $help,
            kind: Kind::$kind,
            scope: Scope::$scope,
            value: |counts| counts.$name,
        }),+];
    };
}

// Counts that rise together lie apart, or the compiler would add to them as a vector, which takes longer.
statistics! {
    /// Sends and injects that succeeded.
    messages_sent: Counter, Peer;
    /// Messages placed in a receive buffer. For one peer, those that have arrived, matched or not.
    messages_received: Counter, Peer;
    /// The bytes of the messages sent.
    bytes_sent: Counter, Peer;
    /// The bytes of the messages received.
    bytes_received: Counter, Peer;
    /// RMA reads that succeeded.
    reads: Counter, Peer;
    /// RMA writes that succeeded.
    writes: Counter, Peer;
    /// Atomics that succeeded.
    atomics: Counter, Peer;
    /// The bytes of those reads.
    bytes_read: Counter, Peer;
    /// The bytes of those writes.
    bytes_written: Counter, Peer;
    /// Operations that failed, unless they were cancelled. For one peer, receives are left out.
    failures: Counter, Peer;
    /// Posts refused for lack of room, and messages held back by a full path or lack of credit.
    stalls: Counter, Endpoint;
    /// Connection attempts and frames that the transport had to repeat.
    retries: Counter, Endpoint;
    /// Datagrams thrown away here, on sending or on arrival.
    drops: Counter, Endpoint;
    /// Receives and standing peeks that now wait. For one peer, the unmatched receives that name it.
    posted_receives: Gauge, Peer;
    /// Sends, RMA and atomics that have yet to complete.
    pending_sends: Gauge, Peer;
    /// Messages that now wait for a receive.
    unmatched_messages: Gauge, Peer;
    /// Memory now held for those messages, bookkeeping included.
    unexpected_bytes: Gauge, Peer;
    /// Peers that it now has a link to.
    peers: Gauge, Endpoint;
}

/// The statistics of any number of endpoints. It prints as Prometheus text.
#[derive(Clone, Debug, Default)]
pub struct Metrics {
    /// By their labels.
    endpoints: BTreeMap<String, Statistics>,
    peers: BTreeMap<String, Statistics>,
}

fn label(name: &str, value: &str) -> String {
    let value = value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
    format!("{name}=\"{value}\"")
}

impl Metrics {
    /// None so far.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds an endpoint's counts under a name of your choice. Those of the same name are summed.
    pub fn add(&mut self, endpoint: &str, counts: Statistics) -> &mut Self {
        *self.endpoints.entry(label("endpoint", endpoint)).or_default() += counts;
        self
    }

    /// Adds the counts of its peers, as series whose names start with `selvedge_peer_`.
    pub fn add_peers(
        &mut self,
        endpoint: &str,
        peers: impl IntoIterator<Item = (Address, Statistics)>,
    ) -> &mut Self {
        for (peer, counts) in peers {
            let labels = [label("endpoint", endpoint), label("peer", peer.as_str())].join(",");
            *self.peers.entry(labels).or_default() += counts;
        }
        self
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let endpoints = FAMILIES.iter().map(|family| ("selvedge", family, &self.endpoints));
        let by_peer = FAMILIES.iter().filter(|family| family.scope == Scope::Peer);
        let all = endpoints.chain(by_peer.map(|family| ("selvedge_peer", family, &self.peers)));
        for (prefix, family, series) in all.filter(|(.., series)| !series.is_empty()) {
            let (kind, suffix) = match family.kind {
                Kind::Counter => ("counter", "_total"),
                Kind::Gauge => ("gauge", ""),
            };
            let name = format!("{prefix}_{}{suffix}", family.name);
            writeln!(f, "# HELP {name} {}\n# TYPE {name} {kind}", family.help.trim())?;
            for (labels, counts) in series {
                writeln!(f, "{name}{{{labels}}} {}", (family.value)(counts))?;
            }
        }
        Ok(())
    }
}

#[test]
fn metrics_have_one_head_for_each_family_and_keep_a_name_as_text() {
    let (counts, mut metrics) =
        (Statistics { reads: 2, peers: 1, ..Statistics::default() }, Metrics::new());
    metrics.add("a", counts).add("\"} 1\n\\", counts).add("a", counts);
    let text = metrics.add_peers("a", [("shm://b".parse().unwrap(), counts)]).to_string();
    let lines_of = |name: &str| Vec::from_iter(text.lines().filter(|line| line.contains(name)));
    let reads = [
        "# HELP selvedge_reads_total RMA reads that succeeded.",
        "# TYPE selvedge_reads_total counter",
        r#"selvedge_reads_total{endpoint="\"} 1\n\\"} 2"#,
        r#"selvedge_reads_total{endpoint="a"} 4"#,
    ];
    assert_eq!(lines_of("selvedge_reads"), reads);
    assert_eq!(
        lines_of("selvedge_peer_reads")[2],
        r#"selvedge_peer_reads_total{endpoint="a",peer="shm://b"} 2"#
    );
    assert_eq!(lines_of("selvedge_peers")[1], "# TYPE selvedge_peers gauge");
    assert!(lines_of("selvedge_peer_peers").is_empty());
}
