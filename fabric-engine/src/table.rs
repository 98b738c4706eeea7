//! A slab whose ids are typed and generation-checked.

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

/// Names a `T` in a [`Table`]. As a word, it can cross the wire.
pub(crate) struct Id<T>(u64, PhantomData<fn() -> T>);

impl<T> Id<T> {
    pub fn from_word(word: u64) -> Self {
        Self(word, PhantomData)
    }

    pub fn word(self) -> u64 {
        self.0
    }

    pub fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

pub(crate) struct Table<T> {
    slots: Vec<(Id<T>, Option<T>)>,
    free: Vec<usize>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), free: Vec::new() }
    }
}

impl<T> Table<T> {
    const GENERATION: u64 = 1 << 32;

    pub fn insert(&mut self, value: T) -> Id<T> {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push((Id::from_word(self.slots.len() as u64), None));
            self.slots.len() - 1
        });
        let (id, slot) = &mut self.slots[index];
        *slot = Some(value);
        *id
    }

    pub fn get(&self, id: Id<T>) -> Option<&T> {
        self.slots.get(id.index()).filter(|slot| slot.0 == id)?.1.as_ref()
    }

    pub fn get_mut(&mut self, id: Id<T>) -> Option<&mut T> {
        self.slots.get_mut(id.index()).filter(|slot| slot.0 == id)?.1.as_mut()
    }

    pub fn remove(&mut self, id: Id<T>) -> Option<T> {
        let (current, slot) = self.slots.get_mut(id.index()).filter(|slot| slot.0 == id)?;
        let value = slot.take()?;
        current.0 = id.0.wrapping_add(Self::GENERATION);
        self.free.push(id.index());
        Some(value)
    }

    /// The id that the value at `index` has, or the next one there will.
    pub fn id_at(&self, index: usize) -> Id<T> {
        self.slots[index].0
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id<T>, &T)> {
        self.slots.iter().filter_map(|(id, slot)| Some((*id, slot.as_ref()?)))
    }

    /// The ids of the values that pass `test`.
    pub fn select(&self, test: impl Fn(&T) -> bool) -> Vec<Id<T>> {
        self.iter().filter(|(_, value)| test(value)).map(|(id, _)| id).collect()
    }
}

const LIVE: &str = "an object outlives the ids that this domain holds for it";

/// For ids that the domain holds itself. One from a peer or a caller goes through `get`.
impl<T> Index<Id<T>> for Table<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id<T>) -> &T {
        self.slots[id.index()].1.as_ref().expect(LIVE)
    }
}

impl<T> IndexMut<Id<T>> for Table<T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id<T>) -> &mut T {
        self.slots[id.index()].1.as_mut().expect(LIVE)
    }
}
