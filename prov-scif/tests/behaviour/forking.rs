use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use libc::EINVAL;
use selvedge_core::{Discovery, EndpointOptions, Hints, Message, Provider, Receive};
use selvedge_scif::*;

use crate::rig::*;

#[test]
fn children_serve_their_connections_at_equal_offsets() {
    let rig = Rig::new();
    let mut listener = Some(rig.listener(4));
    let mut clients = Vec::new();
    for seed in 0..4 {
        let (client, accepted) = rig.pair_at(listener.as_ref().unwrap());
        let mut client = Some(client);
        let child = Child::fork(|| {
            drop((listener.take(), client.take(), std::mem::take(&mut clients)));
            let window = window_at(&accepted, 0, MIB);
            accepted.send_all(&window.token().to_bytes()).unwrap();
            take(&accepted, 1);
            assert!(contents(&window) == pattern(MIB, seed));
        });
        clients.push((client.unwrap(), child));
    }
    let tokens: Vec<_> = clients.iter().map(|(client, _)| take_token(client)).collect();
    for (seed, ((client, _), token)) in clients.iter().zip(&tokens).enumerate() {
        assert_eq!(token.raw_offset(), tokens[0].raw_offset());
        client.vwrite_to(&pattern(MIB, seed as u8), token.at(0), Transfer::SYNC).unwrap();
    }
    for (client, child) in clients {
        assert_eq!(client.poll(Ready::RECV, NOW), Ok(Ready::empty()));
        client.send_all(b".").unwrap();
        child.succeeds();
        await_hang_up(&client);
    }
}

#[test]
fn windows_and_mappings_stay_with_the_parent() {
    let (_rig, (left, right)) = paired();
    let (ours, theirs) = (open_window(&left, PAGE), window_at(&right, 0, PAGE));
    let (token, at) = (ours.token(), theirs.token().at(0));
    let mut inherited =
        Some((ours, left.map(at, PAGE).unwrap(), left.map_read_only(at, PAGE).unwrap()));
    drop(theirs);
    let child = Child::fork(|| {
        let (window, mapping, read_only) = inherited.take().unwrap();
        for outcome in [window.store(0, 1), mapping.store(0, 1), read_only.copy_out(0, &mut [0])] {
            assert!(fails(outcome, EINVAL).contains("parent process"));
        }
        drop((window, mapping, read_only));
        left.send_all(b".").unwrap();
        take(&left, 1);
    });
    take(&right, 1);
    // A store while the child lives must not give the parent a copy of the page.
    let (ours, mapping, _) = inherited.unwrap();
    ours.store(0, 1).unwrap();
    right.vwrite_to(&2u64.to_le_bytes(), token.at(8), Transfer::SYNC).unwrap();
    left.vwrite_to(&3u64.to_le_bytes(), at, Transfer::SYNC).unwrap();
    assert_eq!((ours.load(8), mapping.load(0)), (Ok(2), Ok(3)));
    right.send_all(b".").unwrap();
    child.succeeds();
}

#[test]
fn with_a_driver_a_listener_dies_with_the_process_that_accepted_on_it() {
    let rig = Rig::new();
    for has_accepted in [false, true] {
        let (listener, (parent_end, child_end)) = (rig.listener(1), rig.pair());
        if has_accepted {
            rig.pair_at(&listener);
        }
        let dies = has_accepted && !rig.is_software();
        let child = Child::fork(|| {
            take(&child_end, 1);
            assert_eq!(listener.accept().err().map(|error| error.errno()), dies.then_some(EINVAL));
        });
        let (node, address) = (Node::clone(&rig), listener.address());
        drop(listener);
        // Dead or not, it refuses nobody while the child has it.
        let dial = std::thread::spawn(move || node.connect(address));
        assert_stays_blocked(|| dial.is_finished());
        parent_end.send_all(b".").unwrap();
        child.succeeds();
        assert_eq!(dial.join().unwrap().is_err(), dies);
    }
}

#[test]
fn a_child_gets_nothing_of_the_providers_links_even_in_mid_connect() {
    let rig = Rig::new();
    let provider: Arc<dyn Provider> = Arc::new(Scif::new().software(software_node()));
    let domain = Discovery::among(&[provider], &Hints::new()).best().unwrap().open().unwrap();
    let (queue, listener) = (domain.completion_queue(8).unwrap(), rig.listener(1));
    let open = || domain.endpoint(EndpointOptions::new(&queue)).unwrap();
    let (sender, receiver) = (open(), open());
    receiver.recv(Receive::pooled(1)).unwrap();
    let send = |to| sender.send(Message::new(vec![7]).to(sender.peers().insert(to).unwrap()));
    send(receiver.address()).unwrap();
    for _send_and_receive in 0..2 {
        queue.next(Some(WATCHDOG)).unwrap().unwrap().into_result().unwrap();
    }
    let unanswering = format!("scif://{}", listener.address()).parse().unwrap();
    send(&unanswering).unwrap();
    listener.poll(None).unwrap();

    let (mut parent_end, mut child_end) = UnixStream::pair().unwrap();
    let child = Child::fork(|| {
        let fds = fs::read_dir("/proc/self/fd").unwrap();
        let files: Vec<_> = fds.flat_map(|fd| fs::read_link(fd.unwrap().path())).collect();
        let held = format!("{files:?} {}", fs::read_to_string("/proc/self/maps").unwrap());
        assert!(!held.contains("memfd:selvedge-scif"), "{held}");
        child_end.read_exact(&mut [0]).unwrap();
    });
    let accepted = listener.accept().unwrap();
    drop((sender, receiver, queue, domain));
    await_hang_up(&accepted);
    parent_end.write_all(b".").unwrap();
    child.succeeds();
}
