//! A forked child harms neither its parent nor its parent's peers.
#![allow(unsafe_code)]

use std::any::Any;
use std::io::{self, Read};
use std::{fs, hint};

use rustix::process::{Pid, WaitOptions, waitpid};
use selvedge::{
    Access, Address, EndpointOptions, EndpointType, Error, EventKind, Memory, Receive, Result, Rma,
};

use super::lifecycle::send_large_on_another_endpoint;
use crate::node::{
    Node, assert_holds, assert_peer_gone, contents, next_event, parse_address, pattern, room,
};
use crate::rig::{Rig, hang};
use crate::watcher::Watcher;

cases! {
    a_forked_child_is_refused_and_harmless: ALL;
    a_forked_child_does_not_hide_a_death: RELIABLE;
    registered_heap_serves_parent_and_child: RELIABLE, RMA;
    a_killed_owner_frees_its_address_despite_a_child: ALL, WELL_KNOWN_ADDRESS;
}

/// Runs `child` in a forked process, which exits with 0 if it returns.
fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: no other thread of a case holds a lock that the child needs; the allocator's are
    // reset by the C library.
    let pid = unsafe { libc::fork() };
    Pid::from_raw(pid).unwrap_or_else(|| {
        child();
        // SAFETY: the call has no requirements. It skips the parent's exit handlers, among them a
        // leak check, which can't find the threads' stacks here.
        unsafe { libc::_exit(0) }
    })
}

#[track_caller]
fn await_success(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the child ended with {status:?}");
}

/// Leaves a child that outlives this process. It says that it is there, and exits after one sync.
fn await_kill_with_a_child(node: &mut Node) -> ! {
    fork(|| {
        node.partner.tell(&[]);
        node.partner.sync();
    });
    hang()
}

fn a_forked_child_is_refused_and_harmless(rig: &Rig) {
    rig.pair(
        |node| {
            let queue = node.domain.completion_queue(8).unwrap();
            let (endpoint, peer) = node.another(EndpointOptions::new(&queue));
            let watcher = Watcher::new(&*queue, rig.trigger());
            endpoint.recv(Receive::new(node.domain.alloc(node.large()).unwrap())).unwrap();
            let mut inherited = Some((endpoint, queue, node.domain.alloc(8).unwrap()));
            let memory = Memory::new(8).unwrap();
            let child = fork(|| {
                let (endpoint, queue, _buffer) = inherited.take().unwrap();
                let refused = endpoint.send(node.message(8, 0).to(peer)).unwrap_err();
                assert!(refused.error == Error::Forked && refused.buffer.is_some());
                assert_eq!(queue.read(&mut Vec::new(), 1), Err(Error::Forked));
                assert_eq!(node.domain.alloc(8).err(), Some(Error::Forked));
                let own = rig.open();
                own.endpoint(EndpointOptions::new(&own.completion_queue(1).unwrap())).unwrap();
                assert!(own.register(memory.clone(), Access::all()).is_err());
            });
            await_success(child);
            node.partner.sync();
            assert_holds(&watcher.collect(&*inherited.as_ref().unwrap().1, 1)[0], node.large(), 1);
            node.sync();
        },
        send_large_on_another_endpoint,
    );
}

fn a_forked_child_does_not_hide_a_death(rig: &Rig) {
    rig.pair(
        |node| {
            node.expect_message(8, 0);
            node.post(room(8).from(node.peer));
            node.sync();
            node.partner.kill();
            assert_peer_gone(&node.next());
            // The orphan is still there to hear this, and then exits.
            node.partner.sync();
        },
        |node| {
            node.send_whole(node.message(8, 0));
            node.partner.await_driving(&node.domain);
            node.partner.hear();
            await_kill_with_a_child(node);
        },
    );
}

/// A device must follow the parent's copy of the page, and the child must keep one of its own.
fn registered_heap_serves_parent_and_child(rig: &Rig) {
    const LEN: usize = 64;
    rig.pair(
        |node| {
            let mut heap = Box::new([7u8; 2 * LEN]);
            let (registered, beside) = heap.split_at_mut(LEN);
            // SAFETY: the bytes outlive the region, and are reached only through it.
            let memory = unsafe { Memory::from_raw(registered.as_mut_ptr(), LEN) };
            let mut region = Some(node.domain.register(memory, Access::all()).unwrap());
            node.partner.tell(&region.as_ref().unwrap().token().to_bytes());
            node.sync();

            let (mut go_on, signal) = io::pipe().unwrap();
            let mut signal = Some(signal);
            let child = fork(|| {
                drop(signal.take());
                assert_eq!(go_on.read(&mut [0]).unwrap(), 0);
                assert_eq!(beside, [7; LEN]);
                beside.fill(8);
                hint::black_box((beside, (0..1000).map(|len| vec![9u8; len]).collect::<Vec<_>>()));
                drop(region.take());
            });
            // While the child still shares the page.
            let region = region.unwrap();
            region.copy_in(0, &pattern(LEN, 1)).unwrap();
            drop(signal);
            await_success(child);
            node.sync();
            node.sync();
            assert_eq!(contents(&region), pattern(LEN, 2));
        },
        |node| {
            let remote = node.token().at(0);
            let read = |node: &Node| {
                node.endpoint.read(Rma::new(vec![0; LEN], remote).to(node.peer)).unwrap();
                node.expect_ok()
            };
            assert_eq!(read(node).bytes(), [7; LEN]);
            node.sync();
            node.sync();
            assert_holds(&read(node), LEN, 1);
            node.endpoint.write(Rma::new(pattern(LEN, 2), remote).to(node.peer)).unwrap();
            node.expect_ok();
            node.sync();
        },
    );
}

fn a_killed_owner_frees_its_address_despite_a_child(rig: &Rig) {
    let is_connected = rig.info().endpoint_type == EndpointType::Msg;
    let bind = |node: &Node, address: &Address| -> Result<Box<dyn Any>> {
        let options = EndpointOptions::new(&node.queue).address(address.clone());
        Ok(match is_connected {
            true => Box::new(node.domain.listen(Some(address), &node.events)?),
            false => Box::new(node.domain.endpoint(options)?),
        })
    };
    rig.pair(
        |node| {
            let address = parse_address(&node.partner.hear());
            // A connection to the address, whose remains must not keep it either.
            let caller = node.domain.endpoint(EndpointOptions::new(&node.queue)).unwrap();
            if is_connected {
                caller.connect(&address, &[]).unwrap();
            }
            node.send_whole(node.message(node.large(), 0));
            node.sync();
            assert_eq!(bind(node, &address).err(), Some(Error::AddressInUse(address.clone())));
            node.partner.kill();
            bind(node, &address).unwrap();
            node.partner.sync();
        },
        |node| {
            let listener = is_connected.then(|| node.domain.listen(None, &node.events).unwrap());
            let address = listener.as_ref().map_or(node.endpoint.address(), |own| own.address());
            node.partner.tell(address.as_str().as_bytes());
            let request = is_connected.then(|| next_event(&node.events));
            assert!(matches!(request, None | Some(EventKind::ConnectRequest(_))));
            node.expect_message(node.large(), 0);
            let maps = fs::read_to_string("/proc/self/maps").unwrap();
            let is_litter = |line: &&str| {
                line.contains("s ") && line.contains(" /dev/shm/") && !line.ends_with("(deleted)")
            };
            assert_eq!(maps.lines().find(is_litter), None, "a kill would leave this file");
            node.partner.await_driving(&node.domain);
            node.partner.hear();
            await_kill_with_a_child(node);
        },
    );
}
