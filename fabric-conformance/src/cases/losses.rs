//! An accepted message is delivered once and in order, to the peer that it was meant for, or its sender is told.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use selvedge::{
    Access, AccessFault, CauseKind, CompletionLevel, Endpoint, EndpointOptions, Error, Message,
    Receive, Rma,
};

use crate::node::{Node, assert_holds, assert_peer_gone, next, parse_address, pattern, room};
use crate::rig::{Rig, exit_abruptly, hang};
use crate::watcher::QUIET;

cases! {
    removing_a_sender_loses_and_reorders_nothing: RDM;
    removing_a_receiver_loses_no_short_message: RDM;
    a_message_that_a_removal_gives_up_never_arrives: RDM, DIRECTED_RECV, TAGGED;
    a_peer_can_answer_long_after_its_removal: RDM, SOURCE;
    a_request_after_a_restart_arrives_or_fails: RDM, WELL_KNOWN_ADDRESS;
    a_failed_send_says_whether_it_may_have_arrived: RDM;
    abandoning_waits_for_a_silent_send: RELIABLE;
    a_drop_waits_for_a_late_receiver: RELIABLE;
    two_drops_do_not_wait_for_each_other: RDM;
    a_late_reply_reaches_no_other_client: RDM, SOURCE;
    an_id_never_reaches_another_peer: CONNECTIONLESS;
    a_receive_waits_for_a_peer_to_start: RDM, DIRECTED_RECV;
    a_refused_fence_still_holds_later_posts: RELIABLE, RMA, FENCE, TAGGED;
    a_fence_fails_behind_a_failed_write: RELIABLE, RMA, FENCE;
}

/// Longer than a drop waits for sends that have an entry.
const LATE: Duration = Duration::from_millis(1300);

fn open_beside(node: &Node) -> Arc<dyn Endpoint> {
    node.domain.endpoint(EndpointOptions::new(&node.queue)).unwrap()
}

fn removing_a_sender_loses_and_reorders_nothing(rig: &Rig) {
    let count: u64 = rig.load(400);
    let len = |node: &Node, seed| if seed % 40 == 7 { node.large() } else { 8 };
    rig.pair(
        |node| {
            let peers = node.endpoint.peers().clone();
            let address = peers.lookup(node.peer.unwrap()).unwrap();
            for seed in 0..count {
                let id = peers.insert(&address).unwrap();
                node.post(room(len(node, seed)));
                peers.remove(id).unwrap();
                assert_holds(&node.next(), len(node, seed), seed);
            }
        },
        |node| {
            (0..count).for_each(|seed| node.send(node.message(len(node, seed), seed)));
            node.expect_successes(count as usize);
            assert!(
                node.events.read().unwrap().is_none_or(|_| node.partner.has_spoken()),
                "a removal was taken for a death"
            );
        },
    );
}

fn removing_a_receiver_loses_no_short_message(rig: &Rig) {
    let count: u64 = rig.load(1000);
    rig.pair(
        |node| {
            let peers = node.endpoint.peers().clone();
            let address = peers.lookup(node.peer.unwrap()).unwrap();
            for seed in 0..count {
                node.peer = peers.insert(&address).ok();
                node.inject(300, seed);
                peers.remove(node.peer.unwrap()).unwrap();
            }
            node.sync();
            node.sync();
            node.expect_nothing();
        },
        |node| {
            node.partner.sync();
            (0..count).for_each(|seed| drop(node.expect_message(300, seed)));
            node.sync();
        },
    );
}

fn a_message_that_a_removal_gives_up_never_arrives(rig: &Rig) {
    rig.pair(
        |node| {
            node.send(node.message(node.large(), 0).tag(1));
            node.send_whole(node.message(8, 1));
            node.endpoint.peers().remove(node.peer.unwrap()).unwrap();
            let ended = node.next();
            assert!(matches!(ended.error(), Some(Error::PeerGone { cause, .. }) if cause.kind() == CauseKind::Removed), "{ended:?}");
            node.sync();
            node.expect_message(8, 2);
        },
        |node| {
            node.expect_message(8, 1);
            node.sync();
            // A provider that can't take an offer back ends the link, and the send then has to be repeated.
            let is_delivered = || { node.send(node.message(8, 2).level(CompletionLevel::Delivery)); node.next().error().is_none() };
while !is_delivered() {}
            node.post(room(node.large()).tag(1).context(9));
            node.expect_nothing();
        },
    );
}

