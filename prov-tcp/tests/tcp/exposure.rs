//! Where an endpoint may listen.

use std::net::TcpListener;

use selvedge_core::*;
use selvedge_tcp::Tcp;

use crate::node::*;

#[test]
fn listening_beyond_loopback_takes_a_key_or_a_choice() {
    for kind in [EndpointType::Rdm, EndpointType::Dgram] {
        for address in ["tcp://0.0.0.0:0", "tcp://[::]:0", "tcp://192.0.2.1:7000"] {
            let error = Node::open(Tcp::new(), kind, Some(address)).err().unwrap().to_string();
            assert!(error.contains("set SELVEDGE_TCP_KEY"), "{error}");
        }
        // No host has this address, so nothing is opened to the network.
        for provider in [Tcp::new().key("right"), Tcp::new().insecure()] {
            let error = Node::open(provider, kind, Some("tcp://192.0.2.1:7000")).err().unwrap();
            assert!(error.to_string().contains("no interface here"), "{error}");
        }
    }
}

#[test]
fn fresh_ports_come_from_the_range_until_it_is_used_up() {
    // Below the kernel's own range, and on an address that no other test uses.
    let open = || {
        Node::open(Tcp::new().ports(21_000..=21_003), EndpointType::Rdm, Some("tcp://127.0.21.1:0"))
    };
    let _taken = TcpListener::bind("127.0.21.1:21002").unwrap();
    let nodes = [(); 3].map(|()| open().unwrap());
    let mut ports = nodes.each_ref().map(|node| node.place().port());
    ports.sort();
    assert_eq!(ports, [21_000, 21_001, 21_003]);
    assert!(open().err().unwrap().to_string().contains("from 21000 to 21003 (SELVEDGE_TCP_PORTS)"));
}
