//! Connections that break while both ends live.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use selvedge_core::*;
use selvedge_tcp::Tcp;
use socket2::SockRef;

use crate::node::*;

/// Carries connections to `server`, each until it has passed so many bytes towards the server or back. It ends every
/// other one with a reset, and the rest as if a peer had closed. Returns its address, and a count of those ends.
fn relay(
    server: SocketAddr,
    limits: impl IntoIterator<Item = [u64; 2]> + Send + 'static,
) -> (String, Arc<AtomicUsize>) {
    let (listener, breaks) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(AtomicUsize::new(0)));
    let made = (format!("tcp://{}", listener.local_addr().unwrap()), breaks.clone());
    thread::spawn(move || {
        for (limits, resets) in limits.into_iter().zip([true, false].into_iter().cycle()) {
            let ends = [listener.accept()?.0, TcpStream::connect(server)?];
            for end in &ends {
                end.set_nodelay(true)?;
                SockRef::from(end).set_linger(resets.then_some(Duration::ZERO))?;
            }
            let carry = |from: usize| {
                let _ = io::copy(&mut (&ends[from]).take(limits[from]), &mut &ends[1 - from]);
                ends.iter().for_each(|end| {
                    drop(end.shutdown(if resets { Shutdown::Read } else { Shutdown::Both }))
                });
            };
            thread::scope(|scope| (scope.spawn(|| carry(0)), carry(1)).1);
            breaks.fetch_add(1, SeqCst);
        }
        io::Result::Ok(())
    });
    made
}

fn seeded_limits() -> impl Iterator<Item = [u64; 2]> {
    let mut roll = dice(5);
    // Some are cut in their handshake.
    let later = std::iter::repeat_with(move || {
        [0; 2].map(|_| roll() % [200, 400_000, 400_000][roll() as usize % 3])
    });
    [[300_000; 2]].into_iter().chain(later)
}

fn letter(number: u64) -> Vec<u8> {
    let len = [8, 1000, 20_000, 8, 1000, 8, 1000, 150_000][number as usize % 8];
    (0..len).map(|at: u64| (at / 7 + number) as u8).collect()
}

/// Sends `count` messages while it takes as many, and then writes, reads and adds to the peer's region.
fn trade(node: &Node, peer: Option<PeerId>, token: Token, count: u64) {
    let wait =
        |entries| (0..entries).map(|_| node.next().into_result().unwrap()).collect::<Vec<_>>();
    for first in (0..count).step_by(8) {
        for number in first..first + 8 {
            node.endpoint.recv(Receive::new(vec![0; 150_000]).context(number)).unwrap();
            node.endpoint.send(Message::new(letter(number)).to(peer).context(number)).unwrap();
        }
        node.endpoint
            .write(Rma::new(letter(first + 7), token.at(8)).to(peer).context(first + 7))
            .unwrap();
        node.endpoint
            .read(Rma::new(vec![0; 150_000], token.at(8)).to(peer).context(first + 7).fence())
            .unwrap();
        node.endpoint
            .atomic(Atomic::new(AtomicOp::Sum, &[1u64], token.at(0)).to(peer).silent())
            .unwrap();
        for entry in wait(18) {
            assert!(
                entry.bytes() == letter(entry.context()),
                "{:?} {}",
                entry.kind(),
                entry.context()
            );
        }
    }
    node.endpoint.read(Rma::new(vec![0; 8], token.at(0)).to(peer).fence()).unwrap();
    assert_eq!(wait(1)[0].bytes(), (count / 8).to_ne_bytes(), "an atomic was lost or doubled");
}

fn trade_both_ways(nodes: [(&Node, Option<PeerId>); 2], count: u64) {
    let regions = nodes.map(|(node, _)| {
        node.domain.register(Memory::new(150_008).unwrap(), Access::all()).unwrap()
    });
    thread::scope(|scope| {
        for ((node, peer), region) in nodes.into_iter().zip(regions.iter().rev()) {
            scope.spawn(move || trade(node, peer, region.token(), count));
        }
    });
}

fn trade_through_a_relay() {
    let [server, client] = [0; 2].map(|_| Node::new(Tcp::new()));
    let (entrance, breaks) = relay(server.place(), seeded_limits());
    client.send(&entrance, b"hello").unwrap();
    let back = server.endpoint.insert_sender(&server.receive()).unwrap();
    trade_both_ways([(&client, Some(client.know(entrance))), (&server, back)], 200);
    assert!(breaks.load(SeqCst) > 20);
}

#[test]
fn nothing_is_lost_or_doubled_when_a_relay_breaks_connections() {
    trade_through_a_relay();
}

