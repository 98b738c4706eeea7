use std::num::{NonZeroU64, NonZeroUsize};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use selvedge::{EndpointType, Limits};

use crate::host::split_host;
use crate::selection::Selection;
use crate::stderr::say;
use crate::units::{DEFAULT_SIZES, Sizes, all_sizes, parse_count, parse_sizes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Mode {
    /// Plain messages
    Msg,
    /// Messages matched by tag
    Tagged,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Wait {
    /// Read the queue in a loop
    Spin,
    /// Use the queue's own wait, which spins briefly and then sleeps
    Block,
    /// Read the queue only after epoll has returned its wait fd
    Fd,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Buffers {
    /// The domain's pool, which is the fastest kind
    Pool,
    /// Ordinary heap memory
    Heap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Operation {
    /// Messages
    Send,
    /// RMA writes to the server's memory
    Write,
    /// RMA reads of it
    Read,
    /// Fetch-and-adds on it, of one 64-bit word for every 8 bytes
    Atomic,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    pub selection: Selection,
    /// The endpoint type: rdm, msg or dgram
    #[arg(short, long = "ep-type", value_name = "TYPE", default_value = "rdm")]
    pub endpoint_type: EndpointType,
    /// Round trips, or for bw messages, of each size, such as 1000 or 1k [default: enough for a steady figure]
    #[arg(short = 'I', long, value_parser = parse_count)]
    pub iterations: Option<NonZeroU64>,
    /// Sizes such as 4096, 4k or 4KiB, joined by commas, or all [default: 64,256,1k,4k,64k,1m]
    #[arg(short = 'S', long, value_parser = parse_sizes, value_delimiter = ',')]
    size: Vec<Sizes>,
    /// Check every byte received
    #[arg(short, long)]
    pub check: bool,
    /// What moves the bytes
    #[arg(long, value_enum, default_value = "send")]
    pub op: Operation,
    /// Whether messages are tagged
    #[arg(short, long, value_enum, default_value = "msg")]
    pub mode: Mode,
    /// The server's control port [default: 47592]
    #[arg(short = 'P', long, value_name = "PORT")]
    destination_port: Option<u16>,
    /// The same, as fi_pingpong's server takes it
    #[arg(short = 'B', long, value_name = "PORT")]
    source_port: Option<u16>,
    /// Prefer IPv6, where a name has both kinds of address
    #[arg(short = '6', long)]
    pub ipv6: bool,
    /// Report addresses and statistics on stderr
    #[arg(short, long)]
    pub verbose: bool,
    /// Start both processes here
    #[arg(long, conflicts_with = "server")]
    pub local: bool,
    /// How to wait for completions
    #[arg(long, value_enum, default_value = "block")]
    pub wait: Wait,
    /// How long --wait block spins before it sleeps, in microseconds [default: 50]
    #[arg(long, value_name = "MICROSECONDS")]
    pub spin: Option<u64>,
    /// Pin the server to CPU A and the client to CPU B
    #[arg(long, value_name = "A,B", value_parser = parse_pin)]
    pub pin: Option<[usize; 2]>,
    /// Where buffers come from
    #[arg(long, value_enum, default_value = "pool")]
    pub buffers: Buffers,
    /// Give each side this many idle tcp peers as well, on auto or tcp
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub idle_peers: usize,
    /// Print one JSON object per line
    #[arg(long)]
    pub json: bool,
    /// The control port, in the client that --local starts.
    #[arg(long, hide = true)]
    pub local_client: Option<u16>,
    /// The server's host, or HOST:PORT; without it, this is the server
    #[arg(value_parser = Server::parse)]
    pub server: Option<Server>,
}

#[derive(clap::Args)]
pub struct StreamArgs {
    /// Receive buffers to recycle [default: 64, or 2 from 64 KiB up]
    #[arg(long, value_name = "N")]
    pub rx_buffers: Option<NonZeroUsize>,
    /// Send from this many buffers in turn, rather than from views of one
    #[arg(long, value_name = "N")]
    pub tx_buffers: Option<NonZeroUsize>,
    /// Write to all of a buffer before each send from it
    #[arg(long, requires = "tx_buffers")]
    pub rewrite: bool,
    /// Sends to post per call, except with --rewrite; above 1, receives go in batches too
    #[arg(long, value_name = "N", default_value = "1")]
    pub batch: NonZeroUsize,
}

#[derive(clap::Args)]
pub struct BwArgs {
    #[command(flatten)]
    pub common: Args,
    #[command(flatten)]
    pub stream: StreamArgs,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub host: String,
    port: Option<u16>,
}

impl Server {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let (host, port) = split_host(text.trim());
        let port = port
            .map(str::parse)
            .transpose()
            .map_err(|_| "write HOST or HOST:PORT, with a port up to 65535")?;
        Ok(Self { host: host.to_owned(), port })
    }
}

fn parse_pin(text: &str) -> Result<[usize; 2], &'static str> {
    let cpus = text
        .split_once(',')
        .and_then(|(a, b)| Some([a.trim().parse().ok()?, b.trim().parse().ok()?]));
    cpus.ok_or("give two CPU numbers, such as 0,1")
}

impl Args {
    /// The control port, if one was typed. Scripts for fi_pingpong give a server `-B` and a client `-P`, and so those come first.
    pub fn port(&self) -> Option<u16> {
        let typed = match &self.server {
            Some(server) => [server.port, self.destination_port, self.source_port],
            None => [None, self.source_port, self.destination_port],
        };
        let mut typed = typed.into_iter().flatten();
        let port = typed.next()?;
        if let Some(other) = typed.find(|other| *other != port) {
            say(format_args!("using the control port {port}, and not {other}"));
        }
        Some(port)
    }
    /// The sizes to measure. Sweeps are cut to the limits; a size that was typed must fit them.
    pub fn sizes(&self, limits: Limits) -> Result<Vec<usize>> {
        let is_atomic = self.op == Operation::Atomic;
        let (limit, unit) =
            if is_atomic { (limits.max_atomic, size_of::<u64>()) } else { (limits.max_message, 1) };
        let fits = |size: &usize| *size <= limit && size.is_multiple_of(unit);
        let mut sizes = Vec::new();
        for given in &self.size {
            match given {
                Sizes::All => sizes.extend(all_sizes().filter(fits)),
                Sizes::One(size) => {
                    ensure!(
                        size.is_multiple_of(unit),
                        "-S {size} is not a whole number of 8-byte words"
                    );
                    ensure!(
                        fits(size),
                        "-S {size} is over the {} endpoint's limit of {limit} bytes",
                        self.endpoint_type
                    );
                    sizes.push(*size);
                }
            }
        }
        Ok(if sizes.is_empty() { DEFAULT_SIZES.into_iter().filter(fits).collect() } else { sizes })
    }
}
