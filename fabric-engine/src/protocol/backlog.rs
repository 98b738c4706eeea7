//! The operations on a link that have not fully left.

use std::collections::VecDeque;

use super::outbound::Op;
use crate::table::Id;

/// Each place holds its operation's serial number. One that is cancelled leaves a gap, since
/// closing up would take as long as the queue. The front is never a gap.
#[derive(Default)]
pub(super) struct Backlog {
    places: VecDeque<(u64, Option<Id<Op>>)>,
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

    pub fn iter(&self) -> impl Iterator<Item = Id<Op>> {
        self.places.iter().filter_map(|(_, op)| *op)
    }

    pub fn front(&self) -> Option<Id<Op>> {
        self.places.front()?.1
    }

    pub fn push_back(&mut self, serial: u64, op: Id<Op>) {
        self.places.push_back((serial, Some(op)));
        self.len += 1;
    }

    /// Puts an operation back, behind those posted earlier and those that `have_begun`.
    pub fn put_back(&mut self, serial: u64, op: Id<Op>, have_begun: impl Fn(Id<Op>) -> bool) {
        let goes_first =
            |(other, op): &&(u64, Option<_>)| *other < serial || op.is_some_and(&have_begun);
        self.places.insert(self.places.iter().take_while(goes_first).count(), (serial, Some(op)));
        self.len += 1;
    }

    pub fn pop_front(&mut self) {
        self.vacate(0);
    }

    /// The operation behind the one with this serial number.
    pub fn behind(&self, serial: u64) -> Option<Id<Op>> {
        self.places.range(self.position(serial)? + 1..).find_map(|(_, op)| *op)
    }

    pub fn remove(&mut self, serial: u64) {
        self.position(serial).into_iter().for_each(|index| self.vacate(index));
    }

    fn position(&self, serial: u64) -> Option<usize> {
        let found = self.places.binary_search_by_key(&serial, |(serial, _)| *serial);
        // Operations that were put back may have upset the order near the front.
        found.ok().or_else(|| self.places.iter().position(|(other, _)| *other == serial))
    }

    fn vacate(&mut self, index: usize) {
        self.places[index].1 = None;
        self.len -= 1;
        while self.places.pop_front_if(|(_, op)| op.is_none()).is_some() {}
        if self.places.len() > 2 * self.len {
            self.places.retain(|(_, op)| op.is_some());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_skipped_and_do_not_pile_up() {
        let (mut backlog, id) = (Backlog::default(), Id::from_word);
        let words = |backlog: &Backlog| backlog.iter().map(Id::word).collect::<Vec<_>>();
        (3..9).for_each(|serial| backlog.push_back(serial, id(serial)));
        [5, 4, 8].into_iter().for_each(|serial| backlog.remove(serial));
        assert_eq!([3, 7].map(|serial| backlog.behind(serial).map(Id::word)), [Some(6), None]);
        backlog.put_back(1, id(1), |op| op == id(3));
        assert_eq!(words(&backlog), [3, 1, 6, 7]);
        backlog.remove(3);
        backlog.pop_front();
        assert_eq!((backlog.front().map(Id::word), backlog.len()), (Some(6), 2));
        for serial in 9..1000 {
            backlog.push_back(serial, id(serial));
            backlog.remove(serial);
        }
        assert!(words(&backlog) == [6, 7] && backlog.places.len() <= 4);
    }
}
