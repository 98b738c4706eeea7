//! The counters that are bound to some of an endpoint's operations.

use selvedge_core::Counted;

use crate::queue::Queues;
use crate::util::CounterKey;

#[derive(Default)]
pub(super) struct Counters(Vec<(Counted, CounterKey)>);

impl Counters {
    pub const OUTGOING: [Counted; 3] = [Counted::Sends, Counted::Reads, Counted::Writes];

    pub fn add(&mut self, class: Counted, counter: CounterKey) {
        self.0.push((class, counter));
    }

    /// Those of the `bound` ones that count one of these classes.
    pub fn of(bound: &[(Counted, CounterKey)], classes: &[Counted]) -> Self {
        Self(bound.iter().copied().filter(|(class, _)| classes.contains(class)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(always)]
    pub fn count(&self, queues: &mut Queues, class: Counted, operations: usize, succeeded: bool) {
        if !self.0.is_empty() && operations > 0 {
            self.count_each(queues, class, operations, succeeded);
        }
    }

    #[cold]
    fn count_each(&self, queues: &mut Queues, class: Counted, operations: usize, succeeded: bool) {
        for (_, counter) in self.0.iter().filter(|(counted, _)| *counted == class) {
            queues.count(*counter, operations, succeeded);
        }
    }
}
