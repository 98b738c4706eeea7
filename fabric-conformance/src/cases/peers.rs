//! Address vectors, senders' identities and peers that go.

use selvedge::{Endpoint, EndpointOptions, Error, EventKind, Message, Peek, PeerId};

use crate::node::{
    Node, assert_holds, assert_peer_gone, next, next_event, parse_address, pattern, room,
};
use crate::rig::{Rig, exit_abruptly, hang};
use crate::watcher::Watcher;

cases! {
    indices_are_dense_and_stale_ids_are_refused: CONNECTIONLESS;
    an_unknown_sender_can_be_answered: CONNECTIONLESS, SOURCE;
    a_receive_takes_only_its_source: CONNECTIONLESS, DIRECTED_RECV;
    an_endpoint_can_send_to_itself: CONNECTIONLESS;
    many_peers_reach_one_endpoint: RDM;
    death_fails_only_what_names_the_peer / triggered: RDM, DIRECTED_RECV, TAGGED;
    a_receive_posted_on_a_quiet_link_sees_death: RDM, DIRECTED_RECV;
    a_blocked_sender_is_released: RELIABLE;
    a_stopped_peer_delays_no_other_and_can_be_removed: RDM, DIRECTED_RECV, TAGGED;
    an_absent_peer_is_an_error_until_it_appears: RDM;
    a_restart_does_not_hide_a_death: RDM, DIRECTED_RECV, TAGGED;
    a_restart_loses_nothing_and_is_answered: RDM;
    a_refusal_is_reported: RDM;
    datagrams_to_nobody_vanish: DATAGRAM;
    a_departure_is_an_event / triggered: RDM, PEER_EVENTS;
}

/// A further endpoint in this process that completes on the node's queue, and its id at the node.
fn neighbour(node: &Node) -> (std::sync::Arc<dyn Endpoint>, PeerId) {
    let endpoint = node.domain.endpoint(EndpointOptions::new(&node.queue)).unwrap();
    let id = node.endpoint.peers().insert(endpoint.address()).unwrap();
    (endpoint, id)
}

fn reach_a_neighbour(node: &Node) {
    let (other, id) = neighbour(node);
    other.recv(room(node.large())).unwrap();
    node.send(node.message(node.large(), 9).to(id));
    node.sorted(2).iter().for_each(|entry| assert_holds(entry, node.large(), 9));
}

fn indices_are_dense_and_stale_ids_are_refused(rig: &Rig) {
    let domain = rig.open();
    let (queue, peers) = (domain.completion_queue(8).unwrap(), domain.address_vector().unwrap());
    let endpoints =
        [0; 4].map(|_| domain.endpoint(EndpointOptions::new(&queue).peers(&peers)).unwrap());
    let ids = [0, 1, 2].map(|index| {
        peers.insert(&parse_address(endpoints[index].address().as_str().as_bytes())).unwrap()
    });
    assert_eq!(ids.map(PeerId::index), [0, 1, 2]);
    assert_eq!(peers.insert(endpoints[1].address()), Ok(ids[1]));
    assert_eq!(peers.lookup(ids[2]).as_ref(), Ok(endpoints[2].address()));
    peers.remove(ids[1]).unwrap();
    assert_eq!(peers.peer_at(1), Ok(None));
    let reused = peers.insert(endpoints[3].address()).unwrap();
    assert_eq!(peers.peer_at(1), Ok(Some(reused)));
    let stale = Error::UnknownPeer(ids[1]);
    assert_eq!(
        (peers.lookup(ids[1]).unwrap_err(), peers.remove(ids[1]).unwrap_err()),
        (stale.clone(), stale.clone())
    );
    assert_eq!(endpoints[0].send(Message::new(vec![1]).to(ids[1])).unwrap_err().error, stale);
    assert!(matches!(endpoints[0].inject(Message::borrowed(&[])), Err(Error::Invalid(_))));
    assert!(matches!(
        peers.insert(&parse_address(b"no-such-provider://x")),
        Err(Error::BadAddress { .. })
    ));
    endpoints[3].recv(room(1)).unwrap();
    endpoints[0].inject(Message::borrowed(&[1]).to(reused)).unwrap();
    assert_eq!(next(&queue).peer(), Some(ids[0]), "endpoints that share a vector share its ids");
}

