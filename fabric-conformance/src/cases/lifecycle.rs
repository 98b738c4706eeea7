//! Closing, exiting, dropping and forking.

use std::any::Any;
use std::time::Duration;
use std::{fs, mem};

use rustix::process::{Pid, WaitOptions, waitpid};
use selvedge::{Access, EndpointOptions, EndpointType, Error, Memory, Message, Peek, Receive};

use crate::node::{Node, assert_holds, assert_peer_gone, pattern, room};
use crate::rig::{Rig, exit_abruptly, hang};
use crate::watcher::{QUIET, Watcher};

cases! {
    a_completed_send_survives_exit: RELIABLE;
    a_drop_flushes_injects: RELIABLE;
    close_flushes_sends: RELIABLE;
    close_cancels_the_rest: ALL, TAGGED;
    any_drop_order_is_clean: ALL;
    forgotten_handles_keep_their_memory: ALL;
    objects_of_another_domain_are_refused: ALL;
    a_forked_child_is_refused_and_harmless: ALL;
    a_forked_child_does_not_hide_a_death: RELIABLE;
}

fn a_completed_send_survives_exit(rig: &Rig) {
    rig.pair(
        |node| {
            // The peer may need this domain to connect, but nothing is posted until it has gone.
            node.partner.await_driving(&node.domain);
            node.partner.await_exit();
            for seed in 0..3 {
                node.post(room(100).from(node.peer));
                assert_holds(&node.next(), 100, seed);
            }
        },
        |node| {
            (0..3).for_each(|seed| node.send_whole(node.message(100, seed)));
            exit_abruptly();
        },
    );
}

fn a_drop_flushes_injects(rig: &Rig) {
    rig.pair(
        |node| {
            let (endpoint, _) = node.another(EndpointOptions::new(&node.queue));
            node.partner.await_driving(&node.domain);
            node.partner.await_exit();
            for seed in 0..20 {
                endpoint.recv(room(32)).unwrap();
                assert_holds(&node.next(), 32, seed);
            }
        },
        |node| {
            let (endpoint, peer) = node.another(EndpointOptions::new(&node.queue));
            (0..20).for_each(|seed| {
                endpoint.inject(Message::borrowed(&pattern(32, seed)).to(peer)).unwrap()
            });
            drop(endpoint);
            exit_abruptly();
        },
    );
}

fn close_flushes_sends(rig: &Rig) {
    let len = |large, seed| if seed % 100 == 0 { large } else { 1000 };
    rig.pair(
        |node| {
            node.partner.sync();
            (0..1000).for_each(|seed| drop(node.expect_message(len(node.large(), seed), seed)));
        },
        |node| {
            (0..1000).for_each(|seed| node.send(node.message(len(node.large(), seed), seed)));
            node.partner.sync();
            node.endpoint.close(Duration::MAX).unwrap();
            node.expect_successes(1000);
            exit_abruptly();
        },
    );
}

fn close_cancels_the_rest(rig: &Rig) {
    let is_reliable = rig.info().endpoint_type != EndpointType::Dgram;
    rig.pair(
        |node| {
            node.post(room(8).context(1));
            node.post(Receive::pooled(8).tag(1).context(2));
            node.endpoint.watch(Peek::new().context(3)).unwrap();
            if is_reliable {
                node.send(node.message(node.large(), 4));
            }
            assert_eq!(matches!(node.endpoint.close(QUIET), Err(Error::TimedOut(_))), is_reliable);
            for (context, mut entry) in (1..).zip(node.sorted(3 + usize::from(is_reliable))) {
                assert_eq!((entry.context(), entry.error()), (context, Some(&Error::Cancelled)));
                assert_eq!(entry.take_buffer().is_some(), context % 3 == 1);
            }
            for refused in [node.endpoint.recv(room(8)), node.endpoint.send(node.message(8, 0))] {
                assert!(refused.is_err_and(
                    |refused| refused.error == Error::Closed && refused.buffer.is_some()
                ));
            }
            node.endpoint.close(Duration::ZERO).unwrap();
            node.expect_nothing();
        },
        |_| {},
    );
}

fn count_entries(folder: &str) -> usize {
    fs::read_dir(folder).unwrap().count()
}

fn any_drop_order_is_clean(rig: &Rig) {
    // One round first, for whatever a library keeps open once loaded.
    drop_in_order(rig, 0);
    let fds = count_entries("/proc/self/fd");
    (0..24).for_each(|order| drop_in_order(rig, order));
    assert_eq!(count_entries("/proc/self/fd"), fds, "fds leaked");
}

