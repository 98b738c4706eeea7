//! One mio loop for a completion queue and ordinary sockets: messages that arrive on the fabric go
//! out, as lines, to everyone who is connected by plain TCP. `SELVEDGE_PROVIDER` chooses the provider.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::net::SocketAddr;
use std::thread;

use anyhow::{Context, Result, ensure};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use selvedge::{
    Address, CompletionKind, CompletionQueue, Endpoint, EndpointOptions, Hints, Message, Receive,
};

const QUEUE: Token = Token(0);
const LISTENER: Token = Token(1);
const LONGEST: usize = 4096;
const LINES: usize = 100;
/// A subscriber that falls this far behind is dropped.
const MOST_UNSENT: usize = 1 << 20;

struct Subscriber {
    stream: TcpStream,
    unsent: Vec<u8>,
}

impl Subscriber {
    /// Returns whether it is worth keeping.
    fn flush(&mut self) -> bool {
        while !self.unsent.is_empty() {
            match self.stream.write(&self.unsent) {
                Ok(count) => drop(self.unsent.drain(..count)),
                Err(error) => {
                    return error.kind() == ErrorKind::WouldBlock
                        && self.unsent.len() < MOST_UNSENT;
                }
            }
        }
        true
    }
}

/// Relays until the program pushes an entry.
fn serve(
    endpoint: &dyn Endpoint,
    queue: &dyn CompletionQueue,
    mut listener: TcpListener,
) -> Result<()> {
    let (mut poll, mut events, mut fd) =
        (Poll::new()?, Events::with_capacity(64), queue.wait_fd()?);
    poll.registry().register(&mut fd, QUEUE, Interest::READABLE)?;
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    (0..16).try_for_each(|_| endpoint.recv(Receive::pooled(LONGEST)))?;

    let (mut subscribers, mut tokens) = (HashMap::<_, Subscriber>::new(), (2..).map(Token));
    let mut entries = Vec::new();
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            match event.token() {
                // mio's events are edges, so the read takes all there is. Nothing needs arming.
                QUEUE => ensure!(queue.read(&mut entries, usize::MAX)? > 0, "an empty wake-up"),
                LISTENER => {
                    while let Ok((mut stream, _)) = listener.accept() {
                        let token = tokens.next().context("too many subscribers")?;
                        poll.registry().register(&mut stream, token, Interest::WRITABLE)?;
                        subscribers
                            .insert(token, Subscriber { stream, unsent: b"welcome\n".into() });
                    }
                }
                _ => {}
            }
        }
        for entry in entries.drain(..) {
            if entry.kind() == CompletionKind::User {
                return Ok(());
            }
            endpoint.recv(Receive::pooled(LONGEST))?;
            // One publisher's long line or death is no reason to stop serving the others.
            match entry.into_result() {
                Ok(line) => subscribers
                    .values_mut()
                    .for_each(|to| to.unsent.extend([line.bytes(), b"\n"].concat())),
                Err(error) => eprintln!("a line was dropped: {error}"),
            }
        }
        subscribers.retain(|_, subscriber| subscriber.flush());
    }
}

/// Subscribes by TCP, publishes on the fabric, and checks that each line comes round.
fn demonstrate(server: &Address, subscriptions: SocketAddr) -> Result<()> {
    let mut lines = BufReader::new(std::net::TcpStream::connect(subscriptions)?).lines();
    lines.next().context("no welcome")??;
    let domain = selvedge::open(&Hints::new().provider(server.scheme()))?;
    let queue = domain.completion_queue(16)?;
    let endpoint = domain.endpoint(EndpointOptions::new(&queue))?;
    let server = endpoint.peers().insert(server)?;
    let publish = |line: &str| {
        endpoint.send(Message::new(line.as_bytes()).to(server))?;
        anyhow::Ok(queue.next(None)?.context("there is no time-out")?.into_result()?)
    };
    publish(&"too long ".repeat(LONGEST / 8))?;
    for line in (0..LINES).map(|number| format!("line {number}")) {
        publish(&line)?;
        ensure!(lines.next().transpose()? == Some(line), "a line went missing");
    }
    Ok(())
}

fn main() -> Result<()> {
    let domain = selvedge::open(&Hints::new())?;
    let queue = domain.completion_queue(1024)?;
    let endpoint = domain.endpoint(EndpointOptions::new(&queue))?;
    let listener = TcpListener::bind("127.0.0.1:0".parse()?)?;
    let (address, subscriptions) = (endpoint.address().clone(), listener.local_addr()?);

    let served = queue.clone();
    let server = thread::spawn(move || serve(&*endpoint, &*served, listener));
    demonstrate(&address, subscriptions)?;
    queue.push(0)?;
    server.join().expect("the server does not panic")?;
    println!("{LINES} lines relayed, and no wake-up of the queue was empty");
    Ok(())
}