fn an_unknown_sender_can_be_answered(rig: &Rig) {
    rig.pair(
        |node| {
            let address = node.endpoint.peers().lookup(node.peer.unwrap()).unwrap();
            node.endpoint.peers().remove(node.peer.unwrap()).unwrap();
            node.sync();
            let first = node.expect_message(8, 0);
            assert_eq!((first.peer(), first.unknown_sender()), (None, Some(&address)));
            node.drive_until(|| node.endpoint.peek(Peek::new()).unwrap().is_some());
            node.peer = node.endpoint.insert_sender(&first).unwrap();
            assert_eq!(node.endpoint.peers().lookup(node.peer.unwrap()), Ok(address));
            let waiting = node.expect_message(8, 1);
            assert_eq!((waiting.peer(), waiting.unknown_sender()), (node.peer, None));
            node.send_whole(node.message(8, 2));
        },
        |node| {
            node.sync();
            (0..2).for_each(|seed| node.send_whole(node.message(8, seed)));
            node.expect_message(8, 2);
        },
    );
}

fn a_receive_takes_only_its_source(rig: &Rig) {
    rig.pair(
        |node| {
            let (other, id) = neighbour(node);
            node.post(room(8).from(id));
            node.sync();
            node.drive_until(|| node.endpoint.peek(Peek::new().from(node.peer)).unwrap().is_some());
            assert!(node.endpoint.peek(Peek::new().from(id)).unwrap().is_none());
            let back = other.peers().insert(node.endpoint.address()).unwrap();
            for _ in 0..2 {
                other.inject(Message::borrowed(&pattern(8, 1)).to(back)).unwrap();
            }
            assert_holds(&node.next(), 8, 1);
            node.post(room(8).from(id));
            assert_holds(&node.next(), 8, 1);
            node.expect_message(8, 0);
        },
        |node| {
            node.sync();
            node.send_whole(node.message(8, 0));
        },
    );
}

fn an_endpoint_can_send_to_itself(rig: &Rig) {
    rig.pair(
        |node| {
            let own = node.endpoint.peers().insert(node.endpoint.address()).unwrap();
            for len in node.sizes() {
                node.send(node.message(len, 1).to(own));
                node.post(room(len));
                for entry in node.sorted(2) {
                    assert_holds(&entry, len, 1);
                    assert_eq!(entry.peer(), Some(own));
                }
            }
        },
        |_| {},
    );
}

fn many_peers_reach_one_endpoint(rig: &Rig) {
    let peers: u64 = rig.load(300);
    rig.pair(
        |node| {
            let mut seen = Vec::new();
            for _ in 0..peers {
                node.post(room(100));
                let entry = node.next();
                assert_holds(&entry, 100, entry.data().unwrap());
                seen.push(entry.unknown_sender().unwrap().clone());
            }
            seen.sort();
            seen.dedup();
            assert_eq!(seen.len() as u64, peers);
            node.sync();
        },
        |node| {
            let start = |seed| {
                let endpoint = node
                    .domain
                    .endpoint(EndpointOptions::new(&node.queue).peers(node.endpoint.peers()))
                    .unwrap();
                endpoint.send(node.message(100, seed).data(seed)).unwrap();
                endpoint
            };
            let _endpoints: Vec<_> = (0..peers).map(start).collect();
            node.expect_successes(peers as usize);
            node.sync();
        },
    );
}

