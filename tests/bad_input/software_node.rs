//! What the two ends of a software connection share: the acceptor's answer, and their ledgers.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use proptest::prelude::*;
use proptest::sample::select;
use selvedge::scif::*;

use crate::mangle::{damage, garbage, seeded};
use crate::unix::{Place, Socket};
use crate::victim::fresh_name;

const LEDGER: u64 = 1 << 62;
const HEAD: usize = 72;
const SLOTS: usize = 16384 * 32;
const QUEUE: usize = 1024 * 40;
const PAGE: usize = 4096;

/// A connect that the test stands in the middle of, with the acceptor's answer in hand.
struct Meeting {
    connecting: Connecting,
    acceptor: Connection,
    sockets: [Socket; 2],
    version: Vec<u8>,
    spaces: Vec<OwnedFd>,
}

impl Meeting {
    fn new() -> Self {
        let (name, user) = (fresh_name(), rustix::process::geteuid().as_raw());
        let node = Node::from(SoftwareNode::new().name(&name).land_late(true));
        let place = |port| Place::of_software_node(user, &name, port);
        let (listener, door) =
            (node.bind(Port::ANY).unwrap().listen(1).unwrap(), place(Port(2000)).listen());
        let to = PortAddress { node: NodeId::HOST, port: Port(2000) };
        let connecting = node.bind(Port::ANY).unwrap().start_connect(to).unwrap();
        let sockets =
            [door.accept(), place(listener.address().port).dial(Some(&place(Port(2001))))];
        let acceptor = listener.accept().unwrap();
        let (version, spaces) = sockets[1].receive().unwrap();
        Self { connecting, acceptor, sockets, version, spaces }
    }
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn a_wrong_answer_to_a_connect_is_named(
        version in prop::option::of(any::<u8>()),
        fds in prop_oneof![prop::collection::vec(0..4usize, 2), prop::collection::vec(0..4usize, 0..8)],
    ) {
        let Meeting { connecting, sockets, version: own, mut spaces, .. } = Meeting::new();
        spaces.push(File::open("/").unwrap().into());
        spaces.push(rustix::fs::memfd_create("", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        let version = version.unwrap_or(own[0]);
        sockets[0].send(&[version], &Vec::from_iter(fds.iter().map(|fd| spaces[*fd].try_clone().unwrap())));
        let error = connecting.finish().err().map(|error| error.to_string());
        match (version == own[0], &fds[..]) {
            (true, [0, 1]) => prop_assert_eq!(error, None),
            // Real spaces in the wrong places can't be told from the right ones.
            (true, [0 | 1, 0 | 1]) => {}
            _ => prop_assert!(error.unwrap().contains("another version of the software node")),
        }
    }

    #[test]
    fn garbage_in_a_ledger_causes_no_panic_hang_or_great_copy(
        side in 0..2usize,
        (start, len) in select(&[(0, HEAD), (HEAD, SLOTS), (SLOTS, HEAD + QUEUE), (0, HEAD + SLOTS + QUEUE)]),
        garbage in prop::option::weighted(0.7, garbage()),
        damage in damage(),
    ) {
        let Meeting { connecting, acceptor, sockets, version, spaces } = Meeting::new();
        sockets[0].send(&version, &spaces);
        let (connection, spaces) = (connecting.finish().unwrap(), Vec::from_iter(spaces.into_iter().map(File::from)));
        let [near, far] = [&connection, &acceptor].map(|end| end.register(PAGE, Protection::all()).unwrap());
        let (there, how) = (far.token().at(0), Transfer::empty());
        connection.write_to(near.at(0), there, PAGE, how).unwrap();
        acceptor.vwrite_to(b"late", near.token().at(0), how).unwrap();

        let (at, mut used) = (LEDGER + start as u64, [0; 2 * HEAD]);
        spaces[side].read_exact_at(&mut used, at).unwrap();
        let bytes = garbage.map_or_else(|| damage.to(used), |garbage| garbage.bytes(len));
        spaces[side].write_all_at(&bytes, at).unwrap();

        // Each of these may fail, but a send may not wait for room that can never come.
        prop_assert!(connection.try_send(b"x") != Ok(0) || bytes.starts_with(&4095u32.to_ne_bytes()));
        let _ = connection.try_recv(&mut [0]);
        let _ = connection.poll(Ready::all(), Some(Duration::ZERO));
        let _ = connection.register(PAGE, Protection::all()).map(Window::unregister);
        let _ = connection.map(there, PAGE).map(|pages| pages.store(0, 1));
        let _ = (connection.vwrite_to(b"x", there, how), connection.vread_from(&mut [0], there, how));
        let _ = connection.read_from(near.at(0), there, PAGE, how);
        let _ = [Initiator::This, Initiator::Peer].map(|initiator| connection.fence(initiator));
        let _ = connection.signal(Initiator::This, Signal::remote(there, 1));
        drop((near, far, connection, acceptor));
        prop_assert!(spaces.iter().all(|space| space.metadata().unwrap().blocks() * 512 < 2 << 20));
    }
}
