//! The rule, checked on every message under restarts, resets, refusals, removals and drops: an accepted message is
//! delivered once and in order, or its sender is told. Only a death, or a close with it unread, may lose one untold.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use fastrand::Rng;
use selvedge_core::*;

use crate::node::bytes;
use crate::unsteady::{Medium, Network};

const SITES: usize = 3;
const WATCHDOG: Duration = Duration::from_secs(30);
const LONGEST: usize = 3000;
/// Marks a receive's context. A send's is its number.
const RECEIVE: u64 = 1 << 40;

fn is_pooled(context: u64) -> bool {
    context.is_multiple_of(2)
}

/// One incarnation at a site.
struct Life {
    site: usize,
    host: usize,
    kind: EndpointType,
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    has_ended: bool,
    /// Whether it died, or its `close` said that something was lost.
    is_excused: bool,
    receives: Vec<u64>,
    /// The receives that took a message, in the order that they completed.
    taken: Vec<Taken>,
    /// An entry that it may answer, and the life that sent it.
    request: Option<(Completion, usize)>,
    /// How many lives there were when it last read its queue.
    lives_seen: usize,
}

#[derive(Clone, Copy)]
struct Taken {
    letter: usize,
    context: u64,
}

struct Letter {
    from: usize,
    site: usize,
    /// The only life that may get it, if it is a reply.
    only_to: Option<usize>,
    len: usize,
    /// The life that was at its site when its sender last read.
    first_holder: usize,
    is_silent: bool,
    has_completed: bool,
    error: Option<Error>,
    is_in_doubt: bool,
    arrivals: usize,
}

enum Outcome {
    Arrived,
    Reported,
    MetADeath,
}

struct World {
    network: Network,
    random: Rng,
    pool_cap: usize,
    lives: Vec<Life>,
    present: [usize; SITES],
    /// Numbered from 1.
    letters: Vec<Letter>,
    receives: u64,
    /// Printed if the rule is broken.
    story: Vec<String>,
}

fn address(site: usize) -> Address {
    Address::new("sim", site).unwrap()
}

impl World {
    fn new(medium: Medium, seed: u64) -> Self {
        let (network, random) = (Network::new(medium), Rng::with_seed(seed));
        // In some, receives also wait for the pool.
        let pool_cap = if seed.is_multiple_of(8) { 8 << 10 } else { 1 << 20 };
        let mut world = Self {
            network,
            random,
            pool_cap,
            lives: Vec::new(),
            present: [0; SITES],
            letters: Vec::new(),
            receives: 0,
            story: vec![format!("seed {seed}")],
        };
        (0..SITES).for_each(|site| world.start(site, EndpointType::Rdm));
        world
    }

    fn start(&mut self, site: usize, kind: EndpointType) {
        let (host, domain) = self.network.host(&DomainOptions::new().pool_cap(self.pool_cap));
        let queue = domain.completion_queue(usize::MAX).unwrap();
        let options = EndpointOptions::new(&queue)
            .address(address(site))
            .endpoint_type(kind)
            .unexpected_cap(2000);
        let (endpoint, (has_ended, is_excused, receives, taken, request)) =
            (domain.endpoint(options).unwrap(), Default::default());
        self.present[site] = self.lives.len();
        self.story.push(format!("{} starts at site {site}, as {kind}", self.lives.len()));
        self.lives.push(Life {
            site,
            host,
            kind,
            endpoint,
            queue,
            has_ended,
            is_excused,
            receives,
            taken,
            request,
            lives_seen: self.lives.len() + 1,
        });
    }

    fn restart(&mut self, site: usize, kind: EndpointType) {
        let index = self.present[site];
        self.read(index);
        let life = &mut self.lives[index];
        if self.random.bool() {
            self.network.kill(life.host);
            life.is_excused = true;
        }
        life.is_excused |= life.endpoint.close(Duration::ZERO).is_err();
        life.has_ended = true;
        self.story.push(format!("{index} ends, excused: {}", life.is_excused));
        self.read(index);
        self.start(site, kind);
    }

