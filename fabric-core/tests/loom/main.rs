//! Explores the schedules of the real biased lock. Two threads inside it show as a data race.

#[path = "../../src/sys/biased.rs"]
#[allow(dead_code)]
mod biased;
mod threads;

use std::rc::Rc;

use biased::BiasedLock;

/// Has this thread earn the favour, and then each thread lock so many times.
fn contend(own: usize, others: &'static [usize]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        // Loom runs its threads on this one.
        let lock = Rc::new(BiasedLock::new(0));
        drop(lock.lock());
        assert!(lock.lock_if_favoured().is_some());
        let count = |lock: &BiasedLock<usize>, times| (0..times).for_each(|_| *lock.lock() += 1);
        let spawn = |&times: &usize| {
            let lock = lock.clone();
            loom::thread::spawn(move || count(&lock, times))
        };
        let threads: Vec<_> = others.iter().map(spawn).collect();
        count(&lock, own);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(*lock.lock(), own + others.iter().sum::<usize>());
    });
}

#[test]
fn the_favour_passes_from_one_thread_to_another() {
    contend(3, &[3]);
}

#[test]
fn two_threads_end_a_favour_at_once() {
    contend(1, &[1, 2]);
}

#[test]
#[should_panic = "Causality violation"]
fn the_model_finds_the_race_if_the_favourite_is_not_fenced() {
    threads::FENCES_OTHERS.set(false);
    contend(1, &[1]);
}
