//! Matches out of order among `depth` waiting receives or messages. Run it under callgrind with
//! two counts: the difference is what the extra matches took.

use anyhow::{Result, bail, ensure};
use selvedge::{Buffer, EndpointOptions, Message, Peek, Receive};

use crate::Node;

const SOURCES: u64 = 3;
/// The bits of a tag that a masked receive ignores.
const IGNORED: u64 = 0xff;

/// What tells those that wait apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Key {
    /// Each receive names its source and its whole tag.
    Tags,
    /// Each receive takes any source and ignores the same bits, as MPI's wildcards do.
    Masks,
    /// All have one tag.
    Sources,
}

impl Key {
    pub fn parse(name: &str) -> Result<Self> {
        Ok(match name {
            "tags" => Self::Tags,
            "masks" => Self::Masks,
            "sources" => Self::Sources,
            _ => bail!(crate::USAGE),
        })
    }

    /// The sender and the tag of the `number`th that waits.
    fn parts(self, number: u64) -> (usize, u64) {
        match self {
            Self::Tags => (0, number),
            Self::Masks => (0, number << 8 | number & IGNORED),
            // The first sender's are never matched, and are all but a few of those that wait.
            Self::Sources => (if number < SOURCES { number as usize } else { 0 }, 0),
        }
    }
}

pub fn run(is_posted: bool, key: Key, depth: u64, count: u64) -> Result<()> {
    let Node { domain, queue, endpoint } = Node::open()?;
    let open_sender = |_| {
        let sender = domain.endpoint(EndpointOptions::new(&queue))?;
        let to = sender.peers().insert(endpoint.address())?;
        let from = endpoint.peers().insert(sender.address())?;
        // With the link up, each later message arrives at the next read.
        sender.inject(Message::borrowed(&[]).to(to))?;
        endpoint.recv(Receive::new(Buffer::zeroed(0)))?;
        queue.next(None)?;
        Ok((sender, to, from))
    };
    let (sources, matched) =
        if key == Key::Sources { (SOURCES, 1..SOURCES) } else { (1, 0..depth) };
    let senders = (0..sources).map(open_sender).collect::<Result<Vec<_>>>()?;
    let send = |number| {
        let (source, tag) = key.parts(number);
        let (sender, to, _) = &senders[source];
        sender.inject(Message::borrowed(&[0; 8]).to(*to).tag(tag))
    };
    let receive = |number, buffer: Buffer| {
        let (source, tag) = key.parts(number);
        endpoint.recv(match key {
            Key::Masks => Receive::new(buffer).tag(tag & !IGNORED).ignore(IGNORED),
            _ => Receive::new(buffer).tag(tag).from(senders[source].2),
        })
    };
    let leave_waiting = |number, spare: &mut Option<Buffer>| {
        if is_posted {
            receive(number, spare.take().unwrap_or_else(|| Buffer::zeroed(8)))?;
        } else {
            send(number)?;
            ensure!(queue.read(&mut Vec::new(), 1)? == 0, "a message matched too soon");
        }
        Ok(())
    };

    let (mut entries, mut spare) = (Vec::new(), None);
    (0..depth).try_for_each(|number| leave_waiting(number, &mut spare))?;
    let last = Peek::new().tag(key.parts(depth - 1).1).passive();
    ensure!(is_posted || endpoint.peek(last)?.is_some(), "the messages have not arrived");
    // Any fixed order would become the order of posting after one pass.
    let mut order = fastrand::Rng::with_seed(1);
    for _ in 0..count {
        let number = order.u64(matched.clone());
        if is_posted {
            send(number)?;
        } else {
            receive(number, spare.take().unwrap_or_else(|| Buffer::zeroed(8)))?;
        }
        // A link that has been idle is parked, and its next message takes some reads to find.
        while queue.read(&mut entries, 1)? == 0 {
            ensure!(key == Key::Sources, "nothing matched");
        }
        ensure!(entries[0].tag() == Some(key.parts(number).1), "the wrong message matched");
        spare = entries[0].take_buffer();
        entries.clear();
        leave_waiting(number, &mut spare)?;
    }
    // Tearing down costs the same at either count, and is slow under callgrind.
    std::process::exit(0)
}
