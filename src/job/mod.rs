//! Joins the processes that a launcher has started.

mod launcher;
mod pmi;

use std::fmt;
use std::net::Ipv4Addr;
use std::sync::Arc;

use launcher::{Launch, MASTER_PORT, Meeting};
use pmi::Pmi;
use selvedge_core::provider::{Legend, random_key};
use selvedge_core::{
    Address, Capabilities, CompletionQueue, Discovery, Domain, DomainOptions, Endpoint,
    EndpointOptions, Error, Hints, PeerId, Result, Setting, SharedBuffer,
};

use crate::{Auto, Group, GroupOptions, Tcp};

const JOIN_TIMEOUT: Setting = Setting::new(
    "SELVEDGE_JOIN_TIMEOUT_MS",
    "Integer",
    "How long Job::join waits for the other ranks to start (default: 60000)",
);

/// How to [join](Job::join_with) a job.
#[derive(Clone, Debug)]
#[must_use]
pub struct JobOptions {
    domain: DomainOptions,
    group: GroupOptions,
    queue_size: usize,
}

impl Default for JobOptions {
    fn default() -> Self {
        Self { domain: DomainOptions::new(), group: GroupOptions::new(), queue_size: 1 << 16 }
    }
}

impl JobOptions {
    /// The defaults of a domain and a group, and a queue of 65,536 entries.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets how the domain is opened.
    pub fn domain(self, domain: DomainOptions) -> Self {
        Self { domain, ..self }
    }

    /// Sets the group's lane and time limits. `SELVEDGE_JOIN_TIMEOUT_MS` overrides the limit for joining.
    pub fn group(self, group: GroupOptions) -> Self {
        Self { group, ..self }
    }

    /// Sets the [size](Domain::completion_queue) of the queue.
    pub fn queue_size(self, queue_size: usize) -> Self {
        Self { queue_size, ..self }
    }
}

/// One process's part in a parallel job.
///
/// The job may have been started by `selvedge run`, by MPICH's `mpiexec`, by Slurm's `srun --mpi=pmi2`, or by anything
/// that sets `RANK`, `WORLD_SIZE` and `MASTER_ADDR`, as torchrun does. A process with no launcher is a job of one.
///
/// ```
/// let mut job = selvedge::Job::join()?;
/// let mut sum = [job.rank() as u64 + 1];
/// job.group.allreduce(selvedge::AtomicOp::Sum, &mut sum)?;
/// println!("rank {} of {}: the sum is {}", job.rank(), job.size(), sum[0]);
/// # Ok::<(), selvedge::Error>(())
/// ```
pub struct Job {
    /// All the ranks, for collective operations.
    pub group: Group,
    /// An `auto` endpoint that reaches each rank by its [`peer`](Self::peer).
    pub endpoint: Arc<dyn Endpoint>,
    /// Where that endpoint's operations complete.
    pub queue: Arc<dyn CompletionQueue>,
    /// Its domain, for buffers, regions and more endpoints.
    pub domain: Arc<dyn Domain>,
    peers: Vec<PeerId>,
}

impl Job {
    /// The variables that joining reads, apart from the launchers' own.
    #[doc(hidden)]
    pub const SETTINGS: [Setting; 2] = [JOIN_TIMEOUT, MASTER_PORT];

    /// Joins the job that this process belongs to, and returns once every rank has. Call it once.
    ///
    /// # Errors
    /// [`Error::TimedOut`] names the ranks that have not come within a minute. [`Error::Invalid`] says what a launcher
    /// has left out.
    pub fn join() -> Result<Self> {
        Self::join_with(&JobOptions::new())
    }