fn drop_in_order(rig: &Rig, mut order: usize) {
    let domain = rig.open();
    let (queue, events) = (domain.completion_queue(64).unwrap(), domain.event_queue().unwrap());
    let (endpoint, watcher) = (
        domain.endpoint(EndpointOptions::new(&queue)).unwrap(),
        Watcher::new(&*queue, rig.trigger()),
    );
    let mut listener = None;
    endpoint.recv(Receive::new(domain.alloc(8).unwrap()).tag(1)).unwrap();
    if rig.info().endpoint_type == EndpointType::Msg {
        endpoint
            .connect(listener.insert(domain.listen(None, &events).unwrap()).address(), &[])
            .unwrap();
        Watcher::new(&*events, rig.trigger()).sleep();
        queue.push(0).unwrap();
    } else {
        let own = endpoint.peers().insert(endpoint.address()).unwrap();
        endpoint.send(Message::new(domain.alloc(8).unwrap()).to(own)).unwrap();
    }
    watcher.sleep();
    let region = domain.register(Memory::new(8).unwrap(), Access::all());
    let mut handles: Vec<Box<dyn Any>> = vec![
        Box::new(domain),
        Box::new((queue, events)),
        Box::new((endpoint, listener)),
        Box::new(region),
    ];
    while let len @ 1.. = handles.len() {
        drop(handles.remove(order % len));
        order /= len;
    }
    assert!(!watcher.fires_now(), "a dropped queue left its fd readable");
}

fn send_large_on_another_endpoint(node: &mut Node) {
    let (endpoint, peer) = node.another(EndpointOptions::new(&node.queue));
    node.sync();
    endpoint.send(node.message(node.large(), 1).to(peer)).unwrap();
    node.expect_ok();
    node.sync();
}

fn forgotten_handles_keep_their_memory(rig: &Rig) {
    rig.pair(
        |node| {
            let queue = node.domain.completion_queue(8).unwrap();
            let (endpoint, _) = node.another(EndpointOptions::new(&queue));
            endpoint.recv(room(node.large())).unwrap();
            drop(queue);
            mem::forget(endpoint);
            let reused = vec![0u8; node.large()];
            node.sync();
            node.sync();
            assert!(reused.iter().all(|byte| *byte == 0), "a receive wrote to freed memory");
        },
        send_large_on_another_endpoint,
    );
}

fn objects_of_another_domain_are_refused(rig: &Rig) {
    let (domain, other) = (rig.open(), rig.open());
    let (own, foreign) = (domain.completion_queue(1).unwrap(), other.completion_queue(1).unwrap());
    let usual = || EndpointOptions::new(&own);
    for options in [
        EndpointOptions::new(&foreign),
        usual().recv_queue(&foreign),
        usual().peers(&other.address_vector().unwrap()),
    ] {
        assert!(matches!(domain.endpoint(options), Err(Error::Invalid(_))));
    }
}

/// Runs `child` in a forked process, which exits with 0 if it returns.
#[allow(unsafe_code)]
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: no other thread of a case holds a lock that the child needs; the allocator's are
    // reset by the C library.
    let pid = unsafe { libc::fork() };
    Pid::from_raw(pid).unwrap_or_else(|| {
        child();
        std::process::exit(0)
    })
}

fn a_forked_child_is_refused_and_harmless(rig: &Rig) {
    rig.pair(
        |node| {
            let queue = node.domain.completion_queue(8).unwrap();
            let (endpoint, peer) = node.another(EndpointOptions::new(&queue));
            let watcher = Watcher::new(&*queue, rig.trigger());
            endpoint.recv(Receive::new(node.domain.alloc(node.large()).unwrap())).unwrap();
            let mut inherited = Some((endpoint, queue, node.domain.alloc(8).unwrap()));
            let child = fork(|| {
                let (endpoint, queue, _buffer) = inherited.take().unwrap();
                let refused = endpoint.send(node.message(8, 0).to(peer)).unwrap_err();
                assert!(refused.error == Error::Forked && refused.buffer.is_some());
                assert_eq!(queue.read(&mut Vec::new(), 1), Err(Error::Forked));
                assert_eq!(node.domain.alloc(8).err(), Some(Error::Forked));
                let own = rig.open();
                own.endpoint(EndpointOptions::new(&own.completion_queue(1).unwrap())).unwrap();
            });
            assert_eq!(
                waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(),
                Some(0)
            );
            node.partner.sync();
            assert_holds(&watcher.collect(&*inherited.as_ref().unwrap().1, 1)[0], node.large(), 1);
            node.sync();
        },
        send_large_on_another_endpoint,
    );
}

fn a_forked_child_does_not_hide_a_death(rig: &Rig) {
    rig.pair(
        |node| {
            node.expect_message(8, 0);
            node.post(room(8).from(node.peer));
            node.sync();
            node.partner.kill();
            assert_peer_gone(&node.next());
            // The orphan is still there to hear this, and then exits.
            node.partner.sync();
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.partner.await_driving(&node.domain);
            node.partner.hear();
            fork(|| {
                node.partner.tell(&[]);
                node.partner.sync();
            });
            hang();
        },
    );
}
