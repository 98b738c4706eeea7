//! Which links and endpoints a change of peer reaches.

use selvedge_core::{EndpointOptions, EndpointType, Error, Peek, Receive};
use selvedge_engine::Transport;

use crate::forger::{Kind, hello};
use crate::link::{Network, SLOW_LOOK_UP};

#[test]
fn probing_goes_on_when_one_of_a_peers_two_links_is_lost() {
    let network = Network::probing();
    let (domain, mut peer) = (network.domain(), network.host());
    let queue = domain.completion_queue(8).unwrap();
    let endpoint = domain.endpoint(EndpointOptions::new(&queue)).unwrap();
    let read = || (0..5).map(|_| queue.read(&mut Vec::new(), 8).unwrap()).sum::<usize>();
    let (_, address) = peer.bind(None).unwrap();
    let source = endpoint.peers().insert(&address).unwrap();
    endpoint.recv(Receive::new(vec![0; 8]).from(source)).unwrap();

    let (unanswered, _) = peer.links()[0];
    let own = peer.connect(None, endpoint.address()).unwrap();
    peer.put(own, hello(EndpointType::Rdm, &address, 1));
    assert_eq!((read(), peer.is_watched(unanswered), peer.is_watched(own)), (0, true, true));
    peer.unwatch(own);
    peer.close(unanswered);
    assert_eq!((read(), peer.is_watched(own)), (0, true));
}

#[test]
fn removing_a_peer_reaches_just_the_endpoints_that_share_its_vector() {
    let network = Network::new(false);
    let (domain, mut peer) = (network.domain(), network.host());
    let (queue, (_, address)) = (domain.completion_queue(8).unwrap(), peer.bind(None).unwrap());
    let [shared, other] = [0; 2].map(|_| domain.address_vector().unwrap());
    let open = |peers| domain.endpoint(EndpointOptions::new(&queue).peers(peers)).unwrap();
    let mut endpoints = Vec::from([&shared; 3].map(open));
    // The new one takes the place in the domain that the first has left.
    endpoints.remove(0);
    endpoints.push(open(&other));
    for (context, endpoint) in (0..).zip(&endpoints) {
        let source = endpoint.peers().insert(&address).unwrap();
        endpoint.recv(Receive::new(vec![0; 8]).from(source).context(context)).unwrap();
    }

    shared.remove(shared.insert(&address).unwrap()).unwrap();
    let mut ended = Vec::new();
    queue.read(&mut ended, 8).unwrap();
    assert!(ended.iter().all(|entry| matches!(entry.error(), Some(Error::PeerGone { .. }))));
    assert_eq!(ended.iter().map(|entry| entry.context()).collect::<Vec<_>>(), [0, 1]);
}

#[test]
fn a_senders_messages_keep_their_order_when_the_first_of_its_links_ends() {
    let network = Network::new(false);
    let (domain, mut peer) = (network.domain(), network.host());
    let queue = domain.completion_queue(8).unwrap();
    let endpoint = domain.endpoint(EndpointOptions::new(&queue)).unwrap();
    let read = || (0..5).for_each(|_| assert_eq!(queue.read(&mut Vec::new(), 8).unwrap(), 0));
    let (_, address) = peer.bind(None).unwrap();
    let source = endpoint.peers().insert(&address).unwrap();
    let links = [b"first", b"later"].map(|body| {
        let link = peer.connect(None, endpoint.address()).unwrap();
        peer.put(link, hello(EndpointType::Rdm, &address, 1));
        peer.put(link, Kind::Eager.frame(0, &[0, 0], body));
        read();
        link
    });
    // A miss has the messages indexed by their sender.
    assert!(endpoint.peek(Peek::new().tag(1).from(source)).unwrap().is_none());
    peer.close(links[0]);
    read();
    for expected in [b"first", b"later"] {
        endpoint.recv(Receive::pooled(8).from(source)).unwrap();
        assert_eq!(queue.next(None).unwrap().unwrap().bytes(), expected);
    }
}

#[test]
fn a_name_is_looked_up_while_the_domain_goes_on() {
    let (domain, slow) = (Network::default().domain(), "sim://slow".parse().unwrap());
    let (queue, events) = (domain.completion_queue(8).unwrap(), domain.event_queue().unwrap());
    let options = || EndpointOptions::new(&queue).endpoint_type(EndpointType::Msg);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            domain.address_vector().unwrap().insert(&slow).unwrap();
            domain.listen(Some(&slow), &events).unwrap();
            domain.endpoint(options().address(slow.clone())).unwrap().connect(&slow, &[]).unwrap();
        });
        for _ in 0..4 {
            SLOW_LOOK_UP.wait();
            assert_eq!(queue.read(&mut Vec::new(), 1), Ok(0));
            SLOW_LOOK_UP.wait();
        }
    });
}
