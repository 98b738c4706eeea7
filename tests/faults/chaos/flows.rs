//! The streams of operations that make up each protocol's traffic.

use selvedge::{CompletionLevel, Limits};

use super::plan::Protocol;
use crate::payload::Source;

/// More than the survivor's cap and any provider's share for one peer.
const UNWANTED_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Send(CompletionLevel),
    /// One window of messages that no receive takes.
    Unwanted,
    Receive,
    MultiReceive,
    ReceiveFromAny,
    Datagram,
    Read,
    Write,
    FetchAdd,
    Greet,
    Close,
    Connect,
    /// Takes the other side's connections as they come.
    Accept,
}

#[derive(Debug)]
pub struct Flow {
    pub work: Work,
    /// How many operations it keeps open.
    pub window: usize,
    pub shortest: usize,
    pub longest: usize,
    pub source: Source,
    pub open: usize,
    pub started: u32,
    pub succeeded: u64,
    pub is_halted: bool,
}

impl Flow {
    /// Whether it names the peer, and so can be left to run until it sees the death.
    pub fn names_peer(&self) -> bool {
        use Work::*;
        !matches!(self.work, ReceiveFromAny | Datagram | Greet | Close | Connect | Accept)
    }

    pub fn has_room(&self) -> bool {
        let held = if self.work == Work::Unwanted { self.started as usize } else { self.open };
        !self.is_halted && self.work != Work::Accept && held < self.window
    }
}

pub fn flows(protocol: Protocol, limits: Limits, large: usize) -> Vec<Flow> {
    use Source::*;
    use Work::*;
    let (eager, send) = (limits.max_eager, Send(CompletionLevel::Transmit));
    let flow = |work, window, (shortest, longest), source| {
        let (open, started, succeeded, is_halted) = Default::default();
        Flow { work, window, shortest, longest, source, open, started, succeeded, is_halted }
    };
    let both = |works: [Work; 2], window, sizes, source| {
        Vec::from(works.map(|work| flow(work, window, sizes, source)))
    };
    // Two in three are eager.
    let mixed = (eager / 256, eager * 16);
    match protocol {
        Protocol::Greeting => both([Greet, ReceiveFromAny], 2, (0, 64), Heap),
        Protocol::Connections => both([Connect, Accept], 2, mixed, Either),
        Protocol::Eager => both([send, Receive], 16, (0, eager), Either),
        Protocol::Starved => both([send, Receive], 256, (eager / 2, eager), Heap),
        Protocol::Congested => {
            let unwanted = flow(Unwanted, UNWANTED_BYTES / eager, (eager, eager), Heap);
            [unwanted].into_iter().chain(both([send, Receive], 16, (0, eager), Either)).collect()
        }
        Protocol::PoolRendezvous => both([send, Receive], 3, (eager + 1, large), Pool),
        Protocol::HeapRendezvous => both([send, Receive], 3, (eager + 1, large), Heap),
        Protocol::MultiReceive => {
            vec![flow(send, 16, mixed, Either), flow(MultiReceive, 2, mixed, Either)]
        }
        Protocol::Delivery => both([Send(CompletionLevel::Delivery), Receive], 8, mixed, Either),
        Protocol::Read => vec![flow(Read, 4, (1, large / 2), Either)],
        Protocol::Write => vec![flow(Write, 3, (1, large / 2), Either)],
        Protocol::Atomics => vec![flow(FetchAdd, 16, (8, 8), Either)],
        Protocol::Datagrams => both([Datagram, ReceiveFromAny], 8, (0, limits.max_message), Either),
        Protocol::Group => Vec::new(),
        Protocol::Close => both([Close, ReceiveFromAny], 2, mixed, Either),
    }
}
