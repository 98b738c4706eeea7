//! Operations or transfers that are under way, found by id, link or context.

use std::ops::{Index, IndexMut};

use crate::LinkId;
use crate::chains::LazyChains;
use crate::table::{Id, Table};

/// None of these may change, except through [`Underway::relink`].
pub(super) trait Job {
    fn link(&self) -> LinkId;
    fn context(&self) -> u64;
    /// Rises from one to the next.
    fn serial(&self) -> u64;
}

pub(super) struct Underway<T> {
    table: Table<T>,
    by_link: LazyChains<LinkId>,
    by_context: LazyChains<u64>,
}

impl<T> Default for Underway<T> {
    fn default() -> Self {
        let (table, by_link, by_context) = Default::default();
        Self { table, by_link, by_context }
    }
}

impl<T: Job> Underway<T> {
    #[inline]
    pub fn insert(&mut self, job: T) -> Id<T> {
        let (link, context, id) = (job.link(), job.context(), self.table.insert(job));
        self.by_link.push(|| link, id.index());
        self.by_context.push(|| context, id.index());
        id
    }

    #[inline]
    pub fn remove(&mut self, id: Id<T>) -> Option<T> {
        let job = self.table.remove(id)?;
        self.by_link.remove(|| job.link(), id.index());
        self.by_context.remove(|| job.context(), id.index());
        Some(job)
    }

    /// Lets `change` move a job to another link, where it is then the newest.
    pub fn relink(&mut self, id: Id<T>, change: impl FnOnce(&mut T)) {
        let job = &mut self.table[id];
        self.by_link.remove(|| job.link(), id.index());
        change(job);
        self.by_link.push(|| job.link(), id.index());
    }

    pub fn get_mut(&mut self, id: Id<T>) -> Option<&mut T> {
        self.table.get_mut(id)
    }

    /// Those on a link, oldest first.
    pub fn on_link(&mut self, link: LinkId) -> Vec<Id<T>> {
        let all = self.table.iter().map(|(id, job)| (job.serial(), job.link(), id.index()));
        self.by_link.built(all).iter(&link).map(|index| self.table.id_at(index)).collect()
    }

    /// The oldest with this context that passes `test`.
    pub fn with_context(&mut self, context: u64, test: impl Fn(&T) -> bool) -> Option<Id<T>> {
        let all = self.table.iter().map(|(id, job)| (job.serial(), job.context(), id.index()));
        let mut ids =
            self.by_context.built(all).iter(&context).map(|index| self.table.id_at(index));
        ids.find(|id| test(&self.table[*id]))
    }

    pub fn get(&self, id: Id<T>) -> Option<&T> {
        self.table.get(id)
    }
}

impl<T> Index<Id<T>> for Underway<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id<T>) -> &T {
        &self.table[id]
    }
}

impl<T> IndexMut<Id<T>> for Underway<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        &mut self.table[id]
    }
}
