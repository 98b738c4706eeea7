//! Circular lists, threaded through a slab's indices, so that any member leaves in one step.

use std::iter;

use crate::table::Id;

/// Names a place in a slab.
pub(crate) trait Member: Copy + PartialEq {
    fn index(self) -> usize;
}

impl Member for usize {
    fn index(self) -> usize {
        self
    }
}

impl<T> Member for Id<T> {
    fn index(self) -> usize {
        self.index()
    }
}

#[derive(Clone, Copy)]
struct Neighbours<M> {
    before: M,
    after: M,
}

/// Any number of lists. Their owners keep each one's first member, and its last is just before that.
pub(crate) struct Circles<M>(Vec<Neighbours<M>>);

impl<M> Default for Circles<M> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<M: Member> Circles<M> {
    /// Puts `member` just before `after`. If that is itself, it starts a list.
    pub fn insert(&mut self, member: M, after: M) {
        let alone = Neighbours { before: member, after: member };
        self.0.resize(self.0.len().max(member.index() + 1), alone);
        self.0[member.index()] = alone;
        self.join(self.0[after.index()].before, member);
        self.join(member, after);
    }

    /// Returns the member that was after it, unless it was alone.
    pub fn remove(&mut self, member: M) -> Option<M> {
        let Neighbours { before, after } = self.0[member.index()];
        self.join(before, after);
        (after != member).then_some(after)
    }

    fn join(&mut self, before: M, after: M) {
        (self.0[before.index()].after, self.0[after.index()].before) = (after, before);
    }

    /// The member after this one in the list that starts at `first`.
    pub fn after(&self, member: M, first: Option<M>) -> Option<M> {
        Some(self.0[member.index()].after).filter(|next| Some(*next) != first)
    }

    pub fn iter(&self, first: Option<M>) -> impl Iterator<Item = M> {
        iter::successors(first, move |member| self.after(*member, first))
    }
}