/// As gVisor does. It holds for this thread and those that it starts.
fn refuse_to_count_unsent_bytes() {
    let op = |code: u32, k: u32, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let (load, skip_unless, answer) =
        (libc::BPF_LD | libc::BPF_ABS, libc::BPF_JMP | libc::BPF_JEQ, libc::BPF_RET);
    let mut filter = [
        op(load, 0, 0, 0),
        op(skip_unless, libc::SYS_ioctl as u32, 0, 3),
        op(load, 24, 0, 0),
        op(skip_unless, libc::SIOCOUTQNSD as u32, 0, 1),
        op(answer, libc::SECCOMP_RET_ERRNO | libc::ENOTTY as u32, 0, 0),
        op(answer, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, and the last one touches no memory since it is refused.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        libc::ioctl(-1, libc::SIOCOUTQNSD as _, 0);
    }
    assert_eq!(io::Error::last_os_error().raw_os_error(), Some(libc::ENOTTY));
}

#[test]
fn that_holds_where_the_kernel_does_not_count_unsent_bytes() {
    thread::spawn(|| (refuse_to_count_unsent_bytes(), trade_through_a_relay())).join().unwrap();
}

#[test]
fn a_connected_endpoint_stays_connected() {
    let [server, client] =
        [0; 2].map(|_| Node::open(Tcp::new(), EndpointType::Msg, None).unwrap().driven());
    let events = server.domain.event_queue().unwrap();
    let listener = server.domain.listen(None, &events).unwrap();
    let (entrance, breaks) = relay(listener.address().location().parse().unwrap(), seeded_limits());
    client.endpoint.connect(&entrance.parse().unwrap(), &[]).unwrap();
    let EventKind::ConnectRequest(request) = events.wait(Some(WATCHDOG)).unwrap().unwrap().kind
    else {
        panic!()
    };
    server.endpoint.accept(request, &[]).unwrap();
    trade_both_ways([(&client, None), (&server, None)], 80);
    assert!(breaks.load(SeqCst) > 5);
}

/// Resets this process's connections to `server`, as a firewall would. Returns how many.
fn reset_calls_to(server: SocketAddr) -> usize {
    let fds = fs::read_dir("/proc/self/fd")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // SAFETY: one that another test closes meanwhile only gives an error, and it is not kept.
    let copies =
        fds.filter_map(|fd| unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().ok());
    let calls = copies.filter(|fd| {
        SockRef::from(fd).peer_addr().is_ok_and(|far| far.as_socket() == Some(server))
    });
    calls.map(|fd| rustix::net::connect_unspec(fd).unwrap()).count()
}

#[test]
fn a_direct_connection_is_resumed_too_however_long_its_dialer_computes() {
    let patience = Duration::from_millis(100);
    let (server, client) = (Node::new(Tcp::new().timeout(patience)), Node::manual(Tcp::new()));
    client.assert_reaches(&server);
    let back = server.know(client.endpoint.address());
    server.endpoint.recv(Receive::pooled(8).from(back).context(1)).unwrap();
    server.send(client.endpoint.address(), b"before").unwrap();
    assert_eq!(reset_calls_to(server.place()), 1);
    assert!(
        server.queue.next(Some(3 * patience)).unwrap().is_none(),
        "a reset was taken for a death"
    );
    assert_eq!(client.receive().bytes(), b"before");
    client.send(server.endpoint.address(), b"after").unwrap();
    assert_eq!(server.next().into_result().unwrap().bytes(), b"after");
}

#[test]
fn a_sender_is_told_of_completed_sends_when_a_connection_stays_broken() {
    let [server, client] =
        [0; 2].map(|_| Node::new(Tcp::new().timeout(Duration::from_millis(200))));
    let peer = client.know(relay(server.place(), [[10_000, u64::MAX]]).0);
    let mut completed = 0;
    let in_doubt = loop {
        client.endpoint.send(Message::new(vec![0; 1000]).to(peer)).unwrap();
        match client.next().error() {
            None => completed += 1,
            Some(Error::Undelivered { messages, cause, .. })
                if cause.kind() == CauseKind::Unreachable =>
            {
                break *messages;
            }
            Some(other) => panic!("{other}"),
        }
    };
    let mut arrived = 0;
    while server.endpoint.peek(Peek::new()).unwrap().is_some() {
        arrived += u64::from(server.receive().len() == 1000);
    }
    assert!(
        (completed - in_doubt..completed).contains(&arrived),
        "{arrived} of {completed} came, and {in_doubt} were in doubt"
    );
}

#[test]
fn a_close_behind_a_relay_is_seen_at_once() {
    let [server, client] = [0; 2].map(|_| Node::new(Tcp::new().timeout(2 * WATCHDOG)));
    client.send(relay(server.place(), [[u64::MAX; 2]]).0, b"hello").unwrap();
    let sender = server.endpoint.insert_sender(&server.receive()).unwrap();
    server.endpoint.recv(Receive::pooled(8).from(sender)).unwrap();
    drop(client);
    assert_gone(server.next().error().unwrap(), "it closed");
}

#[test]
fn a_wrong_key_is_told_from_an_absence() {
    let (server, client) = (Node::new(Tcp::new().key("one")), Node::new(Tcp::new().key("another")));
    let (address, kind) = (server.endpoint.address().clone(), |error| match error {
        Error::PeerGone { cause, .. } => cause.kind(),
        other => panic!("{other}"),
    });
    assert_eq!(kind(client.send(&address, b"x").unwrap_err()), CauseKind::Denied);
    drop(server);
    assert_eq!(kind(client.send(&address, b"x").unwrap_err()), CauseKind::Absent);
}
