//! Listening, connecting, accepting, rejecting and shutting down.

use std::sync::Arc;

use selvedge::{
    CompletionQueue, ConnectRequest, Domain, Endpoint, EndpointOptions, Error, EventKind,
    EventQueue, Message,
};

use crate::node::{assert_holds, assert_peer_gone, next, next_event, parse_address, pattern, room};
use crate::rig::{Rig, hang};
use crate::watcher::Watcher;

cases! {
    set_up_goes_on_asleep_with_private_data / triggered: CONNECTED;
    a_rejection_carries_data_and_ends_posts: CONNECTED;
    an_absent_listener_is_an_event: CONNECTED;
    misuse_is_refused: CONNECTED;
    shutdown_follows_the_messages: CONNECTED;
    death_is_a_shutdown: CONNECTED;
    a_listener_serves_many: CONNECTED;
}

struct Side {
    domain: Arc<dyn Domain>,
    queue: Arc<dyn CompletionQueue>,
    events: Arc<dyn EventQueue>,
}

impl Side {
    fn new(rig: &Rig) -> Self {
        let domain = rig.open();
        Self {
            queue: domain.completion_queue(1024).unwrap(),
            events: domain.event_queue().unwrap(),
            domain,
        }
    }

    fn endpoint(&self, context: u64) -> Arc<dyn Endpoint> {
        self.domain
            .endpoint(EndpointOptions::new(&self.queue).events(&self.events).context(context))
            .unwrap()
    }

    fn request(&self) -> ConnectRequest {
        loop {
            if let EventKind::ConnectRequest(request) = next_event(&self.events) {
                return request;
            }
        }
    }

    fn wake(&self, watcher: &Watcher) -> selvedge::Event {
        watcher.sleep();
        let event = self.events.read().unwrap().expect("an empty wake-up");
        watcher.assert_quiet();
        event
    }
}

fn set_up_goes_on_asleep_with_private_data(rig: &Rig) {
    let (side, len) = (Side::new(rig), rig.info().limits.max_private_data);
    let (watcher, endpoint) = (Watcher::new(&*side.events, rig.trigger()), side.endpoint(7));
    endpoint.recv(room(8)).unwrap();
    let exchange = |theirs: &[u8]| {
        let event = side.wake(&watcher);
        assert!(
            event.context == 7
                && matches!(event.kind, EventKind::Connected { private_data, .. } if private_data == theirs)
        );
        (0..2).for_each(|_| assert_holds(&next(&side.queue), 8, 1));
    };
    rig.bare_pair(
        |partner| {
            let listener = side.domain.listen(None, &side.events).unwrap();
            partner.tell(listener.address().as_str().as_bytes());
            let EventKind::ConnectRequest(request) = side.wake(&watcher).kind else {
                panic!("no request")
            };
            assert_eq!(
                (request.private_data(), request.listener()),
                (&pattern(len, 1)[..], listener.address())
            );
            endpoint.accept(request, &pattern(len, 2)).unwrap();
            endpoint.send(Message::new(pattern(8, 1))).unwrap();
            exchange(&[]);
            partner.sync();
        },
        |partner| {
            endpoint.connect(&parse_address(&partner.hear()), &pattern(len, 1)).unwrap();
            endpoint.send(Message::new(pattern(8, 1))).unwrap();
            exchange(&pattern(len, 2));
            partner.sync();
        },
    );
}

fn a_rejection_carries_data_and_ends_posts(rig: &Rig) {
    let side = Side::new(rig);
    rig.bare_pair(
        |partner| {
            let listener = side.domain.listen(None, &side.events).unwrap();
            partner.tell(listener.address().as_str().as_bytes());
            side.request().reject(b"busy").unwrap();
            drop(side.request());
            partner.sync_driving(&side.domain);
        },
        |partner| {
            let address = parse_address(&partner.hear());
            for expected in [&b"busy"[..], b""] {
                let endpoint = side.endpoint(0);
                endpoint.recv(room(8)).unwrap();
                endpoint.connect(&address, &[]).unwrap();
                assert!(matches!(next_event(&side.events), EventKind::Rejected { private_data, .. } if private_data == expected));
                assert_peer_gone(&next(&side.queue));
                assert!(side.events.read().unwrap().is_none());
            }
            partner.sync();
        },
    );
}

