//! What the provider adds to the conformance suite's promises.

use std::sync::Arc;
use std::time::Duration;

use selvedge_core::{
    CompletionQueue, Discovery, Endpoint, EndpointOptions, Error, Hints, Message, Provider, Receive,
};
use selvedge_scif::{Node, Port, Scif, SoftwareNode};

const WATCHDOG: Option<Duration> = Some(Duration::from_secs(120));

fn software(test: &str) -> SoftwareNode {
    SoftwareNode::new().name(format!("{test}-{}", std::process::id()))
}

fn open(node: SoftwareNode) -> (Arc<dyn Endpoint>, Arc<dyn CompletionQueue>) {
    let provider: Arc<dyn Provider> = Arc::new(Scif::new().software(node));
    let found = Discovery::among(&[provider], &Hints::new().domain("software"));
    let domain = found.best().unwrap().open().unwrap();
    let queue = domain.completion_queue(8).unwrap();
    (domain.endpoint(EndpointOptions::new(&queue)).unwrap(), queue)
}

#[test]
fn the_software_node_is_the_default_only_with_no_device() {
    let has_device = Node::open().map_or(true, |node| node.driver().is_some());
    let offers = Scif::new().offers().unwrap();
    assert_eq!(offers[0].domain, if has_device { "device" } else { "software" });
    assert_eq!(offers.last().unwrap().domain, "software");
}

#[test]
fn a_busy_peer_outlasts_the_connect_time_out() {
    let node = software("busy").connect_timeout(Duration::from_millis(20));
    let ((sender, sent), (busy, received)) = (open(node.clone()), open(node));
    let peer = sender.peers().insert(busy.address()).unwrap();
    sender.send(Message::new(vec![7]).to(peer)).unwrap();
    assert!(sent.next(Some(Duration::from_millis(200))).unwrap().is_none());
    let _drives_the_sender = sent.wait_fd().unwrap();
    busy.recv(Receive::pooled(1)).unwrap();
    assert_eq!(received.next(WATCHDOG).unwrap().unwrap().bytes(), [7]);
}

#[test]
fn another_version_and_a_stranger_are_named() {
    let (endpoint, queue) = open(software("version"));
    let _drives_it = queue.wait_fd().unwrap();
    let listener = Node::from(software("version")).bind(Port::ANY).unwrap().listen(1).unwrap();
    let peer = endpoint.peers().insert(&format!("scif://{}", listener.address()).parse().unwrap());
    for (answer, cause) in [(&b"selvedge\x09"[..], "scif version 9, not 3"), (b"hi", "malformed")] {
        endpoint.send(Message::new(vec![7]).to(peer.clone().unwrap())).unwrap();
        let connection = listener.accept().unwrap();
        connection.send_all(answer).unwrap();
        let error = queue.next(WATCHDOG).unwrap().unwrap().into_result().unwrap_err().error;
        assert!(
            matches!(error, Error::PeerGone { .. }) && error.to_string().contains(cause),
            "{error}"
        );
    }
}