fn a_peer_can_answer_long_after_its_removal(rig: &Rig) {
    rig.pair(
        |node| {
            node.send_whole(node.message(8, 0));
            node.endpoint.peers().remove(node.peer.unwrap()).unwrap();
            assert!(node.queue.next(Some(LATE)).unwrap().is_none());
            node.sync();
            (1..3).for_each(|seed| drop(node.expect_message(8, seed)));
        },
        |node| {
            node.endpoint.peers().remove(node.peer.unwrap()).unwrap();
            let request = node.expect_message(8, 0);
            node.sync();
            node.peer = node.endpoint.insert_sender(&request).unwrap();
            assert!(node.events.read().unwrap().is_none(), "it was taken for a death");
            (1..3).for_each(|seed| node.send_whole(node.message(8, seed)));
        },
    );
}

fn a_request_after_a_restart_arrives_or_fails(rig: &Rig) {
    rig.crowd(
        2,
        |servers| {
            let domain = rig.open();
            let queue = domain.completion_queue(8).unwrap();
            let (client, address) =
                (domain.endpoint(EndpointOptions::new(&queue)).unwrap(), servers[0].swap(&[]));
            let server = client.peers().insert(&parse_address(&address)).unwrap();
            let ask = |seed| {
                client.send(Message::new(pattern(8, seed)).to(server)).unwrap();
                next(&queue).error().is_none()
            };
            assert!(ask(0));
            servers[0].await_driving(&domain);
            servers[0].kill();
            servers[1].swap(&address);
            thread::sleep(QUIET);
            // A success must arrive, and only a failure is repeated.
            while !ask(1) {}
            servers[1].await_driving(&domain);
            servers[1].kill();
        },
        |number, lead| {
            let (domain, address) = (rig.open(), lead.hear());
            let queue = domain.completion_queue(8).unwrap();
            let options = EndpointOptions::new(&queue);
            let server = domain
                .endpoint(if number == 1 {
                    options
                } else {
                    options.address(parse_address(&address))
                })
                .unwrap();
            lead.tell(server.address().as_str().as_bytes());
            server.recv(room(8)).unwrap();
            assert_holds(&next(&queue), 8, number as u64 - 1);
            // Long enough for a provider to have vouched for the request.
            queue.next(Some(QUIET)).unwrap();
            lead.tell(&[]);
            hang();
        },
    );
}

fn a_failed_send_says_whether_it_may_have_arrived(rig: &Rig) {
    rig.pair(
        |node| {
            node.send(node.message(node.large(), 0));
            node.send_whole(node.message(8, 1));
            node.send(node.message(8, 2).fence());
            node.partner.kill();
            let verdicts = node.sorted(2).into_iter().map(|entry| match entry.error() {
                Some(Error::PeerGone { may_have_arrived, .. }) => *may_have_arrived,
                _ => panic!("{entry:?}"),
            });
            assert!(verdicts.eq([true, false]));
        },
        |_| {},
    );
}

/// The helper sends a large message silently, and then lets `end` have its endpoint.
fn outlast_a_silent_send(rig: &Rig, delay: Duration, end: fn(Arc<dyn Endpoint>)) {
    rig.pair(
        |node| {
            let (endpoint, _) = node.another(EndpointOptions::new(&node.queue));
            node.sync();
            assert!(node.queue.next(Some(delay)).unwrap().is_none());
            endpoint.recv(room(node.large())).unwrap();
            assert_holds(&node.next(), node.large(), 1);
        },
        |node| {
            let (endpoint, peer) = node.another(EndpointOptions::new(&node.queue));
            endpoint.send(node.message(node.large(), 1).to(peer).silent()).unwrap();
            node.sync();
            end(endpoint);
            exit_abruptly();
        },
    );
}

fn abandoning_waits_for_a_silent_send(rig: &Rig) {
    outlast_a_silent_send(rig, QUIET, |endpoint| endpoint.abandon(Duration::MAX).unwrap());
}

fn a_drop_waits_for_a_late_receiver(rig: &Rig) {
    outlast_a_silent_send(rig, LATE, drop);
}

fn two_drops_do_not_wait_for_each_other(rig: &Rig) {
    let part = |node: &mut Node| {
        let (endpoint, peer) = node.another(EndpointOptions::new(&node.queue));
        endpoint.send(node.message(node.large(), 1).to(peer).silent()).unwrap();
        node.sync();
        drop(endpoint);
        // It would be cancelled, had it waited in vain.
        assert_peer_gone(&node.next());
    };
    rig.pair(part, part);
}

