//! A child that runs as another user gets no connection or fd unless allowed, and never a pool.

#[path = "../bad_input/unix.rs"]
mod unix;

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{Signal, geteuid, set_parent_process_death_signal};
use selvedge::scif::{self, NodeId, Port, PortAddress, SoftwareNode};
use selvedge::*;
use unix::{Place, Socket, channel_note};

use crate::process::{Node, await_success, part, start};

const ROOT: u32 = 0;
const NOBODY: u32 = 65534;
const WATCHDOG: Duration = Duration::from_secs(120);
const KINDS: [EndpointType; 3] = [EndpointType::Rdm, EndpointType::Msg, EndpointType::Dgram];

fn eventually(mut holds: impl FnMut() -> bool) {
    let pause = Duration::from_millis(1);
    let mut tries = (0..WATCHDOG.as_millis()).inspect(|_| thread::sleep(pause));
    assert!(tries.any(|_| holds()), "it never came about");
}

/// One of the two processes. They keep step through files in a folder that both can write.
struct Side {
    user: u32,
    other: u32,
    folder: PathBuf,
}

impl Side {
    /// Runs `body` as root here, and as nobody in a child.
    fn both(test: &str, body: impl Fn(&Self)) {
        if let Some(folder) = part() {
            #[expect(unsafe_code, reason = "only libc changes the user of every thread")]
            // SAFETY: these calls read no memory.
            let outcomes =
                unsafe { [libc::setgroups(0, &0), libc::setgid(NOBODY), libc::setuid(NOBODY)] };
            assert_eq!((outcomes, geteuid().as_raw()), ([0; 3], NOBODY));
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
            return body(&Self { user: NOBODY, other: ROOT, folder: folder.into() });
        }
        let folder = tempfile::tempdir_in("/tmp").unwrap();
        fs::set_permissions(&folder, Permissions::from_mode(0o777)).unwrap();
        let child = start(&[], &format!("isolation::{test}"), folder.path().to_str().unwrap());
        body(&Self { user: ROOT, other: NOBODY, folder: folder.path().into() });
        await_success(child);
    }

    fn meet(&self, step: &str) {
        File::create(self.folder.join(format!("{step}-{}", self.user))).unwrap();
        eventually(|| self.folder.join(format!("{step}-{}", self.other)).exists());
    }

    fn name(&self) -> &str {
        self.folder.file_name().unwrap().to_str().unwrap()
    }

    /// The abstract address and the path of one of a user's sockets.
    fn shm(&self, user: u32, what: impl std::fmt::Display) -> [Address; 2] {
        [self.name(), self.folder.to_str().unwrap()]
            .map(|base| Address::new("shm", format!("{base}/{user}-{what}")).unwrap())
    }

    fn software(&self) -> SoftwareNode {
        SoftwareNode::new().name(self.name())
    }

    fn scif_domain(&self) -> Arc<dyn Domain> {
        let provider: Arc<dyn Provider> = Arc::new(Scif::new().software(self.software()));
        Discovery::among(&[provider], &Hints::new().domain("software"))
            .best()
            .unwrap()
            .open()
            .unwrap()
    }

    /// Listens at this user's `addresses`, and calls the other's, which must fail `because`.
    fn assert_apart(
        &self,
        domain: Arc<dyn Domain>,
        addresses: impl Fn(u32, EndpointType) -> Vec<Address>,
        because: &str,
    ) {
        let (queue, events) = (domain.completion_queue(64).unwrap(), domain.event_queue().unwrap());
        let (mut endpoints, mut listeners) = (Vec::new(), Vec::new());
        for kind in KINDS {
            for address in addresses(self.user, kind) {
                if kind == EndpointType::Msg {
                    listeners.push(domain.listen(Some(&address), &events).unwrap());
                } else {
                    let options = EndpointOptions::new(&queue).endpoint_type(kind).events(&events);
                    endpoints.push(domain.endpoint(options.address(address.clone())).unwrap());
                    endpoints.last().unwrap().recv(Receive::pooled(1 << 20)).unwrap();
                }
                open_to_all(&address);
            }
        }
        let _drives_the_domain = queue.wait_fd().unwrap();
        self.meet("listening");
        for kind in KINDS {
            addresses(self.other, kind)
                .iter()
                .for_each(|to| assert_refused(&domain, kind, to, because));
        }
        self.meet("refused");
        assert!(
            queue.next(Some(Duration::ZERO)).unwrap().is_none() && events.read().unwrap().is_none()
        );
    }
}

