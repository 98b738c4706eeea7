//! What is particular to verbs. These need a device, so `tests/system/run` runs them in its guest.
#![cfg(feature = "guest-tests")]

mod common;
#[path = "common/ordeal.rs"]
mod ordeal;
#[path = "common/workers.rs"]
mod workers;

use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use common::{Node, WATCHDOG};
use ordeal::{Side, endure};
use selvedge::*;

const LEN: usize = 100_000;

impl Node {
    fn on(provider: &str, device: &str) -> Self {
        Self::hinted(Hints::new().provider(provider).domain(device))
    }

    /// The next entry, while `other` makes progress too.
    fn next_with(&self, other: &Self) -> Completion {
        let step = |_| {
            other
                .queue
                .next(Some(Duration::ZERO))
                .and(self.queue.next(Some(Duration::from_millis(1))))
                .unwrap()
        };
        (0..60_000).find_map(step).expect("no entry came")
    }

    /// Whether `rxe0` sends nothing while this node waits through three looks at its links.
    fn is_still(&self) -> bool {
        let before = packets_sent();
        assert!(self.queue.next(Some(Duration::from_millis(1500))).unwrap().is_none());
        before == packets_sent()
    }

    /// A node on `rxe0` that has reached one on `rxe1`.
    fn linked(provider: &str) -> (Self, PeerId, Self) {
        Self::linked_on(provider, ["rxe0", "rxe1"])
    }

    fn linked_on(provider: &str, devices: [&str; 2]) -> (Self, PeerId, Self) {
        let [node, other] = devices.map(|device| Self::on(provider, device));
        let peer = node.know(&other);
        let message = Message::new(vec![1]).to(peer).level(CompletionLevel::Delivery);
        node.endpoint.send(message).unwrap();
        node.next_with(&other).into_result().unwrap();
        (node, peer, other)
    }
}

fn start(line: &str) -> Child {
    let mut words = line.split(' ');
    Command::new(words.next().unwrap()).args(words).spawn().unwrap()
}

fn run(line: &str) {
    assert!(start(line).wait().unwrap().success(), "{line}");
}

/// While it lives, nothing leaves `rxe1`.
struct Cut;

impl Cut {
    fn new() -> Self {
        Self::tc("add dev roce1 root netem loss 100%");
        Self
    }

    fn tc(words: &str) {
        run(&format!("tc qdisc {words}"));
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        Self::tc("del dev roce1 root");
    }
}

#[track_caller]
fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < WATCHDOG, "it never came about");
        thread::sleep(Duration::from_millis(1));
    }
}

#[track_caller]
fn cause_kind(entry: &Completion) -> CauseKind {
    match entry.error() {
        Some(Error::PeerGone { cause, .. }) => cause.kind(),
        other => panic!("the peer is not gone: {other:?}"),
    }
}

fn packets_sent() -> String {
    fs::read_to_string("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts").unwrap()
}

#[test]
fn an_address_that_nobody_holds_is_absent() {
    for provider in ["verbs", "verbs-ud"] {
        let node = Node::on(provider, "rxe0");
        let nobody = node.insert(&format!("{provider}://192.0.2.2:7001").parse().unwrap());
        node.endpoint.send(Message::new(vec![1]).to(nobody)).unwrap();
        assert_eq!(cause_kind(&node.next()), CauseKind::Absent, "{provider}");
    }
}

#[test]
fn a_receive_probes_its_peer_only_while_it_waits_and_notices_a_dead_host() {
    // The peer makes no call, and has no thread.
    let connected = Node::linked("verbs");
    let (node, peer, _) = &connected;

    node.endpoint.recv(Receive::pooled(1).from(*peer)).unwrap();
    assert!((0..10).any(|_| !node.is_still()), "it was never probed");
    assert!(node.endpoint.cancel(0).unwrap());
    assert_eq!(node.next().error(), Some(&Error::Cancelled));
    assert!((0..10).any(|_| node.is_still()), "the probes go on");

    let (pairs, _cut) = ([connected, Node::linked("verbs-ud")], Cut::new());
    for (node, peer, _) in &pairs {
        node.endpoint.recv(Receive::pooled(1).from(*peer)).unwrap();
    }
    for (node, ..) in &pairs {
        assert_eq!(cause_kind(&node.next()), CauseKind::Unreachable);
    }
}

