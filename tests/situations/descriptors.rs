//! Too few fds, in this process or in flight, for an ordinary user.

use std::collections::HashSet;
use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{iter, thread};

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, getrlimit};
use selvedge::*;

use crate::process::{Node, Trial, alone, await_success, on_each_provider, part, start};
use crate::restrictions::{become_ordinary, limit};

on_each_provider! {
    hundreds_of_peers_reach_a_server_with_64_fds,
    running_out_at_any_step_is_retried_or_named,
    too_many_in_flight_is_retried,
}

/// How long a shortage lasts: several of the providers' pauses between tries.
const SHORTAGE: Option<Duration> = Some(Duration::from_millis(30));

fn take_all_fds() -> Vec<File> {
    iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Each peer leaves once its message is delivered, which lets another in.
fn hundreds_of_peers_reach_a_server_with_64_fds(trial: Trial) {
    const PEERS: u64 = 300;
    let Some(part) = part() else { return await_success(start(&[], trial.name(), "server")) };
    become_ordinary();
    let node = trial.node().driven();
    let Ok(server) = part.parse::<Address>() else {
        let clients = start(&[], trial.name(), node.endpoint.address().as_str());
        limit(Resource::Nofile, 64);
        let receive = move |_| {
            node.endpoint.recv(Receive::new(vec![0; 8])).unwrap();
            node.next().into_result().unwrap().data().unwrap()
        };
        let numbers = thread::spawn(move || (0..PEERS).map(&receive).collect::<HashSet<_>>());
        await_success(clients);
        return assert_eq!(numbers.join().unwrap(), (0..PEERS).collect());
    };
    limit(Resource::Nofile, getrlimit(Resource::Nofile).maximum.unwrap());
    let peer = node.endpoint.peers().insert(&server).unwrap();
    let call = |number| {
        let options = EndpointOptions::new(&node.queue).peers(node.endpoint.peers());
        let endpoint = node.domain.endpoint(options).unwrap();
        let message = Message::new(vec![0; 8]).to(peer).data(number).context(number);
        endpoint.send(message.level(CompletionLevel::Delivery)).unwrap();
        Some(endpoint)
    };
    let mut endpoints: Vec<_> = (0..PEERS).map(call).collect();
    for _ in 0..PEERS {
        endpoints[node.next().into_result().unwrap().context() as usize] = None;
    }
}

fn running_out_at_any_step_is_retried_or_named(trial: Trial) {
    alone(trial.name(), || {
        become_ordinary();
        limit(Resource::Nofile, 64);
        for spare in 0..10 {
            let (server, client) = (trial.node().driven(), trial.node());
            server.endpoint.recv(Receive::new(vec![0; 4])).unwrap();
            let message = Message::new(&b"kept"[..]).to(client.know(&server));
            let mut taken = take_all_fds();
            taken.truncate(taken.len() - spare);
            let early =
                client.endpoint.send(message).map(|()| client.queue.next(SHORTAGE).unwrap());
            drop(taken);
            if let Err(refused) =
                early.and_then(|entry| entry.unwrap_or_else(|| client.next()).into_result())
            {
                assert!(refused.to_string().contains("RLIMIT_NOFILE is 64"), "{refused}");
                let payload = refused.buffer.expect("the buffer was kept");
                client.endpoint.send(Message::new(payload).to(client.know(&server))).unwrap();
                client.next().into_result().unwrap();
            }
            assert_eq!(server.next().bytes(), b"kept");
        }
    });
}

/// The kernel counts a user's fds in flight, in all its processes, against `RLIMIT_NOFILE`.
fn too_many_in_flight_is_retried(trial: Trial) {
    alone(trial.name(), || {
        become_ordinary();
        limit(Resource::Nofile, 64);
        let (server, client) = (trial.node().driven(), trial.node());
        let (unread, file) = (UnixStream::pair().unwrap(), File::open("/dev/null").unwrap());
        let fds = [file.as_fd(); 100];
        let pass = |_| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
            sendmsg(&unread.0, &[IoSlice::new(&[0])], &mut control, SendFlags::empty()).err()
        };
        assert_eq!((0..2).find_map(pass), Some(Errno::TOOMANYREFS));

        server.endpoint.recv(Receive::new(vec![0; 4])).unwrap();
        client.endpoint.send(Message::new(&b"kept"[..]).to(client.know(&server))).unwrap();
        let early = client.queue.next(SHORTAGE).unwrap();
        drop(unread);
        early.unwrap_or_else(|| client.next()).into_result().unwrap();
        assert_eq!(server.next().bytes(), b"kept");
    });
}

/// On shm a small send needs nothing of its receiver, so the sender can be gone before it is met.
#[test]
fn a_departed_peers_message_waits_for_fds() {
    alone("descriptors::a_departed_peers_message_waits_for_fds", || {
        let (server, client) = (Node::new(), Node::new());
        client.endpoint.inject(Message::borrowed(b"kept").to(client.know(&server))).unwrap();
        drop(client);
        server.endpoint.recv(Receive::new(vec![0; 4])).unwrap();
        limit(Resource::Nofile, 64);
        let mut taken = take_all_fds();
        // Each fd that is freed lets the handshake take one more step.
        let entry = loop {
            match server.queue.next(SHORTAGE).unwrap() {
                Some(entry) => break entry,
                None => drop(taken.pop().expect("the message was lost")),
            }
        };
        assert_eq!(entry.bytes(), b"kept");
    });
}