    /// Like [`join`](Self::join), with other than the defaults.
    pub fn join_with(options: &JobOptions) -> Result<Self> {
        let chosen = JOIN_TIMEOUT.value().is_none().then_some(options.group.join_timeout);
        let timeout = chosen.map_or_else(|| JOIN_TIMEOUT.timeout(None, 0), Ok)?;
        let options = &options.clone().group(options.group.clone().join_timeout(timeout));
        let Launch { rank, size, meeting } = Launch::of(|name| std::env::var(name).ok())?;
        let open =
            |spans_hosts, key: Option<&str>| Station::open((rank, size), spans_hosts, key, options);
        let (station, first) = match meeting {
            Meeting::Alone => open(false, None).map(Station::leading)?,
            Meeting::Pmi(fd) => meet_by_pmi(Pmi::open(fd, timeout)?, rank, open)?,
            Meeting::Master { address, bound, spans_hosts } => {
                let station = open(spans_hosts, None)?;
                let first = station.meet_at(&address, bound)?;
                (station, first)
            }
        };
        let Station { domain, queue, endpoint, .. } = station;
        let group = Group::join(&domain, &endpoint, rank, size, &first, &options.group)?;
        let enrol = |address| {
            let peer = endpoint.peers().insert(address)?;
            endpoint.peers().assume_started(peer).map(|()| peer)
        };
        let peers = group.addresses().iter().map(enrol).collect::<Result<_>>()?;
        Ok(Self { group, endpoint, queue, domain, peers })
    }

    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// The id by which the endpoint names a rank. Its [`index`](PeerId::index) is that rank, so an entry's peer tells who sent it.
    ///
    /// # Panics
    /// If the job has no such rank.
    #[track_caller]
    pub fn peer(&self, rank: usize) -> PeerId {
        self.peers[rank]
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}

/// A rank that has yet to meet the others.
struct Station<'a> {
    rank: usize,
    size: usize,
    options: &'a JobOptions,
    domain: Arc<dyn Domain>,
    queue: Arc<dyn CompletionQueue>,
    endpoint: Arc<dyn Endpoint>,
}

impl<'a> Station<'a> {
    fn open(
        (rank, size): (usize, usize),
        spans_hosts: bool,
        key: Option<&str>,
        options: &'a JobOptions,
    ) -> Result<Self> {
        let auto = Auto::new().tcp(key.into_iter().fold(Tcp::new(), Tcp::key));
        let reach = if spans_hosts { Capabilities::REMOTE_COMM } else { Capabilities::LOCAL_COMM };
        let found = Discovery::among(&[Arc::new(auto)], &Hints::new().capabilities(reach));
        let domain = found.best()?.open_with(&options.domain)?;
        let queue = domain.completion_queue(options.queue_size)?;
        let mut settings = EndpointOptions::new(&queue);
        settings.legend = Some(Legend { name: format!("rank {rank} of {size}"), tag: None });
        Ok(Self { rank, size, options, endpoint: domain.endpoint(settings)?, domain, queue })
    }

    /// Itself, and its own address as that of rank 0.
    fn leading(self) -> (Self, Address) {
        let own = self.endpoint.address().clone();
        (self, own)
    }

    /// Learns rank 0's address from an endpoint that it binds for the purpose. That one has only tcp, and a port that it
    /// should not keep.
    fn meet_at(&self, master: &Address, bound: Address) -> Result<Address> {
        let Self { rank, size, options, domain, queue, endpoint } = self;
        let usher =
            (*rank == 0).then(|| domain.endpoint(EndpointOptions::new(queue).address(bound)));
        let usher = usher.transpose().map_err(|error| match error {
            Error::AddressInUse(taken) => Error::invalid(format!(
                "the ranks can't meet at {taken}, which is in use; set {} to a free port on every rank",
                MASTER_PORT.name
            )),
            other => other,
        })?;
        // On the job's own lane, the end of these links would look like a member's.
        let beside = options.group.clone().lane(options.group.lane % u16::MAX + 1);
        let mut group =
            Group::join(domain, usher.as_ref().unwrap_or(endpoint), *rank, *size, master, &beside)?;
        let own = usher.as_ref().map(|_| SharedBuffer::new(endpoint.address().as_str().as_bytes()));
        String::from_utf8_lossy(&group.broadcast(0, own)?).parse()
    }
}

/// Rank 0 publishes its address through the launcher, with a key if the job needs one and has none.
fn meet_by_pmi<'a>(
    mut pmi: Pmi,
    rank: usize,
    open: impl FnOnce(bool, Option<&str>) -> Result<Station<'a>>,
) -> Result<(Station<'a>, Address)> {
    let spans_hosts = pmi.spans_hosts()?;
    let met = if rank == 0 {
        let needs_key =
            spans_hosts && Tcp::new().check_listener(Ipv4Addr::UNSPECIFIED.into()).is_err();
        let key = needs_key.then(random_key).transpose()?;
        let (station, own) = open(spans_hosts, key.as_deref())?.leading();
        pmi.publish(&format!("{}+{own}", key.unwrap_or_default()))?;
        (station, own)
    } else {
        let published = pmi.look_up()?;
        let (key, first) = published.split_once('+').unwrap_or_default();
        (open(spans_hosts, Some(key).filter(|key| !key.is_empty()))?, first.parse()?)
    };
    pmi.finalize().map(|()| met)
}
