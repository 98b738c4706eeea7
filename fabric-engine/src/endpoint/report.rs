//! Says in words what an endpoint waits for and what has come instead, for `selvedge top` and for the log.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::time::Instant;

use rustc_hash::FxHashMap;
use selvedge_core::{Address, Filter, PeerId, Statistics};

use super::delivery::Envelope;
use super::unexpected::UnexpectedMsg;
use super::{Context, Endpoint};
use crate::proto::Work;
use crate::transport::Transport;

/// Each list is cut to so many lines.
const MOST_LINES: usize = 32;
/// So many kinds of message are named in a warning, and beside a receive.
const MOST_NAMED: usize = 4;

/// The counts of an endpoint's peers at one time, from which the next report takes its rates.
pub(super) struct Sample {
    at: Instant,
    peers: FxHashMap<Address, Statistics>,
}

/// How often each line occurs.
#[derive(Default)]
struct Tally(BTreeMap<String, usize>);

impl FromIterator<String> for Tally {
    fn from_iter<I: IntoIterator<Item = String>>(lines: I) -> Self {
        let mut tally = Self::default();
        lines.into_iter().for_each(|line| *tally.0.entry(line).or_default() += 1);
        tally
    }
}

impl Tally {
    fn lines(&self, most: usize) -> Vec<String> {
        cut(self.0.iter().map(|(line, count)| counted(line, *count)), most)
    }
}

/// The kinds of unmatched message, by their lines, with one of each and their number.
struct Unmatched(BTreeMap<String, (Envelope, usize)>);

impl Unmatched {
    fn lines(&self, is_wanted: impl Fn(&Envelope) -> bool, most: usize) -> Vec<String> {
        let wanted = Vec::from_iter(self.0.iter().filter(|(_, (envelope, _))| is_wanted(envelope)));
        cut(wanted.into_iter().map(|(line, (_, count))| counted(line, *count)), most)
    }
}

fn counted(line: &str, count: usize) -> String {
    if count == 1 { line.to_owned() } else { format!("{line} ({count} times)") }
}

fn cut(lines: impl ExactSizeIterator<Item = String>, most: usize) -> Vec<String> {
    let rest = lines.len().checked_sub(most + 1).map(|rest| format!("and {} more", rest + 1));
    lines.take(most).chain(rest).collect()
}

impl Endpoint {
    fn name_peer(&self, cx: &Context, id: PeerId) -> String {
        match (&self.legend, cx.vectors[self.vector].get(id)) {
            (Some(_), _) if !id.is_transient() => format!("rank {}", id.index()),
            (_, Ok(entry)) => format!("{id} ({})", entry.address),
            (_, Err(_)) => id.to_string(),
        }
    }

    fn name_sender(&self, cx: &Context, id: Option<PeerId>, address: &Address) -> String {
        id.map_or_else(|| address.to_string(), |id| self.name_peer(cx, id))
    }

    /// `None` if it is of no interest to the program.
    fn name_tag(&self, tag: Option<u64>, ignored: u64) -> Option<String> {
        let number = |tag: u64| if tag < 1 << 20 { tag.to_string() } else { format!("{tag:#x}") };
        Some(match (tag, self.legend.as_ref().and_then(|legend| legend.tag)) {
            (Some(tag), Some(call_of)) => format!("a message of {}", call_of(tag)?),
            (None, _) => "an untagged message".to_owned(),
            (Some(_), _) if ignored == u64::MAX => "any tag".to_owned(),
            (Some(tag), _) if ignored == 0 => format!("tag {}", number(tag)),
            (Some(tag), _) => format!("tag {} ignoring {ignored:#x}", number(tag)),
        })
    }

    fn name_message(&self, cx: &Context, message: &UnexpectedMsg) -> Option<String> {
        let (envelope, address) =
            (message.envelope, message.origin.identity(&self.peers).address());
        let (tag, sender) = (
            self.name_tag(envelope.label.tag(), 0)?,
            self.name_sender(cx, envelope.sender, address),
        );
        Some(format!("{tag} from {sender}, {} bytes", envelope.len))
    }

    fn unmatched(&self, cx: &Context) -> Unmatched {
        let mut kinds = BTreeMap::new();
        for message in self.receiver.unexpected.iter() {
            if let Some(line) = self.name_message(cx, message) {
                kinds.entry(line).or_insert((message.envelope, 0)).1 += 1;
            }
        }
        Unmatched(kinds)
    }

    pub(super) fn warn_of_unmatched(&self, cx: &Context) {
        if tracing::enabled!(tracing::Level::WARN)
            && let messages = self.unmatched(cx).lines(|_| true, MOST_NAMED)
            && !messages.is_empty()
        {
            tracing::warn!(address = %self.address, "closing with messages that no receive has taken: {}", messages.join("; "));
        }
    }