fn an_absent_listener_is_an_event(rig: &Rig) {
    let side = Side::new(rig);
    let listener = side.domain.listen(None, &side.events).unwrap();
    let (address, endpoint) = (listener.address().clone(), side.endpoint(0));
    assert_eq!(
        side.domain.listen(Some(&address), &side.events).err(),
        Some(Error::AddressInUse(address.clone()))
    );
    drop(listener);
    endpoint.connect(&address, &[]).unwrap();
    assert!(matches!(next_event(&side.events), EventKind::ConnectFailed(Error::PeerGone { .. })));
}

fn misuse_is_refused(rig: &Rig) {
    let side = Side::new(rig);
    let (listener, endpoint) = (side.domain.listen(None, &side.events).unwrap(), side.endpoint(0));
    assert_eq!(endpoint.send(Message::new(vec![1])).unwrap_err().error, Error::NotConnected);
    assert_eq!(endpoint.shutdown(), Err(Error::NotConnected));
    let long = vec![0; rig.info().limits.max_private_data + 1];
    assert!(matches!(endpoint.connect(listener.address(), &long), Err(Error::TooLarge { .. })));
    endpoint.connect(listener.address(), &[]).unwrap();
    assert!(matches!(endpoint.connect(listener.address(), &[]), Err(Error::Invalid(_))));
    assert!(matches!(endpoint.accept(side.request(), &[]), Err(Error::Invalid(_))));
    assert!(matches!(next_event(&side.events), EventKind::Rejected { .. }));
}

fn shutdown_follows_the_messages(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(room(8).tag(1));
            node.sync();
            assert!(matches!(next_event(&node.events), EventKind::Shutdown(_)));
            assert_peer_gone(&node.next());
            node.expect_message(8, 0);
            for refused in [node.endpoint.recv(room(8)), node.endpoint.send(node.message(8, 0))] {
                assert!(matches!(refused.unwrap_err().error, Error::PeerGone { .. }));
            }
        },
        |node| {
            node.sync();
            node.send_whole(node.message(8, 0));
            node.post(room(8));
            node.endpoint.shutdown().unwrap();
            assert_eq!(node.next().error(), Some(&Error::Cancelled));
            assert_eq!(node.endpoint.shutdown(), Ok(()));
            assert!(node.events.read().unwrap().is_none());
        },
    );
}

fn death_is_a_shutdown(rig: &Rig) {
    rig.pair(
        |node| {
            node.post(room(8));
            node.send(node.message(node.large(), 0));
            node.partner.kill();
            assert!(matches!(
                next_event(&node.events),
                EventKind::Shutdown(Error::PeerGone { .. })
            ));
            node.sorted(2).iter().for_each(assert_peer_gone);
        },
        |_| hang(),
    );
}

fn a_listener_serves_many(rig: &Rig) {
    const CLIENTS: u8 = 40;
    let side = Side::new(rig);
    rig.bare_pair(
        |partner| {
            let listener = side.domain.listen(None, &side.events).unwrap();
            partner.tell(listener.address().as_str().as_bytes());
            let serve = |_| {
                let (request, endpoint) = (side.request(), side.endpoint(0));
                let number = request.private_data().to_vec();
                endpoint.accept(request, &[]).unwrap();
                endpoint.inject(Message::borrowed(&number)).unwrap();
                endpoint
            };
            let _endpoints: Vec<_> = (0..CLIENTS).map(serve).collect();
            partner.sync_driving(&side.domain);
        },
        |partner| {
            let address = parse_address(&partner.hear());
            let connect = |number: u8| {
                let endpoint = side.endpoint(0);
                endpoint.recv(room(1).context(number.into())).unwrap();
                endpoint.connect(&address, &[number]).unwrap();
                endpoint
            };
            let _endpoints: Vec<_> = (0..CLIENTS).map(connect).collect();
            (0..CLIENTS)
                .map(|_| next(&side.queue))
                .for_each(|entry| assert_eq!(entry.bytes(), [entry.context() as u8]));
            partner.sync();
        },
    );
}
