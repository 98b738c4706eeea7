//! The biased lock on real threads, with the system's own `membarrier`.

use std::thread;

use selvedge_core::provider::BiasedLock;

#[test]
fn no_update_is_lost_while_the_favour_moves_between_threads() {
    for _ in 0..200 {
        let lock = BiasedLock::new([0u64; 2]);
        let count = || {
            for _ in 0..2000 {
                let mut pair = lock.lock();
                assert_eq!(pair[0], pair[1]);
                *pair = pair.map(|count| std::hint::black_box(count + 1));
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(count))));
        assert_eq!(*lock.lock(), [6000; 2]);
    }
}

#[test]
fn only_the_favourite_takes_the_lock_for_free_and_not_while_it_holds_it() {
    let lock = BiasedLock::new(());
    assert!(lock.lock_if_favoured().is_none());
    (0..100).for_each(|_| drop(lock.lock()));
    let held = lock.lock_if_favoured().unwrap();
    assert!(lock.lock_if_favoured().is_none());
    drop(held);
    thread::scope(|scope| {
        scope.spawn(|| {
            assert!(lock.lock_if_favoured().is_none());
            drop(lock.lock());
        });
    });
    assert!(lock.lock_if_favoured().is_none());
}
