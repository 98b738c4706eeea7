//! An endpoint's sends, RMA and atomics, and each peer's share of them.

use std::ops::{Index, IndexMut};

use slotmap::SlotMap;

use super::Peer;
use crate::proto::{Op, Stage};
use crate::util::{IndexList, LazyLists, Neighbours, OpKey, PeerKey};

struct Entry {
    op: Op,
    stage: Stage,
    sequence: u64,
}

#[derive(Default)]
pub(crate) struct Ops {
    table: SlotMap<OpKey, Entry>,
    /// Each is in one of its peer's two lists.
    order: Neighbours<OpKey>,
    by_context: LazyLists<u64, OpKey>,
    sequence: u64,
}

impl Ops {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.table.len()
    }

    /// The operation, if it is at this stage with this peer.
    pub fn at_stage(&mut self, key: OpKey, peer: PeerKey, stage: Stage) -> Option<&mut Op> {
        let entry = self.table.get_mut(key).filter(|entry| entry.stage == stage)?;
        Some(&mut entry.op).filter(|op| op.peer == peer)
    }

    pub fn get(&self, key: OpKey) -> Option<&Op> {
        self.table.get(key).map(|entry| &entry.op)
    }

    /// The oldest with this context that has not begun to leave.
    pub fn cancellable(&mut self, context: u64) -> Option<OpKey> {
        let all =
            self.table.iter().map(|(key, entry)| (entry.sequence, entry.op.post.context, key));
        self.by_context.built(all).iter(&context).find(|key| {
            let Entry { op, stage, .. } = &self.table[*key];
            *stage == Stage::Queued && !op.has_begun() && !op.is_copy()
        })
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

    copied_bytes: usize,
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
        self.queue.backlog.len() + self.queue.in_flight.len()
    }

    /// Bytes of injects and atomics that wait, copied.
    pub fn copied_bytes(&self) -> usize {
        self.queue.copied_bytes
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.queue.backlog.is_empty()
    }

    pub fn has_silent_backlog(&self, ops: &Ops) -> bool {
        self.queue.backlog.iter(&ops.order).any(|key| ops[key].post.silent)
    }

    /// The operation to send next, unless its fence or the link's state holds it.
    pub fn next_op(&self, ops: &Ops) -> Option<OpKey> {
        let key = self.queue.backlog.front().filter(|_| self.is_open())?;
        (!ops[key].post.fence || self.queue.in_flight.is_empty()).then_some(key)
    }

    /// All that are outstanding, oldest first.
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

        self.queue.copied_bytes += op.copied_bytes();
        let context = op.post.context;
        let key = ops.table.insert(Entry { op, stage, sequence: ops.sequence });
        ops.by_context.push(|| context, key);
        self.enlist(ops, key, stage);
        key
    }

    /// Moves an operation that has left out of the backlog.
    pub fn launch_op(&mut self, ops: &mut Ops, key: OpKey, stage: Stage) {
        debug_assert_eq!(ops.table[key].stage, Stage::Queued);
        self.queue.backlog.remove(&mut ops.order, key);
        ops.table[key].stage = stage;
        self.enlist(ops, key, stage);
    }

    #[inline]
    fn enlist(&mut self, ops: &mut Ops, key: OpKey, stage: Stage) {
        self.queue.list(stage).push_back(&mut ops.order, key);
        if stage == Stage::Settling {
            self.rail.await_settling(key);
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

        self.queue.copied_bytes -= op.copied_bytes();
        ops.by_context.remove(|| op.post.context, key);
        self.reset_budget();
        Some(op)
    }
}