/// Leaves the provider's own check as the only one.
fn open_to_all(address: &Address) {
    if address.location().starts_with('/') {
        fs::set_permissions(address.location(), Permissions::from_mode(0o777)).unwrap();
    }
}

fn assert_refused(domain: &Arc<dyn Domain>, kind: EndpointType, to: &Address, because: &str) {
    let (queue, events) = (domain.completion_queue(8).unwrap(), domain.event_queue().unwrap());
    let endpoint =
        domain.endpoint(EndpointOptions::new(&queue).endpoint_type(kind).events(&events)).unwrap();
    let send = |len| {
        let peer = endpoint.peers().insert(to).unwrap();
        endpoint.send(Message::new(domain.alloc(len).unwrap()).to(peer)).unwrap();
        queue.next(Some(WATCHDOG)).unwrap().unwrap()
    };
    let error = match kind {
        EndpointType::Rdm => send(1 << 20).into_result().unwrap_err().error,
        EndpointType::Msg => {
            endpoint.connect(to, &[]).unwrap();
            let event = events.wait(Some(WATCHDOG)).unwrap().unwrap().kind;
            let EventKind::ConnectFailed(error) = event else { panic!("{event:?}") };
            error
        }
        // A datagram that reaches nobody is counted, and is no error.
        _ => return assert_eq!((send(8).error(), endpoint.statistics().unwrap().drops), (None, 1)),
    };
    assert!(matches!(&error, Error::PeerGone { cause, .. } if cause.contains(because)), "{error}");
}

/// The note that says no, and nothing else.
const DENIED: [u8; 16] = 8u128.to_le_bytes();

fn assert_hangs_up_in_silence(socket: &Socket) {
    eventually(|| match socket.receive() {
        Ok(heard) => panic!("another user was sent {heard:?}"),
        Err(errno) => errno == Errno::PIPE,
    });
}

#[test]
fn shm_refuses_each_endpoint_type_at_each_kind_of_address() {
    Side::both("shm_refuses_each_endpoint_type_at_each_kind_of_address", |side| {
        let because = format!("it runs as user {}, not as user {}", side.other, side.user);
        side.assert_apart(Node::new().domain, |user, kind| side.shm(user, kind).into(), &because);
    });
}

#[test]
fn shm_gives_nothing_to_a_peer_that_skips_its_own_check() {
    Side::both("shm_gives_nothing_to_a_peer_that_skips_its_own_check", |side| {
        for (way, step) in ["abstract", "path"].into_iter().enumerate() {
            let at = |user, what| side.shm(user, what)[way].clone();
            let node = Node::bind(Some(&at(side.user, "node"))).unwrap();
            let door = Place::of_shm(&at(side.user, "bare")).listen();
            ["node", "bare"].into_iter().for_each(|what| open_to_all(&at(side.user, what)));
            let _drives_the_domain = node.queue.wait_fd().unwrap();
            node.endpoint.recv(Receive::pooled(8)).unwrap();

            // A channel with a greeting and a message in it, to pass on.
            let own = node.endpoint.peers().insert(&at(side.user, "bare")).unwrap();
            node.endpoint.inject(Message::borrowed(b"x").to(own)).unwrap();
            let source = door.accept();
            let (_, channel) = source.receive().unwrap();
            side.meet(step);

            let caller = Place::of_shm(&at(side.other, "node")).dial(None);
            caller.send(&channel_note(), &channel);
            let mut heard = None;
            eventually(|| {
                heard = caller.receive().ok();
                heard.is_some()
            });
            assert!(heard.is_some_and(|(note, fds)| note == DENIED && fds.is_empty()));
            assert_hangs_up_in_silence(&caller);
            assert_refused(
                &node.domain,
                EndpointType::Rdm,
                &at(side.other, "bare"),
                "it runs as user",
            );
            assert_hangs_up_in_silence(&door.accept());
            side.meet(&format!("{step}-done"));
            assert!(node.queue.next(Some(Duration::ZERO)).unwrap().is_none());
        }
    });
}