#[test]
fn a_write_whose_answer_is_lost_lands_once_and_says_that_it_may_have() {
    let (initiator, peer, target) = Node::linked("verbs");
    let region = target.domain.register(Memory::new(LEN).unwrap(), Access::all()).unwrap();
    let rma = |byte| Rma::new(vec![byte; LEN], region.token().at(0)).to(peer);
    initiator.endpoint.write(rma(0)).unwrap();
    initiator.next_with(&target).into_result().unwrap();

    // A probe that was due already would end the link before the write's own pair gives up.
    eventually(|| initiator.is_still());
    let (cut, mut entries) = (Cut::new(), Vec::new());
    initiator.endpoint.write(rma(1)).unwrap();
    eventually(|| region.load(LEN - 1) == Ok(1u8));
    region.copy_in(LEN - 1, &[2]).unwrap();
    eventually(|| {
        entries.extend(initiator.read());
        initiator.endpoint.statistics().unwrap().retries > 0
    });
    drop(cut);
    let write = entries.pop().unwrap_or_else(|| initiator.next_with(&target));

    initiator.endpoint.read(rma(0)).unwrap();
    let read = initiator.next_with(&target).into_result().unwrap();
    assert_eq!(read.bytes()[LEN - 2..], [1, 2], "it landed again");
    assert_eq!(cause_kind(&write), CauseKind::Unreachable);
    assert!(matches!(write.error(), Some(Error::PeerGone { may_have_arrived: true, .. })));
}

#[test]
fn accesses_on_either_side_of_a_refused_one_succeed() {
    let (initiator, peer, target) = Node::linked("verbs");
    let register = || target.domain.register(Memory::new(2 * LEN).unwrap(), Access::all()).unwrap();
    let (region, stale) = (register(), register().token());
    let endpoint = &initiator.endpoint;
    for (byte, is_read) in [(1, false), (2, true)] {
        let rma = |token: Token, at| Rma::new(vec![byte; LEN], token.at(at as u64)).to(peer);
        let refused = rma(stale, 0).context(1);
        endpoint.write(rma(region.token(), 0)).unwrap();
        if is_read { endpoint.read(refused) } else { endpoint.write(refused) }.unwrap();
        endpoint.write(rma(region.token(), LEN)).unwrap();
        for entry in [0; 3].map(|_| initiator.next_with(&target)) {
            let fault = (entry.context() == 1).then_some(&Error::Access(AccessFault::Key));
            assert_eq!(entry.error(), fault);
        }
        assert_eq!([region.load(LEN - 1), region.load(2 * LEN - 1)], [Ok(byte), Ok(byte)]);
    }
}

#[test]
fn the_device_serves_rma_by_itself_also_after_a_stale_key() {
    let (initiator, target) = (Node::on("verbs", "rxe0"), Node::on("verbs", "rxe1"));
    target.domain.stop_progress().unwrap();
    let peer = initiator.know(&target);
    let register = || target.domain.register(Memory::new(LEN).unwrap(), Access::all()).unwrap();
    let (region, stale) = (register(), register().token());
    let rma = |token: Token, byte| Rma::new(vec![byte; LEN], token.at(0)).to(peer);
    for byte in 1..=2 {
        initiator.endpoint.write(rma(stale, 0)).unwrap();
        assert_eq!(initiator.next_with(&target).error(), Some(&Error::Access(AccessFault::Key)));
        initiator.endpoint.write(rma(region.token(), 0)).unwrap();
        initiator.next_with(&target).into_result().unwrap();

        // From here the target makes no call, and has no thread.
        initiator.endpoint.write(rma(region.token(), byte)).unwrap();
        initiator.next().into_result().unwrap();
        initiator.endpoint.read(rma(region.token(), 0)).unwrap();
        let read = initiator.next().into_result().unwrap();
        assert!(read.bytes() == [byte; LEN] && region.load(LEN - 1) == Ok(byte));
    }
    assert_eq!(initiator.endpoint.statistics().unwrap().retries, 2);
}

#[test]
fn a_large_message_is_read_while_its_sender_makes_no_call() {
    let (sender, receiver) = (Node::on("verbs", "rxe0"), Node::on("verbs", "rxe1"));
    let peer = sender.know(&receiver);
    let send =
        |buffer: Buffer| sender.endpoint.send(Message::new(buffer).to(peer).silent()).unwrap();
    // The first opens the queue pairs, which takes both sides.
    send(Buffer::zeroed(LEN));
    receiver.endpoint.recv(Receive::pooled(LEN)).unwrap();
    receiver.next_with(&sender).into_result().unwrap();
    for mut buffer in [Buffer::zeroed(LEN), sender.domain.alloc(LEN).unwrap()] {
        buffer.fill(7);
        send(buffer);
        receiver.endpoint.recv(Receive::pooled(LEN)).unwrap();
        assert!(receiver.next().bytes() == [7; LEN]);
    }
    let _ = sender.endpoint.close(Duration::ZERO);
}