fn death_fails_only_what_names_the_peer(rig: &Rig) {
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.queue, rig.trigger());
            node.post(room(8).tag(9).context(0));
            node.post(room(8).tag(9).from(node.peer).context(1));
            node.endpoint.watch(Peek::new().tag(8).from(node.peer).context(2)).unwrap();
            node.send(node.message(node.large(), 3));
            node.partner.sync();
            node.partner.kill();
            for mut entry in watcher.collect(&*node.queue, 3) {
                assert_peer_gone(&entry);
                assert_eq!(
                    (entry.peer(), entry.take_buffer().is_some()),
                    (node.peer, entry.context() != 2)
                );
            }
            node.post(room(8).from(node.peer));
            assert_holds(&watcher.collect(&*node.queue, 1)[0], 8, 0);
            node.post(room(8).from(node.peer));
            assert_peer_gone(&watcher.collect(&*node.queue, 1)[0]);
            node.inject(8, 5);
            assert_peer_gone(&watcher.collect(&*node.queue, 1)[0]);
            assert_eq!(
                node.endpoint.cancel(0),
                Ok(true),
                "a receive from anyone did not stay posted"
            );
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.sync();
            hang();
        },
    );
}

fn a_blocked_sender_is_released(rig: &Rig) {
    let count: u64 = rig.load(20_000);
    rig.pair(
        |node| {
            node.send_whole(node.message(8, 0));
            node.sync();
            node.partner.stop();
            (0..count).for_each(|seed| node.send(node.message(2000, seed)));
            node.partner.kill();
            let mut entries = node.sorted(count as usize);
            assert!(entries.iter().map(|entry| entry.context()).eq(0..count));
            assert_peer_gone(&entries[count as usize - 1]);
            entries.iter().filter(|entry| entry.error().is_some()).for_each(assert_peer_gone);
            assert!(entries.iter_mut().all(|entry| entry.take_buffer().is_some()));
            if node.peer.is_some() {
                reach_a_neighbour(node);
            }
        },
        |node| {
            node.sync();
            hang();
        },
    );
}

fn a_stopped_peer_delays_no_other_and_can_be_removed(rig: &Rig) {
    let len: usize = rig.load(32 << 20);
    rig.pair(
        |node| {
            let mut buffer = node.domain.alloc(len).unwrap();
            buffer.fill(1);
            node.send(Message::new(buffer).to(node.peer).tag(1).context(0));
            node.send(Message::new(vec![1; len]).to(node.peer).tag(1).context(1));
            node.send_whole(node.message(8, 0));
            node.post(room(8).from(node.peer).context(2));

            let backlog: Vec<_> = (0..rig.load(5000)).map(|_| node.message(2000, 3)).collect();
            node.sync();
            node.partner.stop();
            backlog.into_iter().for_each(|message| node.send(message.silent()));

            reach_a_neighbour(node);

            node.endpoint.peers().remove(node.peer.unwrap()).unwrap();
            let mut ended = Vec::new();
            node.queue.read(&mut ended, usize::MAX).unwrap();
            ended.iter().for_each(assert_peer_gone);
            ended.retain(|entry| entry.context() < 3);
            let mut buffers: Vec<_> =
                ended.iter_mut().filter_map(|entry| entry.take_buffer()).collect();
            assert_eq!(buffers.len(), 3, "removal did not end every operation at once");
            buffers.iter_mut().for_each(|buffer| buffer.fill(2));
            node.partner.resume();
            node.sync();
            node.sync();
        },
        |node| {
            node.expect_message(8, 0);
            let claims = [0; 2].map(|_| {
                node.endpoint.peek(Peek::new().tag(1).claim()).unwrap().unwrap().claim().unwrap()
            });
            node.sync();
            // Without progress, so that the receives are posted before the removal is noticed.
            node.partner.sync();
            claims.into_iter().for_each(|claim| node.post(room(len).claimed(claim)));
            for entry in node.sorted(2) {
                assert!(
                    entry.error().is_some() || !entry.bytes().contains(&2),
                    "reused memory was taken for the message"
                );
            }
            node.sync();
        },
    );
}

fn an_absent_peer_is_an_error_until_it_appears(rig: &Rig) {
    rig.pair(
        |node| {
            let (gone, id) = neighbour(node);
            let address = gone.address().clone();
            drop(gone);
            node.send(node.message(8, 1).to(id));
            assert_peer_gone(&node.next());
            let options = || EndpointOptions::new(&node.queue).address(address.clone());
            let back = node.domain.endpoint(options()).unwrap();
            assert_eq!(
                node.domain.endpoint(options()).err(),
                Some(Error::AddressInUse(address.clone()))
            );
            back.recv(room(8)).unwrap();
            node.send(node.message(8, 1).to(id));
            node.expect_successes(2);
        },
        |_| {},
    );
}

