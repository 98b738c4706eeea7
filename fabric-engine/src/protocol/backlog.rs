//! The operations on a link that have not fully left.

use super::outbound::Op;
use crate::circles::Circles;
use crate::table::Id;

/// The order within each of a domain's backlogs.
pub(super) type Order = Circles<Id<Op>>;

#[derive(Default)]
pub(super) struct Backlog {
    front: Option<Id<Op>>,
    len: usize,
}

impl Backlog {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn iter(&self, order: &Order) -> impl Iterator<Item = Id<Op>> {
        order.iter(self.front)
    }

    pub fn front(&self) -> Option<Id<Op>> {
        self.front
    }

    pub fn behind(&self, order: &Order, op: Id<Op>) -> Option<Id<Op>> {
        order.after(op, self.front)
    }

    pub fn push_back(&mut self, order: &mut Order, op: Id<Op>) {
        order.insert(op, *self.front.get_or_insert(op));
        self.len += 1;
    }

    /// Puts an operation back, behind those at the front that go first.
    pub fn put_back(&mut self, order: &mut Order, op: Id<Op>, goes_first: impl Fn(Id<Op>) -> bool) {
        let Some(behind) = self.iter(order).find(|other| !goes_first(*other)) else {
            return self.push_back(order, op);
        };
        order.insert(op, behind);
        self.len += 1;
        if self.front == Some(behind) {
            self.front = Some(op);
        }
    }

    /// `op` must be in this backlog.
    pub fn remove(&mut self, order: &mut Order, op: Id<Op>) {
        let behind = order.remove(op);
        self.len -= 1;
        if self.front == Some(op) {
            self.front = behind;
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
        fn backlogs_that_share_an_order_agree_with_separate_lists(
            steps in prop::collection::vec((0..12u64, 0..3usize, any::<bool>()), 0..200)
        ) {
            let (mut order, id) = (Order::default(), Id::from_word);
            let mut links: [(Backlog, Vec<u64>); 3] = Default::default();
            for (word, link, is_new) in steps {
                let holder = links.iter().position(|(_, list)| list.contains(&word));
                let (backlog, list) = &mut links[holder.unwrap_or(link)];
                if holder.is_some() {
                    backlog.remove(&mut order, id(word));
                    list.retain(|other| *other != word);
                } else if is_new {
                    backlog.push_back(&mut order, id(word));
                    list.push(word);
                } else {
                    backlog.put_back(&mut order, id(word), |other| other.word() < word);
                    list.insert(list.iter().take_while(|other| **other < word).count(), word);
                }
                for (backlog, list) in &links {
                    let words: Vec<_> = backlog.iter(&order).take(20).map(Id::word).collect();
                    prop_assert_eq!((&words, backlog.len()), (list, list.len()));
                    for (place, word) in list.iter().enumerate() {
                        let behind = backlog.behind(&order, id(*word)).map(Id::word);
                        prop_assert_eq!(behind.as_ref(), list.get(place + 1));
                    }
                }
            }
        }
    }
}
