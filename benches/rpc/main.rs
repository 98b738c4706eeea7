//! One echo service, on selvedge and on plain tokio sockets with length framing.
//!
//! Usage: `rpc shm|tcp|layer-shm|layer-tcp|plain-tcp|plain-unix IN_FLIGHT BYTES`
//!
//! It starts its own server process, calls it for a second, and prints microseconds per request
//! (elapsed time over requests answered) as its last line. All versions have a task per request,
//! a time-out per call, and a client that reaches a restarted server. Each process has one thread
//! for tokio.
mod fabric;
mod layer;
mod plain;

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const USAGE: &str = "usage: rpc shm|tcp|layer-shm|layer-tcp|plain-tcp|plain-unix IN_FLIGHT BYTES";
const MAX_LEN: usize = 1 << 20;
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const WARM_UP: Duration = Duration::from_millis(200);
const RUN: Duration = Duration::from_secs(1);

enum Client {
    Fabric(fabric::Client),
    Layer(layer::Client),
    Plain(Arc<plain::Client>),
}

impl Client {
    fn new(kind: &str, address: &str) -> Result<Self> {
        Ok(match address.contains("://") {
            true if kind.starts_with("layer") => Self::Layer(layer::Client::new(address)?),
            true => Self::Fabric(fabric::Client::new(address)?),
            false => Self::Plain(plain::Client::new(address)),
        })
    }

    /// Makes one call, and checks the reply.
    async fn echo(&self, request: &[u8], limit: Duration) -> Result<()> {
        let same = match self {
            Self::Fabric(client) => client.call(request, limit).await?.bytes() == request,
            Self::Layer(client) => client.call(request, limit).await?[..] == *request,
            Self::Plain(client) => client.call(request, limit).await? == request,
        };
        if same { Ok(()) } else { Err("the reply differs from the request".into()) }
    }
}

/// Keeps `in_flight` calls going for `time`. Returns microseconds per request.
async fn load(client: &Arc<Client>, in_flight: usize, bytes: usize, time: Duration) -> Result<f64> {
    let (start, mut callers) = (Instant::now(), JoinSet::new());
    for caller in 0..in_flight {
        let (client, request) = (client.clone(), vec![caller as u8; bytes]);
        callers.spawn(async move {
            let mut answered = 0u64;
            while start.elapsed() < time {
                client.echo(&request, CALL_TIMEOUT).await?;
                answered += 1;
            }
            Ok(answered)
        });
    }
    let answered = callers.join_all().await.into_iter().sum::<Result<u64>>()?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / answered as f64)
}

/// Prints the address that it bound, and serves until its standard input closes.
async fn serve(kind: &str, address: &str) -> Result<()> {
    std::thread::spawn(|| {
        let _ = std::io::stdin().read(&mut [0]);
        std::process::exit(0)
    });
    match address.contains("://") {
        true if kind.starts_with("layer") => layer::serve(address).await,
        true => fabric::serve(address).await,
        false => plain::serve(address).await,
    }
}

async fn measure(kind: &str, in_flight: usize, bytes: usize) -> Result<()> {
    let wanted = match kind {
        "shm" | "layer-shm" => format!("shm://rpc-{}", std::process::id()),
        "tcp" | "layer-tcp" => "tcp://127.0.0.1:0".into(),
        "plain-tcp" => "127.0.0.1:0".into(),
        "plain-unix" => format!("@rpc-{}", std::process::id()),
        _ => return Err(USAGE.into()),
    };
    if in_flight == 0 || bytes > MAX_LEN {
        return Err(format!("IN_FLIGHT is at least 1, and BYTES at most {MAX_LEN}").into());
    }
    let mut server = Command::new(std::env::current_exe()?)
        .args(["serve", kind, &wanted])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let mut address = String::new();
    BufReader::new(server.stdout.take().ok_or("no pipe")?).read_line(&mut address)?;

    let client = Arc::new(Client::new(kind, address.trim())?);
    load(&client, in_flight, bytes, WARM_UP).await?;
    let micros = load(&client, in_flight, bytes, RUN).await?;
    server.wait()?; // This closes its standard input first.
    println!("{micros:.3}");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [role, kind, address] if role == "serve" => serve(kind, address).await,
        [kind, in_flight, bytes] => measure(kind, in_flight.parse()?, bytes.parse()?).await,
        _ => Err(USAGE.into()),
    }
}
