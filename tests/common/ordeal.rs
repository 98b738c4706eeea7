//! Traffic both ways between two endpoints, in which every message must come once and in order.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use selvedge::*;

use crate::common::{Node, WATCHDOG};

const LONGEST: usize = 600_000;
const WINDOW: u64 = 24;
const SLOT: usize = 200_000;
const MESSAGE: u64 = 1;
const LAST: u64 = 2;

fn payload(seed: u64, number: u64) -> Vec<u8> {
    let mut dice = fastrand::Rng::with_seed(seed << 32 | number);
    let longest = [0, 64, 64, 9000, 40_000, LONGEST][dice.usize(..6)];
    let mut bytes = vec![0; dice.usize(..=longest)];
    dice.fill(&mut bytes);
    bytes
}

/// One of the two sides.
pub struct Side {
    pub node: Node,
    pub peer: PeerId,
    /// How many messages have come.
    pub received: AtomicU64,
    region: Region,
}

impl Side {
    pub fn pair(nodes: [Node; 2]) -> [Self; 2] {
        let mut addresses =
            nodes.each_ref().map(|node| node.endpoint.address().clone()).into_iter().rev();
        nodes.map(|node| Self {
            peer: node.endpoint.peers().insert(&addresses.next().unwrap()).unwrap(),
            region: node
                .domain
                .register(Memory::new(SLOT + 8).unwrap(), Access::READ | Access::WRITE)
                .unwrap(),
            received: AtomicU64::new(0),
            node,
        })
    }

    pub fn path(&self) -> Option<Path> {
        self.node.endpoint.path(Some(self.peer)).unwrap()
    }

    /// Waits, while other threads drive both sides.
    pub fn await_path(&self, holds: impl Fn(&Path) -> bool) {
        let start = Instant::now();
        while !self.path().is_some_and(|path| holds(&path)) {
            assert!(start.elapsed() < WATCHDOG / 2, "{:#?}", self.path());
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// The same, until so many more messages have come.
    pub fn await_messages(&self, count: u64) {
        let (start, goal) = (Instant::now(), self.received.load(SeqCst) + count);
        while self.received.load(SeqCst) < goal {
            assert!(start.elapsed() < WATCHDOG / 2, "the traffic stands still: {:#?}", self.path());
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// Sends until `is_over`, and receives until the other side has stopped. Beside the messages it adds to a counter of
    /// the other side's, reads, and with `writes` also writes.
    fn play(&self, other: &Self, seed: u64, writes: bool, is_over: &AtomicBool) {
        let (Node { endpoint, .. }, token) = (&self.node, other.region.token());
        // Each receive bears the number of the message that it must match.
        let mut numbers = 0..;
        let mut post_receive = || {
            endpoint
                .recv(
                    Receive::new(vec![0; LONGEST])
                        .from(self.peer)
                        .tag(0)
                        .ignore(u64::MAX)
                        .context(numbers.next().unwrap()),
                )
                .unwrap()
        };
        let add = || {
            endpoint
                .atomic(
                    Atomic::new(AtomicOp::Sum, &[1u64], token.at(SLOT as u64))
                        .fetch(vec![0; 8])
                        .to(self.peer),
                )
                .unwrap()
        };
        let (mut sent, mut completed, mut additions, mut rma_is_open) = (0, 0, 0u64, true);
        let (mut has_said_last, mut last) = (false, None);
        let mut written = vec![0; SLOT];
        (0..WINDOW).for_each(|_| post_receive());
        add();
        while !(has_said_last && completed == sent + 1 && last == Some(self.received.load(SeqCst)))
        {
            while !has_said_last && sent - completed < WINDOW {
                has_said_last = is_over.load(SeqCst) && !rma_is_open;
                let (bytes, tag) =
                    if has_said_last { (Vec::new(), LAST) } else { (payload(seed, sent), MESSAGE) };
                endpoint.send(Message::new(bytes).to(self.peer).tag(tag).data(sent)).unwrap();
                sent += u64::from(!has_said_last);
            }
            let entry = self.node.next().into_result().unwrap();
            match entry.kind() {
                CompletionKind::Send => completed += 1,
                CompletionKind::Recv if entry.tag() == Some(LAST) => last = entry.data(),
                CompletionKind::Recv => {
                    let number = entry.data().unwrap();
                    assert!(entry.bytes() == payload(seed, number), "message {number} has changed");
                    assert_eq!(number, entry.context(), "a message was lost, doubled or overtaken");
                    self.received.fetch_add(1, SeqCst);
                    post_receive();
                }
                CompletionKind::Atomic => {
                    assert_eq!(
                        entry.bytes(),
                        additions.to_ne_bytes(),
                        "an addition was lost or doubled"
                    );
                    additions += 1;
                    if writes {
                        written.fill(additions as u8);
                        endpoint
                            .write(Rma::new(written.clone(), token.at(0)).to(self.peer))
                            .unwrap();
                    }
                    endpoint
                        .read(Rma::new(vec![1; SLOT], token.at(0)).to(self.peer).fence())
                        .unwrap();
                }
                CompletionKind::Read => {
                    assert!(entry.bytes() == written, "a read does not show the write before it");
                    rma_is_open = !is_over.load(SeqCst);
                    rma_is_open.then(add);
                }
                _ => {}
            }
        }
    }
}

/// Has both sides play while `meddle` runs. `enter` is called first on each side's thread.
pub fn endure(
    sides: &[Side; 2],
    seed: u64,
    writes: bool,
    enter: impl Fn(usize) + Sync,
    meddle: impl FnOnce(),
) {
    let is_over = AtomicBool::new(false);
    let (enter, is_over) = (&enter, &is_over);
    // A failure would leave the other threads waiting.
    let or_exit = |body: Box<dyn FnOnce() + '_>| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(body))
            .unwrap_or_else(|_| std::process::exit(1))
    };
    std::thread::scope(|scope| {
        for index in 0..2 {
            scope.spawn(move || {
                enter(index);
                or_exit(Box::new(|| sides[index].play(&sides[1 - index], seed, writes, is_over)));
                // The other side's last operations may need this one.
                sides[index].node.domain.start_progress().unwrap();
            });
        }
        or_exit(Box::new(|| {
            sides.iter().for_each(|side| side.await_messages(1));
            meddle();
        }));
        is_over.store(true, SeqCst);
    });
}
