//! An endpoint's sends, RMA and atomics, and each peer's share of them.

use std::ops::{Index, IndexMut};

use selvedge_core::{Error, Label, Post};
use slotmap::SlotMap;

use super::{Agenda, Peer};
use crate::proto::{Class, Op, Stage, Work};
use crate::util::{Fifo, IndexList, LazyLists, Neighbours, OpKey, PeerKey};

struct Entry {
    op: Op,
    stage: Stage,
    sequence: u64,
}

/// A send of borrowed bytes whose frame has gone, and has yet to settle. Nothing can cancel or answer it, so it needs no key.
#[derive(Clone, Copy)]
pub(crate) struct Inject {
    pub post: Post,
    pub label: Label,
    pub len: usize,
}

#[derive(Default)]
pub(crate) struct Ops {
    table: SlotMap<OpKey, Entry>,
    /// Each is in one of its peer's two lists.
    order: Neighbours<OpKey>,
    by_context: LazyLists<u64, OpKey>,
    sequence: u64,
    silent: usize,
    injects: usize,
}

impl Ops {
    /// How many make no entry if they succeed.
    pub fn silent(&self) -> usize {
        self.silent
    }

    /// Whether any of it has left.
    pub fn has_left(&self, key: OpKey) -> bool {
        self.table[key].stage != Stage::Queued || self[key].has_begun()
    }

    pub fn stage(&self, key: OpKey) -> Stage {
        self.table[key].stage
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.table.len() + self.injects
    }

    /// The operation, if it is at this stage with this peer.
    pub fn at_stage(&mut self, key: OpKey, peer: PeerKey, stage: Stage) -> Option<&mut Op> {
        let entry = self.table.get_mut(key).filter(|entry| entry.stage == stage)?;
        Some(&mut entry.op).filter(|op| op.peer == peer)
    }

    /// The operation, if this peer may answer it.
    pub fn awaiting(&mut self, key: OpKey, peer: PeerKey) -> Option<&mut Op> {
        let Entry { op, stage, .. } = self.table.get_mut(key)?;
        (op.peer == peer && (*stage == Stage::Sent || op.awaits_answer_early())).then_some(op)
    }

    pub fn get(&self, key: OpKey) -> Option<&Op> {
        self.table.get(key).map(|entry| &entry.op)
    }

    /// The oldest with this context that has not begun to leave.
    pub fn cancellable(&mut self, context: u64) -> Option<OpKey> {
        let all =
            self.table.iter().map(|(key, entry)| (entry.sequence, entry.op.post.context, key));
        let is_cancellable = |Entry { op, stage, .. }: &Entry| {
            *stage == Stage::Queued && !op.has_begun() && !op.is_copy()
        };
        self.by_context.built(all).iter(&context).find(|key| is_cancellable(&self.table[*key]))
    }
}

impl Index<OpKey> for Ops {
    type Output = Op;

    #[inline]
    fn index(&self, key: OpKey) -> &Op {
        &self.table[key].op
    }
}

impl IndexMut<OpKey> for Ops {
    #[inline]
    fn index_mut(&mut self, key: OpKey) -> &mut Op {
        &mut self.table[key].op
    }
}

/// One peer's operations.
#[derive(Default)]
pub(super) struct SendQueue {
    /// Those that have not fully left, in the order posted.
    backlog: IndexList<OpKey>,
    in_flight: IndexList<OpKey>,
    /// Each with the number of frames that must settle for it to complete.
    injects: Fifo<(u64, Inject)>,
    inject_count: usize,
    last_fence: Option<OpKey>,
    /// The RMA and atomics in flight that the target has to carry out.
    with_target: usize,
    copied_bytes: usize,
    /// By class.
    message_bytes: [usize; 2],
}

impl SendQueue {
    fn list(&mut self, stage: Stage) -> &mut IndexList<OpKey> {
        if stage == Stage::Queued { &mut self.backlog } else { &mut self.in_flight }
    }
}

impl Peer {
    /// Operations that have not completed.
    #[inline(always)]
    pub fn outstanding(&self) -> usize {
        self.queue.backlog.len() + self.queue.in_flight.len() + self.queue.inject_count
    }

    /// Bytes of injects, atomics and lists of ranges that wait, copied.
    pub fn copied_bytes(&self) -> usize {
        self.queue.copied_bytes
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.queue.backlog.is_empty()
    }

    /// Whether an access that this process made by itself would overtake an earlier one.
    #[inline(always)]
    pub fn has_accesses_with_target(&self) -> bool {
        self.queue.with_target > 0
    }

    /// Bytes of outstanding sends.
    pub fn message_bytes(&self, class: Class) -> usize {
        self.queue.message_bytes[class as usize]
    }

    /// Dooms the fenced operations that wait, since one before them has failed. Returns whether there are any.
    pub fn break_fences(&self, ops: &mut Ops) -> bool {
        let waits = |key: &OpKey| ops.get(*key).is_some() && !ops.has_left(*key);
        let Some(last) = self.queue.last_fence.filter(waits) else { return false };
        if ops[last].doom.as_deref() != Some(&Error::FenceBroken) {
            for key in self.queue.backlog.iter(&ops.order) {
                let op = &mut ops.table[key].op;
                if op.is_fence && op.post.fence {
                    op.doom.get_or_insert_with(|| Error::FenceBroken.into());
                }
            }
        }
        true
    }

    /// The operation to send next, unless its fence or the link's state holds it.
    pub fn next_op(&self, ops: &Ops) -> Option<OpKey> {
        let key = self.queue.backlog.front().filter(|_| self.takes_operations())?;
        (!ops[key].post.fence || self.outstanding() == self.queue.backlog.len()).then_some(key)
    }

