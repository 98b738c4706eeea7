//! What comes over an shm link's socket: notes, and the fds with them.

use std::fs::File;
use std::io::{Read, pipe};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use proptest::sample::select;
use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::Errno;
use selvedge::{Address, Hints, Message, Shm, Token};
use selvedge_engine::ring::Channel;

use crate::mangle::{damage, seeded};
use crate::unix::{Place, Socket, channel_note, note};
use crate::victim::{Victim, fresh_name};

const BELL: u64 = 3;
const WANT_PIDFD: u64 = 5;
const PIDFD: u64 = 6;
const QUICK_BELL: u64 = 7;
const REGIONS: u64 = 9;
/// Where in a channel its acceptor asks to be woken.
const ACCEPTORS_DOORBELL: u64 = 896;

#[derive(Clone, Copy, Debug)]
enum Fd {
    Memory(usize, SealFlags),
    Event,
    Pipe,
    Folder,
}

const CHANNEL: Fd = Fd::Memory(Channel::SIZE, SealFlags::SHRINK);

impl Fd {
    fn open(&self) -> OwnedFd {
        match *self {
            Self::Memory(len, seals) => {
                let fd = memfd_create("", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
                ftruncate(&fd, len as u64).and_then(|()| fcntl_add_seals(&fd, seals)).unwrap();
                fd
            }
            Self::Event => eventfd(0, EventfdFlags::CLOEXEC).unwrap(),
            Self::Pipe => pipe().unwrap().1.into(),
            Self::Folder => File::open("/").unwrap().into(),
        }
    }
}

fn fds() -> impl Strategy<Value = Vec<Fd>> {
    let seals = [SealFlags::empty(), SealFlags::SHRINK, SealFlags::SHRINK | SealFlags::WRITE];
    let memory =
        (select(&[0, 1, Channel::SIZE - 1, Channel::SIZE, 1 << 60]), select(seals.to_vec()));
    let fd = prop_oneof![
        memory.prop_map(|(len, seals)| Fd::Memory(len, seals)),
        select(&[CHANNEL, Fd::Event, Fd::Pipe, Fd::Folder]),
    ];
    prop_oneof![3 => prop::collection::vec(fd.clone(), 0..2), 1 => prop::collection::vec(fd, 2..8)]
}

fn notes() -> impl Strategy<Value = Vec<(Vec<u8>, Vec<Fd>)>> {
    let bytes = (
        prop_oneof![7 => 1..8u64, 1 => Just(REGIONS)],
        0..3u64,
        prop::option::weighted(0.2, damage()),
    )
        .prop_map(|(kind, word, damage)| damage.unwrap_or_default().to(note(kind, word)));
    prop::collection::vec((bytes, fds()), 0..8)
}

/// Sends the notes, and then one that is surely wrong. The victim must hang up.
fn assert_cut_off(victim: &mut Victim, socket: &Socket, notes: &[(Vec<u8>, Vec<Fd>)]) {
    for (note, fds) in notes {
        socket.send(note, &Vec::from_iter(fds.iter().map(Fd::open)));
    }
    socket.send(&note(99, 0), &[]);
    victim.until(|_| (socket.receive().err() == Some(Errno::PIPE)).then_some(()));
}

fn victim() -> Victim {
    Victim::new(Shm::new(), &Hints::new())
}

/// The other end of a link on which the victim has operations, its address and its channel.
fn dialled_by(victim: &mut Victim) -> (Socket, Address, File) {
    let address = Address::new("shm", fresh_name()).unwrap();
    let door = Place::of_shm(&address).listen();
    victim.engage(&address, Token::from_key(1), 10_000);
    let socket = door.accept();
    let (first, mut fds) = socket.receive().unwrap();
    assert_eq!(first, channel_note());
    (socket, address, fds.remove(0).into())
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_caller_with_bad_notes_or_fds_is_cut_off(
        damage in prop::option::weighted(0.2, damage()),
        fds in prop_oneof![Just(vec![CHANNEL]), fds()],
        mut notes in notes(),
    ) {
        let mut victim = victim();
        notes.insert(0, (damage.unwrap_or_default().to(channel_note()), fds));
        let socket = Place::of_shm(victim.node.endpoint.address()).dial(None);
        assert_cut_off(&mut victim, &socket, &notes);
        victim.assert_serves_its_friend(10_000);
    }

    #[test]
    fn a_listener_with_bad_notes_or_fds_is_cut_off_by_name(notes in notes()) {
        let mut victim = victim();
        let (socket, ..) = dialled_by(&mut victim);
        assert_cut_off(&mut victim, &socket, &notes);
        let cause = victim.cause();
        // An empty packet can't be told from the end of the connection.
        let has_empty = notes.iter().any(|(note, _)| note.is_empty());
        prop_assert!(cause.contains("a malformed note") || cause.contains("shm version") || has_empty, "{cause}");
    }
}

#[test]
fn a_caller_with_too_many_fds_is_not_taken_for_a_lack_of_them() {
    let mut victim = victim();
    let socket = Place::of_shm(victim.node.endpoint.address()).dial(None);
    assert_cut_off(&mut victim, &socket, &[(channel_note(), vec![CHANNEL; 8])]);
}

#[test]
fn a_note_of_another_length_is_malformed() {
    for len in [8, 17] {
        let (mut victim, mut bell) = (victim(), note(BELL, 0));
        let (socket, ..) = dialled_by(&mut victim);
        bell.resize(len, 0);
        socket.send(&bell, &[]);
        drop(socket);
        assert_eq!(victim.cause(), "it was cut off, having sent a malformed note");
    }
}

/// Hands the victim `bell`, and has it wake this side. Returns whether it used the socket for that.
fn is_woken_by_socket(bell: OwnedFd) -> bool {
    let mut victim = victim();
    let (socket, address, channel) = dialled_by(&mut victim);
    socket.send(&note(QUICK_BELL, 0), &[bell]);
    // The answer shows that the bell has been read.
    socket.send(&note(WANT_PIDFD, 0), &[]);
    victim.until(|_| socket.receive().ok().filter(|(heard, _)| *heard == note(PIDFD, 0)));
    channel.write_all_at(&1u32.to_ne_bytes(), ACCEPTORS_DOORBELL).unwrap();
    let peer = victim.node.insert(&address);
    victim.node.endpoint.inject(Message::borrowed(b"x").to(peer)).unwrap();
    socket.receive().is_ok_and(|(heard, _)| heard == note(BELL, 0))
}

/// A write to any other could block for ever, or raise `SIGPIPE`.
#[test]
fn only_a_bell_that_is_an_eventfd_and_cannot_block_is_rung() {
    let (mut reader, writer) = pipe().unwrap();
    assert!(is_woken_by_socket(writer.into()) && is_woken_by_socket(Fd::Event.open()));
    assert_eq!(reader.read(&mut [0; 8]).unwrap(), 0);

    let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).unwrap();
    assert!(!is_woken_by_socket(bell.try_clone().unwrap()));
    assert_eq!(rustix::io::read(bell, &mut [0; 8]), Ok(8));
}

#[test]
fn a_flood_of_notes_is_read_a_share_at_a_time() {
    const FLOOD: usize = 150;
    let mut victim = victim();
    let (socket, ..) = dialled_by(&mut victim);
    let count = || std::iter::from_fn(|| socket.receive().ok()).count();
    count();
    (0..FLOOD).for_each(|_| socket.send(&note(WANT_PIDFD, 0), &[]));
    let mut answered = victim.until(|_| Some(count()).filter(|count| *count > 0));
    assert!(answered < FLOOD, "a peer that never stops would keep the domain to itself");
    victim.until(|_| {
        answered += count();
        (answered == FLOOD).then_some(())
    });
}