#[test]
fn a_domains_workers_share_its_device() {
    for provider in ["verbs", "verbs-ud"] {
        let servers = [0; 2].map(|_| Node::on(provider, "rxe1").driven());
        workers::share_peers_and_buffers(&Node::on(provider, "rxe0"), servers.each_ref());
        workers::share_regions(Node::on(provider, "rxe0"), &servers[0]);
    }
}

/// The kernel's numbers for the registrations of `len` bytes. It never gives one out again soon.
fn registrations(len: usize) -> Vec<String> {
    let all = String::from_utf8(
        Command::new("rdma").args(["resource", "show", "mr"]).output().unwrap().stdout,
    )
    .unwrap();
    let number = |line: &str| Some(line.split_once("mrn ")?.1.split(' ').next()?.to_owned());
    all.lines().filter(|line| line.contains(&format!("mrlen {len} "))).filter_map(number).collect()
}

/// Sends `buffer`, and gets it back.
fn pass(buffer: Buffer, (node, peer, other): &(Node, PeerId, Node)) -> Buffer {
    other.endpoint.recv(Receive::pooled(buffer.len())).unwrap();
    node.endpoint.send(Message::new(buffer).to(*peer)).unwrap();
    let buffer = node.next().into_result().unwrap().take_buffer().unwrap();
    assert!(other.next().bytes() == &*buffer);
    buffer
}

fn linked_to_a_driven_peer() -> (Node, PeerId, Node) {
    let (node, peer, other) = Node::linked("verbs");
    other.endpoint.recv(Receive::pooled(1)).unwrap();
    other.next();
    (node, peer, other.driven())
}

#[test]
fn a_heap_buffer_is_registered_once_for_a_thousand_sends_and_dies_with_its_registration() {
    const LEN: usize = 33_333;
    let link = linked_to_a_driven_peer();
    let mut buffer = pass(Buffer::zeroed(LEN), &link);
    let first = registrations(LEN);
    assert_eq!(first.len(), 1);
    for round in 1..1000 {
        buffer.fill(round as u8);
        buffer = pass(buffer, &link);
    }
    assert_eq!(registrations(LEN), first);
    let bytes = buffer.into_vec();
    assert_eq!(registrations(LEN), [""; 0]);
    let buffer = pass(bytes.into(), &link);
    assert!(matches!(&registrations(LEN)[..], [second] if *second != first[0]));
    drop(buffer);
    assert_eq!(registrations(LEN), [""; 0]);
    let _outlives_its_domain = pass(Buffer::zeroed(LEN), &link);
    drop(link);
    assert_eq!(registrations(LEN), [""; 0]);
}

#[test]
fn cached_registrations_keep_to_a_quarter_of_the_locked_memory_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
    const LEN: usize = 400_444;
    let (before, mut held) = (getrlimit(Resource::Memlock), capabilities(None).unwrap());
    // First, since the kernel refuses a device that was opened with other rights.
    held.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, held).unwrap();
    setrlimit(Resource::Memlock, Rlimit { current: Some(8 << 20), ..before }).unwrap();
    let link = linked_to_a_driven_peer();
    let buffers: Vec<_> = (0..12).map(|byte| pass(vec![byte; LEN].into(), &link)).collect();
    let kept = registrations(LEN).len();
    let _sent_again: Vec<_> = buffers.into_iter().map(|buffer| pass(buffer, &link)).collect();
    setrlimit(Resource::Memlock, before).unwrap();
    // The peer's pool has some of the share too.
    assert!((2..=(2 << 20) / LEN).contains(&kept) && registrations(LEN).len() == kept, "{kept}");
}

fn auto_on(interfaces: &str) -> Node {
    let auto: Arc<dyn Provider> =
        Arc::new(Auto::new().providers("verbs,tcp").interfaces(interfaces));
    Node::of(Discovery::among(&[auto], &Hints::new()).open().unwrap(), common::QUEUE_SIZE)
}

