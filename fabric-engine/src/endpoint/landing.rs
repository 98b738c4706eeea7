//! Where a matched message goes. The kinds of receive differ only here.

use std::mem;
use std::sync::Arc;

use selvedge_core::provider::{Carver, Pool, Report, Span};
use selvedge_core::{Buffer, Destination, Error};

use crate::matching::Cancellable;

/// Held by a multi-receive and by each of its unfinished messages. The last holder's entry is last.
pub(super) type Turn = Arc<()>;

struct Multi {
    carver: Carver,
    min_free: usize,
    turn: Turn,
}

enum Target {
    /// With no buffer, it has taken its last message.
    Single(Option<Buffer>),
    Multi(Box<Multi>),
    Pooled(usize),
}

impl Target {
    #[cold]
    fn multi(buffer: Buffer, min_free: usize) -> Self {
        let (carver, turn) = (Carver::new(buffer), Turn::default());
        Self::Multi(Box::new(Multi { carver, min_free: min_free.max(1), turn }))
    }
}

/// A receive that can take a message.
pub(super) struct PostedRecv {
    target: Target,
    context: u64,
    report: Report,
}

impl Cancellable for PostedRecv {
    fn context(&self) -> u64 {
        self.context
    }
}

/// Where one matched message goes.
pub(super) struct Landing {
    pub buffer: Buffer,
    pub context: u64,
    pub silent: bool,
    pub turn: Option<Turn>,
}

impl PostedRecv {
    #[inline(always)]
    pub fn new(destination: Destination, context: u64, report: Report) -> Self {
        let target = match destination {
            Destination::Single(buffer) => Target::Single(Some(buffer)),
            Destination::Pooled(cap) => Target::Pooled(cap),
            Destination::Multi(buffer, min_free) => Target::multi(buffer, min_free),
        };
        Self { target, context, report }
    }

    /// The most that it takes, if it is pooled.
    #[inline(always)]
    pub fn pooled_cap(&self) -> Option<usize> {
        if let Target::Pooled(cap) = self.target { Some(cap) } else { None }
    }

    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        matches!(self.target, Target::Single(None))
    }

    /// Copies a whole message to a buffer that is at hand, and gives that up. Otherwise it changes nothing.
    /// With no `pool`, a pooled receive has none at hand.
    #[inline(always)]
    pub fn fill_at_once(&mut self, bytes: Span<'_>, pool: Option<&Pool>) -> Option<Buffer> {
        match &mut self.target {
            Target::Single(buffer) if self.report == Report::All => {
                if buffer.as_mut()?.try_write(bytes) { buffer.take() } else { None }
            }
            Target::Pooled(cap) if bytes.len() <= *cap => {
                std::hint::cold_path();
                let mut buffer = pool?.alloc_at_once(bytes.len())?;
                let fits = buffer.try_write(bytes);
                debug_assert!(fits);
                mem::forget(mem::replace(&mut self.target, Target::Single(None)));
                Some(buffer)
            }
            _ => None,
        }
    }

    /// Its buffer and its turn, once it will take no more.
    pub fn give_up(self) -> (Option<Buffer>, Option<Turn>) {
        match self.target {
            Target::Single(buffer) => (buffer, None),
            Target::Multi(multi) => (Some(multi.carver.finish()), Some(multi.turn)),
            Target::Pooled(_) => (None, None),
        }
    }

    /// Makes room in any case. Only a pooled receive can fail to, and it then stays as it was.
    #[inline(always)]
    pub fn land(&mut self, len: usize, pool: &Pool) -> Result<Landing, Error> {
        let (buffer, turn) = match &mut self.target {
            Target::Single(buffer) => {
                (buffer.take().expect("a spent receive is no longer posted"), None)
            }
            Target::Pooled(cap) => {
                let buffer = alloc(pool, len.min(*cap))?;
                self.target = Target::Single(None);
                (buffer, None)
            }
            Target::Multi(multi) => {
                let piece = (multi.carver.cut(len), Some(multi.turn.clone()));
                if multi.carver.remaining() < multi.min_free {
                    self.target = Target::Single(None);
                }
                piece
            }
        };
        Ok(Landing { buffer, context: self.context, silent: self.report == Report::Failure, turn })
    }
}

impl Landing {
    pub fn pooled(buffer: Buffer, context: u64) -> Self {
        Self { buffer, context, silent: false, turn: None }
    }
}

/// A message that no pool buffer could ever hold is truncated, since waiting for room would be in vain.
pub(super) fn alloc(pool: &Pool, len: usize) -> Result<Buffer, Error> {
    if pool.can_ever_hold(len) { pool.alloc(len) } else { Ok(Buffer::zeroed(0)) }
}
