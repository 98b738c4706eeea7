//! What the provider adds to the conformance suite's promises.

use std::sync::Arc;
use std::time::{Duration, Instant};

use selvedge_core::{
    Access, AccessFault, CompletionQueue, Discovery, Domain, Endpoint, EndpointOptions, Error,
    Hints, Memory, Message, Provider, Receive, Rma,
};
use selvedge_scif::{Node, Port, Scif, SoftwareNode};

const WATCHDOG: Option<Duration> = Some(Duration::from_secs(120));

fn software(test: &str) -> SoftwareNode {
    SoftwareNode::new().name(format!("{test}-{}", std::process::id()))
}

fn domain(node: SoftwareNode) -> Arc<dyn Domain> {
    let provider: Arc<dyn Provider> = Arc::new(Scif::new().software(node));
    let found = Discovery::among(&[provider], &Hints::new().domain("software"));
    found.best().unwrap().open().unwrap()
}

fn open(node: SoftwareNode) -> (Arc<dyn Endpoint>, Arc<dyn CompletionQueue>) {
    open_in(&*domain(node))
}

fn open_in(domain: &dyn Domain) -> (Arc<dyn Endpoint>, Arc<dyn CompletionQueue>) {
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
    for (answer, cause) in [(&b"selvedge\x09"[..], "scif version 9, not 4"), (b"hi", "malformed")] {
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

#[test]
fn a_region_becomes_a_window_that_needs_no_progress_of_its_owner() {
    const LEN: usize = 1 << 20;
    let owner = domain(software("window"));
    owner.stop_progress().unwrap();
    let ((target, idle), (endpoint, queue)) = (open_in(&*owner), open(software("window")));
    let (peer, start) = (endpoint.peers().insert(target.address()).unwrap(), Instant::now());
    let region = owner.register(Memory::new(LEN).unwrap(), Access::all()).unwrap();
    let at = region.token().at(0);
    // Returns the outcome, and whether it took the owner's progress.
    let write = |byte: u8| {
        endpoint.write(Rma::new(vec![byte; LEN], at).to(peer)).unwrap();
        let mut was_helped = false;
        loop {
            assert!(Some(start.elapsed()) < WATCHDOG);
            if let Some(entry) = queue.next(Some(Duration::from_millis(20))).unwrap() {
                return (
                    entry.into_result().map(drop).map_err(|failure| failure.error),
                    was_helped,
                );
            }
            was_helped = idle.next(Some(Duration::from_millis(1))).unwrap().is_none();
        }
    };
    while write(1) != (Ok(()), false) {}
    endpoint.write(Rma::new(vec![2; LEN], at).to(peer)).unwrap();
    endpoint.read(Rma::new(vec![0; LEN], at).to(peer)).unwrap();
    for _ in 0..2 {
        assert!(queue.next(WATCHDOG).unwrap().unwrap().into_result().unwrap().bytes() == [2; LEN]);
    }
    let memory = region.deregister();
    assert_eq!(write(3).0, Err(Error::Access(AccessFault::Key)));
    assert_eq!([0, LEN - 1].map(|at| memory.load(at)), [Ok(2u8), Ok(2)]);
}
