//! Processes in containers, which see little of the host and of each other. These need root.

use std::fs;
use std::process::Command;

use selvedge::*;

use crate::process::{
    Node, Trial, await_ready, await_success, on_each_provider, part, say_ready, start,
};
use crate::why_not::{assert_reasons, impossible};

on_each_provider!(containers_talk_and_see_death, a_full_dev_shm_is_harmless);

/// Runs a command whose words hold no spaces.
pub fn run(line: &str) {
    let words: Vec<_> = line.split(' ').collect();
    assert!(Command::new(words[0]).args(&words[1..]).status().unwrap().success(), "{line}");
}

/// On shm they share a folder, on tcp a cable, and on scif the network namespace, which is where a
/// software node lives.
fn start_containers(trial: Trial) {
    let (folder, node) = (
        tempfile::tempdir().unwrap(),
        format!("SELVEDGE_SCIF_NAME=containers-{}", std::process::id()),
    );
    let (address, network) = match trial.provider {
        "shm" => (format!("shm://{}/server", folder.path().display()), &["--net"][..]),
        "tcp" => ("tcp://192.0.2.1:7000".to_owned(), &["--net"][..]),
        _ => ("scif://0:2000".to_owned(), &["env", &node][..]),
    };
    let container = |more: &[&'static str]| {
        [&["unshare", "--pid", "--ipc", "--fork", "--kill-child"], more, network].concat()
    };
    // The client keeps the host's /proc, to find the server's network.
    let mut server =
        start(&container(&["--mount-proc"]), trial.name(), &format!("{address} server"));
    await_ready(&mut server);
    let mut client =
        start(&container(&[]), trial.name(), &format!("{address} /proc/{}/ns/net", server.id()));
    await_ready(&mut client);
    client.kill().and_then(|()| client.wait()).unwrap();
    await_success(server);
}

/// The server makes both ends, and the client takes one from the server's `network`.
fn plug_in(network: Option<&str>) {
    run("ip link set lo up");
    match network {
        None => run("ip link add cable1 type veth peer name cable2"),
        Some(far) => run(&format!("nsenter --net={far} ip link set cable2 netns 1")),
    }
    let end = if network.is_none() { 1 } else { 2 };
    run(&format!("ip address add 192.0.2.{end}/24 dev cable{end}"));
    run(&format!("ip link set cable{end} up"));
}

fn containers_talk_and_see_death(trial: Trial) {
    const LENS: [usize; 3] = [8, 100_000, 8 << 20];
    let Some(part) = part() else { return start_containers(trial) };
    assert_eq!(std::process::id(), 1);
    let (address, role) = part.split_once(' ').unwrap();
    let (address, servers_network) =
        (address.parse().unwrap(), Some(role).filter(|role| *role != "server"));
    if trial.provider == "tcp" {
        plug_in(servers_network);
    }
    if servers_network.is_none() {
        let node = Node::open(trial.provider, Some(&address)).unwrap();
        say_ready();
        let mut peer = None;
        for _ in LENS {
            node.endpoint.recv(Receive::pooled(usize::MAX)).unwrap();
            let mut entry = node.next().into_result().unwrap();
            peer = peer.or_else(|| node.endpoint.peers().insert(entry.unknown_sender()?).ok());
            node.endpoint
                .send(Message::new(entry.take_buffer().unwrap()).to(peer).silent())
                .unwrap();
        }
        node.endpoint.recv(Receive::pooled(0).from(peer)).unwrap();
        assert!(matches!(node.next().error(), Some(Error::PeerGone { .. })));
    } else {
        let node = trial.node();
        let peer = node.endpoint.peers().insert(&address).unwrap();
        for bytes in LENS.map(|len| (0..len).map(|index| (index / 5) as u8).collect::<Vec<_>>()) {
            node.endpoint.send(Message::new(bytes.clone()).to(peer).silent()).unwrap();
            node.endpoint.recv(Receive::new(vec![0; bytes.len()])).unwrap();
            assert!(node.next().bytes() == bytes);
        }
        say_ready();
        node.next();
    }
}

pub fn a_full_dev_shm_is_harmless(trial: Trial) {
    if part().is_none() {
        let script = r#"mount -t tmpfs -o size=4k none /dev/shm && exec "$0" "$@""#;
        return await_success(start(
            &["unshare", "--mount", "sh", "-c", script],
            trial.name(),
            "full",
        ));
    }
    let overflow = fs::write("/dev/shm/filler", [1; 8192]).unwrap_err();
    assert_eq!(overflow.kind(), std::io::ErrorKind::StorageFull);
    let node = trial.node();
    for len in [8, 300_000] {
        node.pass(Buffer::zeroed(len)).unwrap();
        node.pass(node.domain.alloc(len).unwrap()).unwrap();
    }
}

#[test]
fn a_device_is_missing_or_down() {
    if part().is_none() {
        // With these folders hidden, a host that has an RDMA card looks like one that has none.
        let script =
            r#"mount -t tmpfs none /sys/class && mount -t tmpfs none /dev && exec "$0" "$@""#;
        let launcher = ["unshare", "--net", "--mount", "sh", "-c", script];
        return await_success(start(
            &launcher,
            "namespaces::a_device_is_missing_or_down",
            "seeker",
        ));
    }
    assert_reasons(&impossible(), &["verbs", "verbs-ud", "tcp"], "it found no device");
    assert_reasons(&Hints::new().domain("device"), &["scif"], "only software");

    run("ip link add cable type veth peer name other");
    run("ip address add 192.0.2.1/24 dev cable");
    let remote = Hints::new().capabilities(Capabilities::REMOTE_COMM);
    assert_reasons(&remote, &["tcp"], "the interface cable is down");
    run("ip link set cable up");
    assert_eq!(discover(&remote).best().unwrap().info.domain, "network");
    assert_eq!(discover(&remote.provider("tcp")).best().unwrap().info.domain, "cable");
}
