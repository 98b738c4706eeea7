//! What a relay between two peers that share a key can see and do.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};

use selvedge_core::*;
use selvedge_tcp::Tcp;

use crate::node::*;

const SECRET: &[u8] = b"a secret that no relay may see. ";

fn keyed(kind: EndpointType) -> Node {
    Node::open(Tcp::new().key("right"), kind, None).unwrap().driven()
}

fn assert_hidden(bytes: &[u8]) {
    assert!(!bytes.windows(8).any(|window| window == &SECRET[..8]), "the relay saw the payload");
}

fn read(mut stream: &TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.set_read_timeout(Some(WATCHDOG)).and_then(|()| stream.read_exact(&mut bytes)).unwrap();
    bytes
}

fn record(stream: &TcpStream) -> Vec<u8> {
    let lead = read(stream, 2);
    let rest = read(stream, u16::from_le_bytes([lead[0], lead[1]]).into());
    [lead, rest].concat()
}

/// The relay's streams to the client and to the server, once it has passed their handshake on.
fn relay(client: &Node, server: &Node, first: Message) -> [TcpStream; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    client
        .endpoint
        .send(first.to(client.know(format!("tcp://{}", listener.local_addr().unwrap()))))
        .unwrap();
    let streams = [listener.accept().unwrap().0, TcpStream::connect(server.place()).unwrap()];
    for (from, len) in [(0, GREETING_LEN), (1, GREETING_LEN), (0, 48), (1, 49)] {
        (&streams[1 - from]).write_all(&read(&streams[from], len)).unwrap();
    }
    streams
}

#[test]
fn a_relay_sees_nothing_of_short_or_long_messages() {
    for repeats in [1, 30_000] {
        let (client, server, payload) =
            (keyed(EndpointType::Rdm), keyed(EndpointType::Rdm), SECRET.repeat(repeats));
        let streams = relay(&client, &server, Message::new(payload.clone()));
        let pass = |from: usize| {
            let (mut seen, mut room) = (Vec::new(), vec![0; 50_001]);
            while let Ok(len @ 1..) = (&streams[from]).read(&mut room) {
                seen.extend(&room[..len]);
                let _ = (&streams[1 - from]).write_all(&room[..len]);
            }
            seen
        };
        std::thread::scope(|scope| {
            let seen = [0, 1].map(|from| scope.spawn(move || pass(from)));
            let entry = server.receive();
            streams.iter().for_each(|stream| _ = stream.shutdown(std::net::Shutdown::Both));
            let seen = seen.map(|thread| thread.join().unwrap()).concat();
            assert!(entry.bytes() == payload && seen.len() > payload.len());
            assert_hidden(&seen);
        });
    }
}

#[test]
fn a_changed_replayed_or_reflected_record_ends_the_link() {
    type Forge = fn(Vec<u8>, Vec<u8>) -> Vec<u8>;
    let changed: Forge = |_, mut servers| {
        servers[2] ^= 1;
        servers
    };
    let forgeries: [Forge; 3] = [changed, |_, servers| servers.repeat(2), |clients, _| clients];
    for forge in forgeries {
        let (client, server) = (keyed(EndpointType::Rdm), keyed(EndpointType::Rdm));
        let message = Message::new(SECRET.repeat(30_000));
        let [mut to_client, mut to_server] = relay(&client, &server, message);
        let clients = record(&to_client);
        to_server.write_all(&clients).unwrap();
        to_client.write_all(&forge(clients, record(&to_server))).unwrap();
        assert_gone(client.next().error().unwrap(), "changed, replayed or reflected");
    }
}

struct Between(UdpSocket);

impl Between {
    fn new() -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.set_read_timeout(Some(WATCHDOG)).unwrap();
        Self(socket)
    }

    fn post(&self, from: &Node, data: u64) {
        let peer = from.know(format!("tcp://{}", self.0.local_addr().unwrap()));
        from.endpoint.send(Message::new(SECRET).to(peer).data(data).silent()).unwrap();
    }

    fn give(&self, datagram: &[u8], to: &Node) {
        self.0.send_to(datagram, to.place()).unwrap();
    }

    fn take(&self) -> (Vec<u8>, SocketAddr) {
        let mut room = [0; 9000];
        let (len, from) = self.0.recv_from(&mut room).unwrap();
        assert_hidden(&room[..len]);
        (room[..len].to_vec(), from)
    }

    /// Passes handshakes on. Returns the client's part of them, and last its next message, which is held back.
    fn until_message(&self, client: &Node, server: &Node) -> Vec<Vec<u8>> {
        let mut said = Vec::new();
        loop {
            let (datagram, from) = self.take();
            said.extend((from == client.place()).then(|| datagram.clone()));
            if datagram[0] == b'S' {
                return said;
            }
            self.give(&datagram, if from == client.place() { server } else { client });
        }
    }

    fn next_message(&self, client: &Node, server: &Node, data: u64) -> Vec<u8> {
        self.post(client, data);
        self.until_message(client, server).pop().unwrap()
    }
}

#[test]
fn a_changed_replayed_or_reflected_datagram_is_dropped() {
    let (client, server, between) =
        (keyed(EndpointType::Dgram), keyed(EndpointType::Dgram), Between::new());
    between.post(&client, 1);
    let recorded = between.until_message(&client, &server);
    let (first, second) = (recorded.last().unwrap(), between.next_message(&client, &server, 2));
    let third = between.next_message(&client, &server, 3);
    for place in 0..first.len() {
        let mut changed = first.clone();
        changed[place] ^= 1;
        between.give(&changed, &server);
    }
    [&second, first, &second]
        .into_iter()
        .chain(&recorded)
        .chain([&third])
        .for_each(|datagram| between.give(datagram, &server));
    assert_eq!([(); 3].map(|()| server.receive().data()), [Some(2), Some(1), Some(3)]);

    // Nor does a later server take the recording, or the client its own words.
    let successor = keyed(EndpointType::Dgram);
    for node in [&successor, &client] {
        recorded.iter().for_each(|datagram| between.give(datagram, node));
        keyed(EndpointType::Dgram).assert_reaches(node);
    }
}

#[test]
fn a_datagram_endpoint_does_not_answer_its_own_offer_through_a_mirror() {
    let (client, mirror) = (keyed(EndpointType::Dgram), Between::new());
    mirror.post(&client, 1);
    for _ in 0..3 {
        let (offer, _) = mirror.take();
        assert_eq!(offer[0], b'O');
        mirror.give(&offer, &client);
    }
    let node = keyed(EndpointType::Dgram);
    node.assert_reaches(&node.beside());
}

#[test]
fn datagrams_reach_a_server_that_has_restarted() {
    let (client, server) = (keyed(EndpointType::Dgram), keyed(EndpointType::Dgram));
    client.assert_reaches(&server);
    let address = server.endpoint.address().to_string();
    drop(server);
    let server = Node::open(Tcp::new().key("right"), EndpointType::Dgram, Some(&address)).unwrap();
    server.endpoint.recv(Receive::pooled(8)).unwrap();
    eventually(|| {
        client.send(&address, b"again").unwrap();
        server.queue.read(&mut Vec::new(), 1) == Ok(1)
    });
}
