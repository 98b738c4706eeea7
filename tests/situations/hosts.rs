//! Two hosts, which are network namespaces, with two cables between them. A thread can move to either. These need root.

use std::fs::File;
use std::os::fd::AsFd;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::namespaces::run;
use crate::process::{await_success, part, start};

/// Each is named by its address on the first cable.
pub const EAST: &str = "192.0.2.1";
pub const WEST: &str = "192.0.2.2";
pub const CABLES: [&str; 2] = ["cable", "spare"];
pub const SUBNETS: [&str; 2] = ["192.0.2", "203.0.113"];

/// Runs `body` in a process of its own, which has no other network. `test` is the test's path.
pub fn on_two_hosts(test: &str, body: impl FnOnce()) {
    if part().is_none() {
        let script = r#"mount -t tmpfs none /run && exec "$0" "$@""#;
        return await_success(start(
            &["unshare", "--net", "--mount", "sh", "-c", script],
            test,
            "hosts",
        ));
    }
    for host in [EAST, WEST] {
        run(&format!("ip netns add {host}"));
        run(&format!("ip -n {host} link set lo up"));
    }
    for (cable, subnet) in CABLES.into_iter().zip(SUBNETS) {
        run(&format!("ip link add {cable} netns {EAST} type veth peer name {cable} netns {WEST}"));
        for (host, number) in [(EAST, 1), (WEST, 2)] {
            run(&format!("ip -n {host} address add {subnet}.{number}/24 dev {cable}"));
            run(&format!("ip -n {host} link set {cable} up"));
        }
    }
    body();
}

/// Moves this thread, and the threads and sockets that it makes from now on.
pub fn move_to(host: &str) {
    let network = File::open(format!("/run/netns/{host}")).unwrap();
    move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}
