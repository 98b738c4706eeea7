//! Matches out of order among `depth` waiting receives or messages. Run it under callgrind with
//! two counts: the difference is what the extra matches took.

use anyhow::{Result, ensure};
use selvedge::{Buffer, EndpointOptions, Message, Receive};

use crate::Node;

const SOURCES: u64 = 3;

/// With `by_source`, all have one tag and differ only in their source.
pub fn run(is_posted: bool, by_source: bool, depth: u64, count: u64) -> Result<()> {
    let Node { domain, queue, endpoint } = Node::open()?;
    let open_sender = |_| {
        let sender = domain.endpoint(EndpointOptions::new(&queue))?;
        let ids = (
            sender.peers().insert(endpoint.address())?,
            endpoint.peers().insert(sender.address())?,
        );
        Ok((sender, ids))
    };
    let senders =
        (0..if by_source { SOURCES } else { 1 }).map(open_sender).collect::<Result<Vec<_>>>()?;
    // By source, the first sender's are never matched, and are all but a few of those that wait.
    let parts = |key: u64| match by_source {
        true => (&senders[if key < SOURCES { key as usize } else { 0 }], 0),
        false => (&senders[0], key),
    };
    let send = |key| {
        let ((sender, (to, _)), tag) = parts(key);
        sender.inject(Message::borrowed(&[0; 8]).to(*to).tag(tag))
    };
    let receive = |key, buffer: Buffer| {
        let ((_, (_, from)), tag) = parts(key);
        Ok::<_, selvedge::Error>(endpoint.recv(Receive::new(buffer).from(*from).tag(tag))?)
    };

    let mut entries = Vec::new();
    for key in 0..depth {
        if is_posted {
            receive(key, Buffer::zeroed(8))?
        } else {
            send(key)?
        }
        queue.read(&mut entries, 1)?;
    }
    let mut spare = Buffer::zeroed(8);
    for turn in 0..count {
        // A prime stride visits every key, in no order that a queue's head would serve.
        let key = if by_source { 1 + turn * 7 % (SOURCES - 1) } else { turn * 7919 % depth };
        send(key)?;
        receive(key, spare)?;
        queue.wait(&mut entries, 1, None)?;
        let mut entry = entries.remove(0).into_result()?;
        ensure!(entry.tag() == Some(parts(key).1), "the wrong message matched");
        spare = entry.take_buffer().unwrap_or_else(|| Buffer::zeroed(8));
    }
    // Tearing down costs the same at either count, and is slow under callgrind.
    std::process::exit(0)
}