    fn send(&mut self, from: usize, site: usize, peer: PeerId, only_to: Option<usize>) {
        let (number, life, random) =
            (self.letters.len() as u64 + 1, &self.lives[from], &mut self.random);
        let len = [random.usize(0..8), random.usize(0..385), random.usize(0..LONGEST)]
            [random.usize(0..3)];
        let level = [CompletionLevel::Inject, CompletionLevel::Transmit, CompletionLevel::Delivery]
            [random.usize(0..3)];
        let (payload, is_silent) = (bytes(len, number as usize), random.bool());
        let message = Message::new(payload).to(peer).data(number).context(number).level(level);
        life.endpoint.send(if is_silent { message.silent() } else { message }).unwrap();
        self.story.push(format!(
            "{from} sends {number} to site {site}, {peer:?}: {len} bytes, {level:?}"
        ));
        let first_holder =
            (0..life.lives_seen).rfind(|other| self.lives[*other].site == site).unwrap_or(0);
        self.letters.push(Letter {
            from,
            site,
            only_to,
            len,
            first_holder,
            is_silent,
            has_completed: false,
            error: None,
            is_in_doubt: false,
            arrivals: 0,
        });
    }

    fn recv(&mut self, index: usize) {
        self.receives += 2;
        let context = RECEIVE + self.receives + u64::from(self.random.u8(0..4) == 0);
        let receive = if is_pooled(context) {
            Receive::pooled(LONGEST)
        } else {
            Receive::new(vec![0; LONGEST])
        };
        self.lives[index].endpoint.recv(receive.context(context)).unwrap();
        self.lives[index].receives.push(context);
    }

    /// Returns how many entries there were.
    fn read(&mut self, index: usize) -> usize {
        let mut entries = Vec::new();
        let count = self.lives[index].queue.read(&mut entries, usize::MAX).unwrap();
        self.lives[index].lives_seen = self.lives.len();
        entries.into_iter().for_each(|entry| self.file(index, entry));
        count
    }

    fn file(&mut self, index: usize, mut entry: Completion) {
        let (kind, context, data, error) =
            (entry.kind(), entry.context() % RECEIVE, entry.data(), entry.error());
        self.story.push(format!("{index} reads {kind:?} {context}: {data:?} {error:?}"));
        let life = &mut self.lives[index];
        match (entry.kind(), entry.error()) {
            (CompletionKind::Recv, error) => {
                life.receives.retain(|context| *context != entry.context());
                let Some(number) = entry.data().filter(|_| error.is_none()) else { return };
                let letter = &mut self.letters[number as usize - 1];
                assert!(
                    entry.bytes() == bytes(letter.len, number as usize),
                    "message {number} is damaged"
                );
                assert!(
                    letter.site == life.site && letter.only_to.is_none_or(|only| only == index),
                    "message {number} went astray"
                );
                letter.arrivals += 1;
                life.taken.push(Taken { letter: number as usize - 1, context: entry.context() });
                drop(entry.take_buffer());
                // An id in the address vector stands for the address, so only a stranger's is sure to be its own.
                life.request = entry.unknown_sender().is_some().then_some((entry, letter.from));
            }
            (_, Some(Error::Undelivered { address: to, .. })) => {
                let is_open =
                    |letter: &&mut Letter| letter.from == index && address(letter.site) == *to;
                self.letters
                    .iter_mut()
                    .filter(is_open)
                    .for_each(|letter| letter.is_in_doubt = true);
            }
            (_, error) => {
                let letter = &mut self.letters[entry.context() as usize - 1];
                assert!(!std::mem::replace(&mut letter.has_completed, true), "a second completion");
                letter.error = error.cloned();
            }
        }
    }

    fn step(&mut self) {
        let (site, other) = (self.random.usize(0..SITES), self.random.usize(1..SITES));
        let (index, other) = (self.present[site], (site + other) % SITES);
        let endpoint = self.lives[index].endpoint.clone();
        if self.is_refusing(index) {
            return if self.random.u8(0..8) == 0 {
                self.restart(site, EndpointType::Rdm)
            } else {
                _ = self.read(index)
            };
        }
        let insert = || endpoint.peers().insert(&address(other)).unwrap();
        let choice = self.random.u32(0..1000);
        self.story.push(format!("{index} takes step {choice}, towards site {other}"));
        match choice {
            0..300 => self.send(index, other, insert(), None),
            300..550 => self.recv(index),
            550..600 => {
                if let Some((request, from)) = self.lives[index].request.take() {
                    let peer = endpoint.insert_sender(&request).unwrap().unwrap();
                    // Only then does the id stand for that sender alone, and go on doing so.
                    let stays_its_own =
                        peer.is_transient() && endpoint.peers().lookup(peer).is_err();
                    self.send(index, self.lives[from].site, peer, stays_its_own.then_some(from));
                }
            }
            600..640 => endpoint.peers().remove(insert()).unwrap(),
            640..660 => {
                if let Some(context) = self.random.choice(&self.lives[index].receives) {
                    endpoint.cancel(*context).unwrap();
                }
            }
            660..690 => self.network.reset(&mut self.random),
            690..695 => self.network.give_up(|| self.random.bool()),
            695..701 => self.restart(site, EndpointType::Rdm),
            701..703 => self.restart(site, EndpointType::Dgram),
            // Long enough for a pooled receive to tire of a slow message.
            703 => {
                for _ in 0..3 {
                    thread::sleep(Duration::from_millis(6));
                    self.read(index);
                }
            }
            // A wait that gives up also serves the timers.
            704..850 => _ = self.lives[index].queue.wait_pending(Some(Duration::ZERO)),
            _ => _ = self.read(index),
        }
    }