fn a_late_reply_reaches_no_other_client(rig: &Rig) {
    rig.pair(
        |node| {
            let options = || EndpointOptions::new(&node.queue).events(&node.events);
            let server = node.domain.endpoint(options()).unwrap();
            let ask = |options| {
                let client = node.domain.endpoint(options).unwrap();
                client
                    .inject(
                        Message::borrowed(&[]).to(client.peers().insert(server.address()).unwrap()),
                    )
                    .unwrap();
                server.recv(room(0)).unwrap();
                (client, node.expect_ok())
            };
            let (first, request) = ask(EndpointOptions::new(&node.queue));
            let (address, early_id) =
                (first.address().clone(), server.insert_sender(&request).unwrap());
            drop(first);
            let (second, own_request) = ask(EndpointOptions::new(&node.queue).address(address));
            second.recv(room(8).context(9)).unwrap();
            let own_id = server.insert_sender(&own_request).unwrap();
            for late in [early_id, server.insert_sender(&request).unwrap()] {
                assert_ne!(late, own_id);
                server.send(node.message(8, 1).to(late).level(CompletionLevel::Delivery)).unwrap();
                assert_peer_gone(&node.next());
            }
            server.send(node.message(8, 2).to(own_id).silent()).unwrap();
            assert_holds(&node.next(), 8, 2);
        },
        |_| {},
    );
}

fn an_id_never_reaches_another_peer(rig: &Rig) {
    rig.pair(
        |node| {
            let (peers, other) = (node.endpoint.peers(), open_beside(node));
            let (stale, foreign) =
                (node.peer.unwrap(), other.peers().insert(other.address()).unwrap());
            peers.remove(stale).unwrap();
            for _ in 0..600 {
                let later = peers.insert(other.address()).unwrap();
                for id in [stale, foreign] {
                    assert_eq!(
                        node.endpoint.inject(Message::borrowed(&[]).to(id)),
                        Err(Error::UnknownPeer(id))
                    );
                }
                peers.remove(later).unwrap();
            }
        },
        |_| {},
    );
}

fn a_receive_waits_for_a_peer_to_start(rig: &Rig) {
    rig.pair(
        |node| {
            let [late, dead] = [0; 2].map(|_| open_beside(node)).map(|gone| gone.address().clone());
            let [late_id, dead_id] =
                [&late, &dead].map(|address| node.endpoint.peers().insert(address).unwrap());
            (0..2).for_each(|_| node.post(room(8).from(late_id)));
            node.post(room(8).from(dead_id).context(7));
            node.expect_nothing();
            node.endpoint.peers().assume_started(dead_id).unwrap();
            let failed = node.next();
            assert_peer_gone(&failed);
            assert_eq!(failed.context(), 7);

            let started =
                node.domain.endpoint(EndpointOptions::new(&node.queue).address(late)).unwrap();
            let back = started.peers().insert(node.endpoint.address()).unwrap();
            started.send(node.message(8, 1).to(back).silent()).unwrap();
            assert_holds(&node.next(), 8, 1);
            drop(started);
            assert_peer_gone(&node.next());
        },
        |_| {},
    );
}

fn a_refused_fence_still_holds_later_posts(rig: &Rig) {
    rig.pair(
        |node| {
            let outside = node.token().at(8);
            node.send(node.message(node.large(), 0).tag(1));
            node.endpoint
                .write(Rma::new(vec![1; 8], outside).to(node.peer).fence().context(1))
                .unwrap();
            node.send(node.message(8, 2));
            node.sync();
            let errors = node.sorted(3).into_iter().map(|entry| entry.error().cloned());
            assert!(errors.eq([None, Some(Error::Access(AccessFault::Range)), None]));
        },
        |node| {
            let _region = node.expose(8, Access::WRITE);
            node.post(room(8).context(1));
            node.sync();
            node.expect_nothing();
            node.post(Receive::pooled(node.large()).tag(1));
            node.expect_successes(2);
        },
    );
}

fn a_fence_fails_behind_a_failed_write(rig: &Rig) {
    rig.pair(
        |node| {
            let token = node.token();
            node.sync();
            // The first fails at the target, and the second here, before the fence is posted.
            for offset in [0, 8] {
                node.endpoint.write(Rma::new(vec![1; 8], token.at(offset)).to(node.peer)).unwrap();
                node.send(node.message(8, 1).fence());
                let entries = node.sorted(2);
                assert!(matches!(entries[0].error(), Some(Error::Access(_))));
                assert_eq!(entries[1].error(), Some(&Error::FenceBroken));
            }
            node.send_whole(node.message(8, 2).fence());
        },
        |node| {
            drop(node.expose(8, Access::WRITE));
            node.sync();
            node.expect_message(8, 2);
        },
    );
}
