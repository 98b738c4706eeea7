//! Closing, exiting and dropping.

use std::any::Any;
use std::fs;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use selvedge::{
    Access, Capabilities, Endpoint, EndpointOptions, EndpointType, Error, Memory, Message, Peek,
    Receive, Rma,
};

use crate::node::{Node, assert_holds, pattern, room};
use crate::rig::{Rig, exit_abruptly};
use crate::watcher::{QUIET, Watcher};

cases! {
    a_completed_send_survives_exit: RELIABLE;
    a_drop_flushes_injects: RELIABLE;
    close_flushes_sends: RELIABLE;
    close_cancels_the_rest: ALL, TAGGED;
    any_drop_order_is_clean: ALL;
    forgotten_handles_keep_their_memory: ALL;
    objects_of_another_domain_are_refused: ALL;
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

/// Both queues have fired and hold unread entries, and further operations are under way.
fn drop_in_order(rig: &Rig, mut order: usize) {
    let domain = rig.open();
    let queues = [0; 2].map(|_| domain.completion_queue(64).unwrap());
    let events = domain.event_queue().unwrap();
    let endpoint =
        domain.endpoint(EndpointOptions::new(&queues[0]).recv_queue(&queues[1])).unwrap();
    let watchers = queues.each_ref().map(|queue| Watcher::new(&**queue, rig.trigger()));
    let limits = rig.info().limits;
    let len = (limits.max_eager + 1).min(limits.max_message);
    let region = domain.register(Memory::new(len).unwrap(), Access::all());
    let buffer = || domain.alloc(len).unwrap();
    (0..3).for_each(|_| endpoint.recv(Receive::new(buffer())).unwrap());
    let mut listener = None;
    if rig.info().endpoint_type == EndpointType::Msg {
        endpoint
            .connect(listener.insert(domain.listen(None, &events).unwrap()).address(), &[])
            .unwrap();
        Watcher::new(&*events, rig.trigger()).sleep();
        queues.iter().for_each(|queue| queue.push(0).unwrap());
        watchers.iter().for_each(Watcher::sleep);
    } else {
        let own = endpoint.peers().insert(endpoint.address()).unwrap();
        endpoint.send(Message::new(domain.alloc(8).unwrap()).to(own)).unwrap();
        watchers.iter().for_each(Watcher::sleep);
        endpoint.send(Message::new(buffer()).to(own)).unwrap();
        if rig.info().capabilities.contains(Capabilities::RMA) {
            let remote = region.as_ref().unwrap().token().at(0);
            endpoint.write(Rma::new(buffer(), remote).to(own)).unwrap();
        }
    }
    let mut handles: Vec<Box<dyn Any>> = vec![
        Box::new(domain),
        Box::new((queues, events)),
        Box::new((endpoint, listener)),
        Box::new(region),
    ];
    while let len @ 1.. = handles.len() {
        drop(handles.remove(order % len));
        order /= len;
    }
    assert!(!watchers.iter().any(Watcher::fires_now), "a dropped queue left its fd readable");
}

pub(super) fn send_large_on_another_endpoint(node: &mut Node) {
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
            // As good as forgotten, and no leak to a sanitizer.
            static KEPT: OnceLock<Arc<dyn Endpoint>> = OnceLock::new();
            KEPT.get_or_init(|| endpoint);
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
