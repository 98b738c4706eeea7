//! A message of which only half has come, as a stream can leave it.

use std::io::{self, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use selvedge_core::*;
use selvedge_tcp::Tcp;

use crate::node::*;

/// Carries one connection to `server`. After `len` bytes it waits at `gate` twice.
fn valve(server: SocketAddr, len: usize, gate: Arc<Barrier>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let entrance = format!("tcp://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        let (near, far) = (listener.accept().unwrap().0, TcpStream::connect(server).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &far, &mut &near));
            io::copy(&mut (&near).take(len as u64), &mut &far).unwrap();
            (0..2).for_each(|_| _ = gate.wait());
            io::copy(&mut &near, &mut &far)
        })
    });
    entrance
}

#[test]
fn a_half_arrived_message_is_truncated_and_the_next_is_intact() {
    // The last is sent only once it has matched, so its receive must come first.
    for (len, room, is_posted_first) in
        [(20_000, 4, false), (20_000, 4, true), (1 << 20, 600_000, true)]
    {
        let ([server, client], gate) =
            ([0; 2].map(|_| Node::new(Tcp::new())), Arc::new(Barrier::new(2)));
        let peer = client.know(valve(server.place(), len / 2, gate.clone()));
        let post = || {
            let mut buffer = Buffer::from(vec![0xee; room + 8]);
            buffer.select(..room).unwrap();
            server.endpoint.recv(Receive::new(buffer)).unwrap();
        };
        is_posted_first.then(post);
        client.endpoint.send(Message::new(vec![1; len]).to(peer)).unwrap();
        gate.wait();
        assert!(server.queue.next(Some(Duration::from_millis(40))).unwrap().is_none());
        (!is_posted_first).then(post);
        client.endpoint.send(Message::new(&b"next"[..]).to(peer)).unwrap();
        gate.wait();

        let mut entry = server.next();
        assert_eq!(entry.error(), Some(&Error::truncated(len, room)));
        let mut buffer = entry.take_buffer().unwrap();
        buffer.select(..).unwrap();
        assert!(*buffer == [vec![1; room], vec![0xee; 8]].concat());
        assert_eq!(server.receive().bytes(), b"next");
    }
}