    /// A line for each kind of receive, with the messages that have its sender or its tag, but not both.
    fn waits(&self, cx: &Context, unmatched: &Unmatched) -> Vec<String> {
        let mut kinds = FxHashMap::<&Filter, usize>::default();
        self.receiver.posted.filters().for_each(|filter| *kinds.entry(filter).or_default() += 1);
        let mut kinds = Vec::from_iter(kinds.into_iter().filter_map(|(filter, count)| {
            Some((filter, self.name_tag(filter.tag(), filter.ignored())?, count))
        }));
        kinds.sort_by_key(|(filter, ..)| (filter.source, filter.tag()));
        let line = |(filter, tag, count): (&Filter, String, usize)| {
            let source = filter.source.map_or("anyone".to_owned(), |id| self.name_peer(cx, id));
            let wait = counted(&format!("{tag} from {source}"), count);
            let is_near = |envelope: &Envelope| {
                filter.source.is_none()
                    || filter.source == envelope.sender
                    || filter.admits(envelope.label, filter.source)
            };
            match unmatched.lines(is_near, MOST_NAMED).join("; ").as_str() {
                "" => wait,
                near => format!("{wait}, but what came is {near}"),
            }
        };
        cut(kinds.into_iter().map(line), MOST_LINES)
    }

    fn unfinished(&self, cx: &Context) -> Tally {
        let line = |key| {
            let op = self.sender.ops.get(key)?;
            let what = match &op.work {
                Work::Send { label, .. } => self.name_tag(label.tag(), 0)?,
                Work::Rma(_) => "RMA".to_owned(),
                Work::Atomic(_) => "an atomic".to_owned(),
            };
            let peer = &self.peers[op.peer];
            Some(format!(
                "{what} to {}, {} bytes",
                self.name_sender(cx, peer.id, peer.address()),
                op.len
            ))
        };
        self.peers
            .iter()
            .flat_map(|(_, peer)| peer.all_ops(&self.sender.ops))
            .filter_map(line)
            .collect()
    }

    fn links(&self, cx: &Context, transport: &impl Transport, now: &Sample) -> Vec<String> {
        // Of two links to one peer, the one in use is shown.
        let mut peers = Vec::from_iter(self.peers.iter().map(|(_, peer)| peer));
        peers.sort_by_key(|peer| {
            (peer.id.is_none(), peer.id, peer.address().as_str(), !peer.is_chosen)
        });
        peers.dedup_by_key(|peer| peer.address());
        let line = |peer: &crate::peer::Peer| {
            let (path, counts) =
                (transport.path(peer.link(), peer.address()), now.peers[peer.address()]);
            let way = match (path.provider(), path.active().count()) {
                (Some(provider), 1) if peer.is_open() => format!("by {provider}"),
                (Some(provider), rails) if peer.is_open() => {
                    format!("by {rails} rails of {provider}")
                }
                _ => "connecting".to_owned(),
            };
            let flow = |of: fn(&Statistics) -> [u64; 2]| {
                let [count, bytes] = of(&counts);
                let rate = self.sample.as_ref().map(|last| {
                    let [count_then, bytes_then] =
                        last.peers.get(peer.address()).map_or([0; 2], of);
                    let per_second = |rise: u64| rise as f64 / (now.at - last.at).as_secs_f64();
                    let (count, bytes) =
                        (count.saturating_sub(count_then), bytes.saturating_sub(bytes_then));
                    format!(" ({:.0}/s, {:.1} MB/s)", per_second(count), per_second(bytes) / 1e6)
                });
                format!("{count}{}", rate.unwrap_or_default())
            };
            let accesses = |counts: &Statistics| {
                [
                    counts.reads + counts.writes + counts.atomics,
                    counts.bytes_read + counts.bytes_written,
                ]
            };
            format!(
                "{} {way}: sent {}, received {}{}",
                self.name_sender(cx, peer.id, peer.address()),
                flow(|counts| [counts.messages_sent, counts.bytes_sent]),
                flow(|counts| [counts.messages_received, counts.bytes_received]),
                if accesses(&counts)[0] > 0 {
                    format!(", RMA {}", flow(accesses))
                } else {
                    String::new()
                },
            )
        };
        cut(peers.into_iter().map(line), MOST_LINES)
    }

    /// Its rates are for the time since the last report.
    pub fn write_report(
        &mut self,
        cx: &Context,
        transport: &impl Transport,
        out: &mut String,
    ) -> fmt::Result {
        let now =
            Sample { at: Instant::now(), peers: self.peer_statistics().into_iter().collect() };
        let Statistics { stalls, retries, failures, .. } = self.statistics();
        match (&self.legend, self.lane.map_or(0, |lane| lane.number)) {
            (Some(legend), 0) => write!(out, "{} at {}", legend.name, self.address),
            (Some(legend), _) => write!(out, "{}", legend.name),
            (None, 0) => write!(out, "endpoint {}", self.address),
            (None, lane) => write!(out, "lane {lane} of {}", self.address),
        }?;
        writeln!(out, ": {stalls} stalls, {retries} retries, {failures} failures")?;
        let unmatched = self.unmatched(cx);
        for (head, lines) in [
            ("waits for", self.waits(cx, &unmatched)),
            ("unmatched", unmatched.lines(|_| true, MOST_LINES)),
            ("sending", self.unfinished(cx).lines(MOST_LINES)),
            ("peer", self.links(cx, transport, &now)),
        ] {
            lines.iter().try_for_each(|line| writeln!(out, "  {head:9} {line}"))?;
        }
        self.sample = Some(Box::new(now));
        Ok(())
    }
}
