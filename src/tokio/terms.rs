//! Turns the ledger's entries into the ones that the program asked for.

use crate::{Buffer, Completion, Destination, Error, PeerId, Receive};

/// A copy of `entry` with these parts changed.
pub(super) fn relabel(
    entry: &Completion,
    context: u64,
    len: usize,
    buffer: Option<Buffer>,
) -> Completion {
    relabel_from(entry, context, len, buffer, None)
}

/// The same, from `source` if that is given.
fn relabel_from(
    entry: &Completion,
    context: u64,
    len: usize,
    buffer: Option<Buffer>,
    source: Option<PeerId>,
) -> Completion {
    let copy = Completion::new(entry.kind(), context, len, buffer)
        .with_label(entry.label())
        .with_peer(source.or(entry.peer()))
        .with_stranger(entry.stranger().filter(|_| source.is_none()));
    match entry.error() {
        Some(error) => copy.with_error(error.clone()),
        None => copy,
    }
}

/// What a receive asked for. It must hold even if the message first matched another receive.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    room: usize,
    pooled: bool,
    context: u64,
    source: Option<PeerId>,
}

impl Terms {
    pub fn of(receive: &Receive) -> Result<Self, Error> {
        let room = match &receive.destination {
            Destination::Single(buffer) if !buffer.is_writable() => {
                return Err(Error::invalid("a shared view can be sent, but not filled"));
            }
            Destination::Single(buffer) => buffer.len(),
            Destination::Pooled(cap) => *cap,
            Destination::Multi(..) => {
                return Err(Error::unsupported("a multi-receive as one future (use recv_multi)"));
            }
        };
        let pooled = matches!(receive.destination, Destination::Pooled(_));
        Ok(Self { room, pooled, context: receive.context, source: receive.filter.source })
    }

    /// The receive's result. With `own_buffer`, the message moves there.
    pub fn apply(self, mut entry: Completion, own_buffer: Option<Buffer>) -> Completion {
        let len = entry.len().min(self.room);
        let buffer = match own_buffer {
            Some(mut own) => {
                own.write_at(0, entry.bytes().into());
                Some(own)
            }
            None => entry.take_buffer().map(|mut buffer| {
                buffer.truncate(if self.pooled { len } else { self.room });
                buffer
            }),
        };
        let mut result = relabel_from(&entry, self.context, len, buffer, self.source);
        let sent = match entry.error() {
            Some(Error::Truncated { len, .. }) => *len,
            _ => entry.len(),
        };
        if sent > len {
            result = result.with_error(Error::truncated(sent, len));
        }
        result
    }
}
