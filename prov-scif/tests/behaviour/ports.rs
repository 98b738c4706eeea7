use libc::{EACCES, EINVAL};
use selvedge_scif::*;

use crate::rig::*;

#[test]
fn the_node_is_online_and_knows_its_driver() {
    let rig = Rig::new();
    assert!(rig.online().unwrap().contains(&rig.id()));
    let exists = |path| std::path::Path::new(path).exists();
    assert_eq!(rig.driver() == Some(Driver::Mpss3), exists("/dev/mic/scif"));
    assert_eq!(rig.is_mpss4(), exists("/dev/scif"));
    assert_eq!(Node::device().is_ok(), !rig.is_software());
}

#[test]
fn any_port_is_the_lowest_free_one() {
    let rig = Rig::new();
    let first = 1088 + u16::from(rig.is_mpss4());
    let [low, high] = [0; 2].map(|_| rig.bind(Port::ANY).unwrap());
    assert_eq!([low.address(), high.address()], [rig.at(first), rig.at(first + 1)]);
    drop(low);
    assert_eq!(rig.bind(Port::ANY).unwrap().address(), rig.at(first));
}

#[test]
fn a_held_port_is_refused_until_it_is_closed() {
    let rig = Rig::new();
    let holder = rig.bind(Port(65535)).unwrap();
    assert!(fails(rig.bind(Port(65535)), EINVAL).contains("another endpoint holds it"));
    drop(holder);
    rig.bind(Port(65535)).unwrap();
}

#[test]
fn low_ports_need_root() {
    let rig = Rig::new();
    assert_eq!(rig.bind(Port(80)).is_ok(), rustix::process::geteuid().is_root());
    let child = Child::fork(|| {
        become_ordinary();
        assert!(fails(rig.bind(Port(1023)), EACCES).contains("need root"));
        [1024, 1087].into_iter().for_each(|port| drop(rig.bind(Port(port)).unwrap()));
    });
    child.succeeds();
}

#[test]
fn a_connection_outlives_its_listener_and_holds_the_connectors_port() {
    let rig = Rig::new();
    let (connector, accepted) = rig.pair();
    assert_eq!(rig.bind(accepted.address().port).is_err(), rig.is_mpss4());
    connector.send_all(b"x").unwrap();
    assert_eq!(take(&accepted, 1), b"x");
    drop(accepted);
    await_hang_up(&connector);
    assert_eq!(rig.bind(connector.address().port).is_ok(), rig.is_mpss4());
}

#[test]
fn addresses_print_and_parse() {
    assert_eq!("1:2000".parse::<PortAddress>().unwrap().to_string(), "1:2000");
    for text in ["", "0", "0:68536", "a:1", "0:1:2"] {
        assert!(fails(text.parse::<PortAddress>(), EINVAL).contains("node:port"));
    }
}
