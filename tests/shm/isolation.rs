//! Containers and other users. These need root.

mod users;

use selvedge::*;

use crate::process::{Node, await_ready, await_success, part, say_ready, start};

const CONTAINER: &[&str] = &["unshare", "--pid", "--ipc", "--net", "--fork", "--kill-child"];

#[test]
fn containers_that_share_a_folder_talk_and_see_death() {
    const TEST: &str = "isolation::containers_that_share_a_folder_talk_and_see_death";
    const LENS: [usize; 3] = [8, 100_000, 8 << 20];
    let Some(part) = part() else {
        let folder = tempfile::tempdir().unwrap();
        let address = format!("shm://{}/server", folder.path().display());
        let mut server = start(CONTAINER, TEST, &format!("server {address}"));
        await_ready(&mut server);
        let mut client = start(CONTAINER, TEST, &format!("client {address}"));
        await_ready(&mut client);
        client.kill().and_then(|()| client.wait()).unwrap();
        return await_success(server);
    };
    assert_eq!(std::process::id(), 1);
    let (role, address) =
        part.split_once(' ').map(|(role, address)| (role, address.parse().unwrap())).unwrap();
    if role == "server" {
        let node = Node::bind(Some(&address)).unwrap();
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
        let node = Node::new();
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
