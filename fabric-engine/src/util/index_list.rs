//! Doubly linked lists of a slab's keys, which any member leaves in one step.

use std::iter;

/// Names a place in a slab.
pub(crate) trait Member: Copy + PartialEq {
    fn index(self) -> usize;
}

impl Member for usize {
    #[inline]
    fn index(self) -> usize {
        self
    }
}

/// Each member's predecessor and successor, for any number of lists that share no member.
/// A list is a circle: its last member is just before its first.
pub(crate) struct Neighbours<M>(Vec<(M, M)>);

impl<M> Default for Neighbours<M> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<M: Member> Neighbours<M> {
    /// Puts `member` just before `behind`. If that is itself, it starts a circle.
    #[inline(always)]
    fn insert(&mut self, member: M, behind: M) {
        if self.0.len() <= member.index() {
            std::hint::cold_path();
            self.0.resize(member.index() + 1, (member, member));
        }
        self.0[member.index()].0 = member;
        self.join(self.0[behind.index()].0, member);
        self.join(member, behind);
    }

    #[inline]
    fn join(&mut self, before: M, after: M) {
        (self.0[before.index()].1, self.0[after.index()].0) = (after, before);
    }
}

/// One list. Every call takes the [`Neighbours`] that its members were added with.
pub(crate) struct IndexList<M> {
    front: Option<M>,
    len: usize,
}

impl<M> Default for IndexList<M> {
    fn default() -> Self {
        Self { front: None, len: 0 }
    }
}

impl<M: Member> IndexList<M> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn front(&self) -> Option<M> {
        self.front
    }

    pub fn behind(&self, order: &Neighbours<M>, member: M) -> Option<M> {
        Some(order.0[member.index()].1).filter(|next| Some(*next) != self.front)
    }

    pub fn iter(&self, order: &Neighbours<M>) -> impl Iterator<Item = M> {
        iter::successors(self.front, |member| self.behind(order, *member))
    }

    #[inline]
    pub fn push_back(&mut self, order: &mut Neighbours<M>, member: M) {
        order.insert(member, *self.front.get_or_insert(member));
        self.len += 1;
    }

    /// Adds a member behind those at the front that go first.
    pub fn insert_after(
        &mut self,
        order: &mut Neighbours<M>,
        member: M,
        goes_first: impl Fn(M) -> bool,
    ) {
        let Some(behind) = self.iter(order).find(|other| !goes_first(*other)) else {
            return self.push_back(order, member);
        };
        order.insert(member, behind);
        self.len += 1;
        if self.front == Some(behind) {
            self.front = Some(member);
        }
    }

    /// `member` must be in this list.
    #[inline]
    pub fn remove(&mut self, order: &mut Neighbours<M>, member: M) {
        let (before, after) = order.0[member.index()];
        order.join(before, after);
        self.len -= 1;
        if self.front == Some(member) {
            self.front = (self.len > 0).then_some(after);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn lists_that_share_their_neighbours_agree_with_separate_vectors(
            steps in prop::collection::vec((0..12usize, 0..3usize, any::<bool>()), 0..200)
        ) {
            let mut order = Neighbours::default();
            let mut lists: [(IndexList<usize>, Vec<usize>); 3] = Default::default();
            for (member, chosen, goes_last) in steps {
                let holder = lists.iter().position(|(_, model)| model.contains(&member));
                let (list, model) = &mut lists[holder.unwrap_or(chosen)];
                if holder.is_some() {
                    list.remove(&mut order, member);
                    model.retain(|other| *other != member);
                } else if goes_last {
                    list.push_back(&mut order, member);
                    model.push(member);
                } else {
                    list.insert_after(&mut order, member, |other| other < member);
                    model.insert(model.iter().take_while(|other| **other < member).count(), member);
                }
                for (list, model) in &lists {
                    let members: Vec<_> = list.iter(&order).take(20).collect();
                    prop_assert_eq!((&members, list.len()), (model, model.len()));
                }
            }
        }
    }
}
