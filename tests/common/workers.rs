//! What holds for the workers of any domain.

use std::thread;

use selvedge::{Access, AccessFault, EndpointOptions, Error, Memory, Message, Receive, Rma};

use crate::common::{Node, QUEUE_SIZE};

const LEN: usize = 100_000;

/// Another worker of `first`'s domain, whose endpoint has the same peers.
pub fn beside(first: &Node) -> Node {
    let domain = first.domain.worker().unwrap();
    let queue = domain.completion_queue(QUEUE_SIZE).unwrap();
    let endpoint =
        domain.endpoint(EndpointOptions::new(&queue).peers(first.endpoint.peers())).unwrap();
    Node { domain, queue, endpoint }
}

pub fn share_peers_and_buffers(first: &Node, servers: [&Node; 2]) {
    let early = first.know(servers[0]);
    let second = beside(first);
    let late = second.know(servers[1]);
    assert_eq!(
        [second.know(servers[0]), first.endpoint.peers().peer_at(1).unwrap().unwrap()],
        [early, late]
    );
    thread::scope(|scope| {
        for (worker, lender, peer, server) in
            [(first, &second, late, servers[1]), (&second, first, early, servers[0])]
        {
            scope.spawn(move || {
                for round in 0..20 {
                    let mut buffer = lender.domain.alloc(LEN).unwrap();
                    buffer.fill(round);
                    server.endpoint.recv(Receive::pooled(LEN)).unwrap();
                    worker.endpoint.send(Message::new(buffer).to(peer)).unwrap();
                    worker.next().into_result().unwrap();
                    assert!(server.next().bytes() == [round; LEN]);
                }
            });
        }
    });
    second.endpoint.recv(Receive::pooled(1).from(late)).unwrap();
    first.endpoint.peers().remove(late).unwrap();
    assert!(matches!(second.next().error(), Some(Error::PeerGone { .. })));
    assert_eq!(
        second.endpoint.inject(Message::borrowed(b"").to(late)),
        Err(Error::UnknownPeer(late))
    );
    assert!(
        second.domain.endpoint(EndpointOptions::new(&first.queue)).is_err(),
        "it took another worker's queue"
    );
}

/// No worker makes a call.
pub fn share_regions(first: Node, client: &Node) {
    let register =
        |node: &Node| node.domain.register(Memory::new(LEN).unwrap(), Access::WRITE).unwrap();
    let early = register(&first);
    let second = beside(&first);
    let late = register(&second);
    let peers = [client.know(&first), client.know(&second)];
    let write = |peer, token: selvedge::Token, byte| {
        client.endpoint.write(Rma::new(vec![byte; LEN], token.at(0)).to(peer)).unwrap();
        client.next().error().cloned()
    };
    for (byte, (peer, region)) in
        (1u8..).zip(peers.into_iter().flat_map(|peer| [(peer, &early), (peer, &late)]))
    {
        assert_eq!((write(peer, region.token(), byte), region.load(LEN - 1)), (None, Ok(byte)));
    }
    let (token, memory) = (early.token(), early.deregister());
    assert!(
        peers.iter().all(|peer| write(*peer, token, 9) == Some(Error::Access(AccessFault::Key)))
    );
    assert_eq!(memory.load(0), Ok(3u8));
    drop(first);
    assert_eq!((write(peers[1], late.token(), 9), late.load(0)), (None, Ok(9u8)));
}