fn datagrams_to_nobody_vanish(rig: &Rig) {
    rig.pair(
        |node| {
            node.partner.await_exit();
            (0..10).for_each(|seed| node.send_whole(node.message(8, seed)));
        },
        |_| exit_abruptly(),
    );
}

fn a_departure_is_an_event(rig: &Rig) {
    rig.pair(
        |node| {
            let watcher = Watcher::new(&*node.events, rig.trigger());
            node.expect_message(8, 0);
            watcher.assert_quiet();
            node.partner.kill();
            watcher.sleep();
            let expected = node.endpoint.peers().lookup(node.peer.unwrap()).unwrap();
            let event = node.events.read().unwrap().expect("an empty wake-up").kind;
            assert!(matches!(event, EventKind::PeerLeft { address, peer, .. } if address == expected && peer == node.peer));
            watcher.assert_quiet();
            node.events.push(0).unwrap();
            watcher.sleep();
            assert!(matches!(next_event(&node.events), EventKind::User));
        },
        |node| {
            node.send_whole(node.message(8, 0));
            hang();
        },
    );
}

fn a_restart_does_not_hide_a_death(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(room(8).from(node.peer).tag(1));
            node.expect_message(8, 0);
            node.partner.sync();
            node.partner.hear();
            assert_peer_gone(&node.next());
            node.expect_message(8, 1);
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.sync();
            node.endpoint.close(std::time::Duration::MAX).unwrap();
            let options = EndpointOptions::new(&node.queue).peers(node.endpoint.peers());
            node.endpoint =
                node.domain.endpoint(options.address(node.endpoint.address().clone())).unwrap();
            node.send(node.message(8, 1));
            node.partner.tell(&[]);
            node.expect_ok();
        },
    );
}

fn a_restart_loses_nothing_and_is_answered(rig: &Rig) {
    const COUNT: u64 = 20;
    rig.pair(
        |node| {
            node.expect_message(8, 0);
            node.sync();
            let mut seeds: Vec<_> = (0..=COUNT)
                .map(|_| {
                    node.post(room(8));
                    node.next().into_result().unwrap().data().unwrap()
                })
                .collect();
            seeds.sort();
            assert!(seeds.into_iter().eq(0..=COUNT));
            node.send_whole(node.message(8, 1));
            node.sync();
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.sync();
            (0..COUNT).for_each(|seed| node.send_whole(node.message(8, seed).data(seed)));
            node.endpoint.close(std::time::Duration::MAX).unwrap();
            let options = EndpointOptions::new(&node.queue).peers(node.endpoint.peers());
            node.endpoint =
                node.domain.endpoint(options.address(node.endpoint.address().clone())).unwrap();
            node.send_whole(node.message(8, COUNT).data(COUNT));
            node.expect_message(8, 1);
            node.sync();
        },
    );
}

fn a_refusal_is_reported(rig: &Rig) {
    rig.pair(
        |node| {
            let options = EndpointOptions::new(&node.queue).peers(node.endpoint.peers());
            let lonely = node.domain.endpoint(options.lane(&node.endpoint, 7)).unwrap();
            let attempt =
                || lonely.send(node.message(8, 0)).and_then(|()| node.next().into_result());
            let refusal = std::iter::repeat_with(attempt).find_map(Result::err).unwrap();
            assert!(refusal.to_string().contains("lane 7 is not open"), "{refusal}");
        },
        |_| {},
    );
}

fn a_receive_posted_on_a_quiet_link_sees_death(rig: &Rig) {
    rig.pair(
        |node| {
            node.expect_message(8, 0);
            // Long enough for a provider that probes its peers to have stopped.
            assert!(node.queue.next(Some(std::time::Duration::from_secs(2))).unwrap().is_none());
            node.post(room(8).from(node.peer));
            node.partner.kill();
            assert_peer_gone(&node.next());
        },
        |node| {
            node.send_whole(node.message(8, 0));
            hang();
        },
    );
}
