#![allow(unsafe_code)]

/// Room for one more item, which is then built in its place. One built on the stack would be
/// copied by wide loads, which wait for every earlier store, those to a peer's ring among them.
#[derive(Debug)]
pub struct Slot<'a, T>(&'a mut Vec<T>);

impl<'a, T> Slot<'a, T> {
    #[inline(always)]
    pub(crate) fn after(items: &'a mut Vec<T>) -> Self {
        items.reserve(1);
        Self(items)
    }

    /// Adds the item.
    #[inline(always)]
    pub fn fill(self, item: T) {
        let len = self.0.len();
        // SAFETY: the room was reserved, and is initialised before it is counted.
        unsafe {
            self.0.as_mut_ptr().add(len).write(item);
            self.0.set_len(len + 1);
        }
    }
}

/// Adds the item that `make` gives for each source in turn, until it gives none or the room ends.
/// Returns how many. There is room for one at least.
#[inline(always)]
pub(crate) fn fill_run<S, T>(
    items: &mut Vec<T>,
    sources: impl Iterator<Item = S>,
    mut make: impl FnMut(S) -> Option<T>,
) -> usize {
    items.reserve(1);
    let mut count = 0;
    for (room, source) in items.spare_capacity_mut().iter_mut().zip(sources) {
        let Some(item) = make(source) else { break };
        room.write(item);
        count += 1;
    }
    // SAFETY: so many places after the old length were just initialised.
    unsafe { items.set_len(items.len() + count) };
    count
}