#[test]
fn an_allowed_user_gets_messages_of_any_size_but_no_pool() {
    Side::both("an_allowed_user_gets_messages_of_any_size_but_no_pool", |side| {
        let provider: Arc<dyn Provider> = Arc::new(Shm::new().allow_user(side.other));
        let domain = Discovery::among(&[provider], &Hints::new()).best().unwrap().open().unwrap();
        let (queue, at) =
            (domain.completion_queue(8).unwrap(), |user| side.shm(user, "allowed")[0].clone());
        let endpoint =
            domain.endpoint(EndpointOptions::new(&queue).address(at(side.user))).unwrap();
        let node = Node { domain, queue, endpoint }.driven();
        let peer = node.endpoint.peers().insert(&at(side.other)).unwrap();
        side.meet("listening");
        for len in [0, 8, 20_000, 4 << 20] {
            let mut payload = node.domain.alloc(len).unwrap();
            payload.fill(side.user as u8);
            node.endpoint.send(Message::new(payload).to(peer).silent()).unwrap();
            node.endpoint.recv(Receive::new(vec![1; len]).from(peer)).unwrap();
            assert!(node.next().into_result().unwrap().bytes() == vec![side.other as u8; len]);
        }
        // A peer's pool would be mapped read-only.
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let is_theirs = |line: &str| line.contains("selvedge-pool") && line.contains(" r--s ");
        assert!(side.user == ROOT || !maps.lines().any(is_theirs), "{maps}");
        side.meet("done");
    });
}

#[test]
fn a_pool_cannot_be_opened_through_proc() {
    Side::both("a_pool_cannot_be_opened_through_proc", |side| {
        let list = side.folder.join("paths");
        let _buffer = Node::new().domain.alloc(1 << 20).unwrap();
        if side.user == ROOT {
            let own = format!("/proc/{}", std::process::id());
            let is_pool = |path: &PathBuf| {
                fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("selvedge-pool"))
            };
            let fds = fs::read_dir(format!("{own}/fd")).unwrap().map(|fd| fd.unwrap().path());
            let pool = fds.into_iter().find(is_pool).unwrap();
            fs::write(&list, format!("{}\n{own}/mem", pool.display())).unwrap();
            fs::set_permissions(&list, Permissions::from_mode(0o644)).unwrap();
        }
        side.meet("listed");
        if side.user == NOBODY {
            for path in fs::read_to_string(list).unwrap().lines() {
                assert_eq!(File::open(path).unwrap_err().kind(), ErrorKind::PermissionDenied);
            }
        }
        side.meet("tried");
    });
}

#[test]
fn each_user_has_a_software_node_of_its_own() {
    Side::both("each_user_has_a_software_node_of_its_own", |side| {
        let port = |user, kind| PortAddress {
            node: NodeId::HOST,
            port: Port(2000 + 10 * u16::from(user == ROOT) + kind),
        };
        let (node, because) =
            (scif::Node::from(side.software()), "nothing listens there for this user");
        let listener = node.bind(port(side.user, 9).port).unwrap().listen(1).unwrap();
        side.meet("bound");
        let error = node.connect(port(side.other, 9)).unwrap_err();
        assert!(
            error.errno() == libc::ECONNREFUSED && error.to_string().contains(because),
            "{error}"
        );
        let address = |user, kind| vec![Address::new("scif", port(user, kind as u16)).unwrap()];
        side.assert_apart(side.scif_domain(), address, because);
        assert!(listener.try_accept().unwrap().is_none());
    });
}

#[test]
fn the_software_node_gives_nothing_to_a_peer_that_takes_another_users_names() {
    Side::both(
        "the_software_node_gives_nothing_to_a_peer_that_takes_another_users_names",
        |side| {
            let theirs = |port| Place::of_software_node(side.other, side.name(), Port(port));
            let at = |port| PortAddress { node: NodeId::HOST, port: Port(port) };
            let (node, domain) = (scif::Node::from(side.software()), side.scif_domain());
            let (listener, queue) = (
                node.bind(Port(2000)).unwrap().listen(1).unwrap(),
                domain.completion_queue(8).unwrap(),
            );
            let options =
                EndpointOptions::new(&queue).address(Address::new("scif", at(2001)).unwrap());
            let (_endpoint, _drives_it) =
                (domain.endpoint(options).unwrap(), queue.wait_fd().unwrap());
            let door = theirs(2002).listen();
            side.meet("listening");

            let callers = [2000, 2001].map(|port| theirs(port).dial(Some(&theirs(port + 10))));
            side.meet("called");
            assert!(listener.try_accept().unwrap().is_none());
            callers.iter().for_each(assert_hangs_up_in_silence);

            let (error, because) =
                (node.connect(at(2002)).unwrap_err(), "another user's process holds the port");
            assert!(
                error.errno() == libc::EACCES && error.to_string().contains(because),
                "{error}"
            );
            for kind in KINDS {
                assert_refused(&domain, kind, &Address::new("scif", at(2002)).unwrap(), because);
            }
            (0..=KINDS.len()).for_each(|_| assert_hangs_up_in_silence(&door.accept()));
            side.meet("done");
        },
    );
}