    /// All that have keys, oldest first.
    pub fn all_ops(&self, ops: &Ops) -> Vec<OpKey> {
        let SendQueue { backlog, in_flight, .. } = &self.queue;
        let mut all: Vec<_> = in_flight.iter(&ops.order).chain(backlog.iter(&ops.order)).collect();
        all.sort_by_key(|key| ops.table[*key].sequence);
        all
    }

    /// Takes a new operation, which is queued unless its frame has gone already.
    #[inline]
    pub fn add_op(&mut self, ops: &mut Ops, op: Op, stage: Stage) -> OpKey {
        ops.sequence += 1;
        ops.silent += usize::from(op.post.silent);
        self.queue.copied_bytes += op.copied_bytes();
        op.class().into_iter().for_each(|class| self.queue.message_bytes[class as usize] += op.len);
        let (context, is_fence) = (op.post.context, op.is_fence);
        let key = ops.table.insert(Entry { op, stage, sequence: ops.sequence });
        ops.by_context.push(|| context, key);
        if is_fence {
            self.queue.last_fence = Some(key);
        }
        self.enlist(ops, key, stage);
        key
    }

    /// Has an inject wait for the frame that went last.
    #[inline(always)]
    pub fn add_inject(&mut self, ops: &mut Ops, inject: Inject) {
        (ops.injects, ops.silent) = (ops.injects + 1, ops.silent + usize::from(inject.post.silent));
        self.queue.message_bytes[Class::Short as usize] += inject.len;
        self.queue.injects.slot().fill((self.link.frames_sent, inject));
        self.queue.inject_count += 1;
        self.credits.set_hindered(true);
    }

    #[inline(always)]
    fn remove_inject(&mut self, ops: &mut Ops, settled: u64) -> Option<Inject> {
        let inject = self
            .queue
            .injects
            .spend_front(|(frames, inject)| (*frames <= settled).then_some(*inject))?;
        self.queue.inject_count -= 1;
        (ops.injects, ops.silent) = (ops.injects - 1, ops.silent - usize::from(inject.post.silent));
        self.queue.message_bytes[Class::Short as usize] -= inject.len;
        Some(inject)
    }

    /// An inject whose frame has settled. [`note_headway`](Self::note_headway) must follow the last.
    #[inline(always)]
    pub fn poll_settled_inject(&mut self, ops: &mut Ops) -> Option<Inject> {
        self.remove_inject(ops, self.link.frames_settled())
    }

    /// The injects that wait for a frame after the first so many.
    pub(super) fn injects_after(&self, frames: u64) -> usize {
        self.queue.injects.iter().filter(|(last, _)| *last > frames).count()
    }

    /// Gives its injects keys, so that they can fail as other operations do.
    pub fn key_injects(&mut self, ops: &mut Ops) {
        while let Some(Inject { post, label, len }) = self.remove_inject(ops, u64::MAX) {
            self.add_op(
                ops,
                Op::new(self.key, post, Work::settling(label), len, None),
                Stage::Settling,
            );
        }
    }

    /// Follows the end of operations, for which a fence may be waiting.
    #[inline]
    pub fn note_headway(&mut self, agenda: &mut Agenda) {
        if self.has_backlog() {
            self.wake(agenda);
        }
        self.has_headway = true;
        self.reset_budget();
    }

    /// Moves an operation that has left out of the backlog.
    pub fn launch_op(&mut self, ops: &mut Ops, key: OpKey, stage: Stage) {
        debug_assert_eq!(ops.table[key].stage, Stage::Queued);
        self.queue.backlog.remove(&mut ops.order, key);
        ops.table[key].stage = stage;
        self.queue.with_target +=
            usize::from(stage == Stage::Sent && ops[key].is_served_by_target());
        self.enlist(ops, key, stage);
    }

    #[inline]
    fn enlist(&mut self, ops: &mut Ops, key: OpKey, stage: Stage) {
        self.queue.list(stage).push_back(&mut ops.order, key);
        if stage == Stage::Settling {
            self.link.await_settling(key);
        }
        self.reset_budget();
    }

    /// Puts an operation that the device did not finish back in its place. It has passed its fence.
    pub fn requeue_op(&mut self, ops: &mut Ops, key: OpKey) {
        let Ops { table, order, .. } = ops;
        self.queue.in_flight.remove(order, key);
        (table[key].stage, table[key].op.post.fence) = (Stage::Queued, false);
        let goes_first =
            |other| table[other].sequence < table[key].sequence || table[other].op.has_begun();
        self.queue.backlog.insert_after(order, key, goes_first);
        self.reset_budget();
    }

    /// [`note_headway`](Self::note_headway) must follow.
    pub fn remove_op(&mut self, ops: &mut Ops, key: OpKey) -> Option<Op> {
        let Entry { op, stage, .. } = ops.table.remove(key)?;
        // Later operations were promised that they would wait behind its fence.
        if stage == Stage::Queued
            && op.post.fence
            && let Some(next) = self.queue.backlog.behind(&ops.order, key)
        {
            ops[next].post.fence = true;
        }
        self.queue.list(stage).remove(&mut ops.order, key);
        self.queue.with_target -= usize::from(stage == Stage::Sent && op.is_served_by_target());
        ops.silent -= usize::from(op.post.silent);
        self.queue.copied_bytes -= op.copied_bytes();
        op.class().into_iter().for_each(|class| self.queue.message_bytes[class as usize] -= op.len);
        ops.by_context.remove(|| op.post.context, key);
        Some(op)
    }
}
