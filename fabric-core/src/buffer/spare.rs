//! Headers that own nothing, kept by each thread: an adapter for C needs one for every post, and a
//! pool for every buffer that is on no shelf.

use std::cell::RefCell;

use super::Header;

const MOST_KEPT: usize = 1024;

thread_local! {
    #[expect(clippy::vec_box, reason = "a buffer is a pointer to its header")]
    static SPARE: RefCell<Vec<Box<Header>>> = const { RefCell::new(Vec::new()) };
}

#[inline]
pub(super) fn take() -> Option<Box<Header>> {
    SPARE.try_with(|spare| spare.borrow_mut().pop()).ok()?
}

#[inline]
pub(super) fn keep(header: Box<Header>) {
    // A thread's storage is gone by the time its exit handlers run.
    let _ = SPARE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < MOST_KEPT {
            spare.push(header);
        }
    });
}