    fn is_refusing(&self, index: usize) -> bool {
        self.lives[index].kind != EndpointType::Rdm
    }

    /// Lets all that can finish do so, until no message is unaccounted for. Some wait for a timer.
    fn settle(&mut self) {
        let start = Instant::now();
        for round in 0.. {
            let mut quiet = 0;
            while quiet < 50 {
                quiet += 1;
                for index in self.present {
                    while self.lives[index].receives.len() < 4 && !self.is_refusing(index) {
                        self.recv(index);
                    }
                    quiet = if self.read(index) > 0 { 0 } else { quiet };
                }
            }
            self.network.give_up(|| true);
            if round > 0 && self.letters.iter().all(|letter| self.outcome(letter).is_some())
                || start.elapsed() > WATCHDOG
            {
                return;
            }
        }
    }

    /// `None` if it breaks the rule, or has yet to end.
    fn outcome(&self, letter: &Letter) -> Option<Outcome> {
        let sender = &self.lives[letter.from];
        let holders = || {
            (letter.first_holder..self.lives.len())
                .filter(|life| self.lives[*life].site == letter.site)
        };
        let has_died = |life: usize| self.lives[life].has_ended && !self.is_refusing(life);
        // These close with no time to wait for a refusal.
        let left_unanswered = sender.has_ended && holders().any(|life| self.is_refusing(life));
        match letter {
            Letter { has_completed: false, is_silent: false, .. } => None,
            Letter { arrivals: 1.., .. } => Some(Outcome::Arrived),
            Letter { error: Some(_), .. } | Letter { is_in_doubt: true, .. } => {
                Some(Outcome::Reported)
            }
            _ => (sender.is_excused || left_unanswered || holders().any(has_died))
                .then_some(Outcome::MetADeath),
        }
    }

    /// Returns how many messages had each outcome.
    fn check(&self) -> [usize; 3] {
        let mut counts = [0; 3];
        for (number, letter) in (1..).zip(&self.letters) {
            assert!(letter.arrivals <= 1, "message {number} was doubled");
            if let Some(Error::PeerGone { may_have_arrived: false, .. }) = letter.error {
                assert_eq!(letter.arrivals, 0, "message {number} was said not to have left");
            }
            let outcome = self
                .outcome(letter)
                .unwrap_or_else(|| panic!("message {number} was lost untold, or never completed"));
            counts[outcome as usize] += 1;
        }
        for life in &self.lives {
            let all = || life.taken.iter().enumerate();
            for ((rank, first), (later_rank, later)) in
                all().flat_map(|first| all().map(move |later| (first, later)))
            {
                let is_in_order = match (is_pooled(first.context), is_pooled(later.context)) {
                    (true, true) => rank < later_rank,
                    (_, false) => first.context < later.context,
                    // The pooled one may have been freed from a slow sender after the other had matched.
                    (false, true) => true,
                };
                let is_pair = first.letter < later.letter
                    && self.letters[first.letter].from == self.letters[later.letter].from;
                assert!(
                    !is_pair || is_in_order,
                    "message {} overtook message {}",
                    later.letter + 1,
                    first.letter + 1
                );
            }
        }
        counts
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("{}", self.story.join("\n"));
        }
        self.lives.iter().for_each(|life| drop(life.endpoint.close(Duration::ZERO)));
    }
}

fn holds_on(medium: Medium) {
    let seeds = env::var("PROPTEST_CASES").map_or(300, |cases| cases.parse().unwrap());
    let mut totals = [0; 3];
    for seed in 0..seeds {
        let mut world = World::new(medium, seed);
        (0..400).for_each(|_| world.step());
        world.settle();
        totals.iter_mut().zip(world.check()).for_each(|(total, count)| *total += count);
    }
    let [arrived, told, lost] = totals;
    println!("{arrived} arrived, {told} were reported, and {lost} met a death");
    assert!(told > 0 && lost > 0 && arrived > told + lost, "the schedules test too little");
}

#[test]
fn the_rule_holds_on_a_stream() {
    holds_on(Medium::Stream);
}

#[test]
fn the_rule_holds_on_a_ring() {
    holds_on(Medium::Ring);
}