#[test]
fn auto_prefers_verbs_and_its_device_serves_a_target_that_makes_no_call() {
    let (initiator, target) = (auto_on("rxe0"), auto_on("rxe1"));
    target.domain.stop_progress().unwrap();
    let (peer, region) = (
        initiator.know(&target),
        target.domain.register(Memory::new(LEN).unwrap(), Access::WRITE).unwrap(),
    );
    let write = |byte| {
        let mut buffer = initiator.domain.alloc(LEN).unwrap();
        buffer.fill(byte);
        initiator.endpoint.write(Rma::new(buffer, region.token().at(0)).to(peer)).unwrap();
    };
    // The first write by verbs opens the queue pairs, which takes both sides.
    let mut is_by_verbs = false;
    while !is_by_verbs {
        is_by_verbs = initiator
            .endpoint
            .path(Some(peer))
            .unwrap()
            .is_some_and(|path| path.provider() == Some("verbs"));
        write(1);
        initiator.next_with(&target).into_result().unwrap();
    }
    write(2);
    initiator.next().into_result().unwrap();
    assert_eq!(region.load(LEN - 1), Ok(2u8));
}

fn await_traffic_by(sides: &[Side; 2], provider: &str) {
    for side in sides {
        side.await_path(|path| path.provider() == Some(provider));
        side.await_messages(30);
    }
}

/// With no writes, since a device can't tell whether one that was cut short has landed.
#[test]
fn auto_fails_over_from_verbs_to_tcp_and_back() {
    let sides = Side::pair(["rxe0", "rxe1"].map(auto_on));
    let meddle = || {
        await_traffic_by(&sides, "verbs");
        let cut = Cut::new();
        await_traffic_by(&sides, "tcp");
        drop(cut);
        await_traffic_by(&sides, "verbs");
    };
    endure(&sides, 1, false, |_| (), meddle);
}

/// Names that start so sort last, and the tests run one at a time, since this takes the link away. Soft-RoCE makes no
/// connection after that, even if the link comes back.
#[test]
fn when_the_port_goes_down_operations_fail_or_fail_over_and_discovery_says_why() {
    let pairs = ["verbs", "verbs-ud"].map(|provider| {
        let (node, peer, other) = Node::linked(provider);
        node.endpoint.recv(Receive::pooled(1).from(peer)).unwrap();
        (node, other)
    });
    let on_auto = Side::pair(["rxe0", "rxe1"].map(auto_on));
    endure(
        &on_auto,
        2,
        false,
        |_| (),
        || {
            await_traffic_by(&on_auto, "verbs");
            run("ip link set roce0 down");
            await_traffic_by(&on_auto, "tcp");
        },
    );
    for (node, _) in &pairs {
        let entry = node.next();
        assert_eq!(cause_kind(&entry), CauseKind::Unreachable);
        let error = entry.error().unwrap().to_string();
        assert!(error.contains("the port here went down"), "{error}");
    }
    for provider in ["verbs", "verbs-ud"] {
        let reason = open(&Hints::new().provider(provider).domain("rxe0")).err().unwrap();
        assert!(reason.to_string().contains("the port of rxe0 is down"), "{reason}");
    }
}

#[test]
fn when_the_spare_device_loses_its_address_or_is_deleted_operations_fail() {
    run("ip link add spare mtu 9000 type veth peer name other");
    ["ip link set spare up", "ip link set other up", "rdma link add rxe2 type rxe netdev spare"]
        .into_iter()
        .for_each(run);
    let fails = |address: &str, upset: &str, cause: &str| {
        run(&format!("ip address add {address}/24 dev spare"));
        eventually(|| open(&Hints::new().provider("verbs").domain("rxe2")).is_ok());
        let pairs = ["verbs", "verbs-ud"].map(|provider| {
            let (node, peer, other) = Node::linked_on(provider, ["rxe2"; 2]);
            // It has the same device, and if it saw the fault first, its closing would be the cause.
            other.domain.stop_progress().unwrap();
            node.endpoint.recv(Receive::new(vec![0]).from(peer)).unwrap();
            (node, other)
        });
        let upset = start(upset);
        for (node, _) in &pairs {
            let mut entry = node.next();
            assert!(entry.error().unwrap().to_string().contains(cause), "{entry:?}");
            assert!(entry.take_buffer().is_some());
        }
        upset
    };
    assert!(
        fails("203.0.113.1", "ip address flush dev spare", "lost its IP address")
            .wait()
            .unwrap()
            .success()
    );
    // It returns only once this process has closed the device, which librdmacm never does.
    #[allow(clippy::zombie_processes)]
    let _deleting = fails("203.0.113.2", "rdma link delete rxe2", "the device here was removed");
}
