//! An echo server in one plain epoll loop: a listener's event queue, a completion queue for each
//! connection, and a timer. It never arms anything, and no wake-up is empty.
//!
//! ```sh
//! cargo run --example epoll_server                    # prints its address; a number limits its seconds
//! cargo run --example epoll_server -- ADDRESS 100 0   # a client: 100 echoes, 0 unmatched messages
//! ```
//!
//! `SELVEDGE_PROVIDER` chooses the provider.

use std::collections::HashMap;
use std::error::Error;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use selvedge::{
    Address, CompletionKind, CompletionQueue, Domain, Endpoint, EndpointOptions, EndpointType,
    EventKind, Hints, Message, Receive, WaitFd,
};

const EVENTS: u64 = 0;
const TIMER: u64 = 1;
const LONGEST: usize = 1 << 20;

struct Connection {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    /// Closing it also takes it out of the epoll set.
    fd: Option<WaitFd>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let domain = selvedge::open(&Hints::new().endpoint_type(EndpointType::Msg))?;
    match &std::env::args().collect::<Vec<_>>()[1..] {
        [] => serve(&domain, u64::MAX),
        [seconds] => serve(&domain, seconds.parse()?),
        [address, echoes, unmatched] => {
            call(&domain, &address.parse()?, echoes.parse()?, unmatched.parse()?)
        }
        _ => Err("give SECONDS to serve, or ADDRESS ECHOES UNMATCHED to call".into()),
    }
}

fn serve(domain: &Arc<dyn Domain>, mut seconds_left: u64) -> Result<(), Box<dyn Error>> {
    let (events, epoll) = (domain.event_queue()?, epoll::create(CreateFlags::CLOEXEC)?);
    let listener = domain.listen(None, &events)?;
    let (timer, second) = (
        timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?,
        Timespec { tv_sec: 1, tv_nsec: 0 },
    );
    timerfd_settime(
        &timer,
        TimerfdTimerFlags::empty(),
        &Itimerspec { it_interval: second, it_value: second },
    )?;
    let watch =
        |fd: &dyn AsFd, key| epoll::add(&epoll, fd, EventData::new_u64(key), EventFlags::IN);
    watch(&events.wait_fd()?, EVENTS)?;
    watch(&timer, TIMER)?;
    println!("{}", listener.address());

    let (mut connections, mut keys) = (HashMap::new(), TIMER + 1..);
    let (mut ready, mut entries) = (Vec::with_capacity(1), Vec::new());
    let (mut event_wakeups, mut queue_wakeups, mut empty) = (0, 0, 0);
    while seconds_left > 0 {
        epoll::wait(&epoll, spare_capacity(&mut ready), None)?;
        match ready.pop().map_or(TIMER, |event: epoll::Event| event.data.u64()) {
            TIMER => {
                rustix::io::read(&timer, &mut [0; 8])?;
                seconds_left -= 1;
                println!(
                    "wake-ups: {event_wakeups} for events, {queue_wakeups} for completions, {empty} empty"
                );
            }
            EVENTS => {
                event_wakeups += 1;
                let Some(event) = events.read()? else {
                    empty += 1;
                    continue;
                };
                match event.kind {
                    EventKind::ConnectRequest(request) => {
                        let (key, queue) =
                            (keys.next().unwrap_or_default(), domain.completion_queue(1024)?);
                        let endpoint = domain
                            .endpoint(EndpointOptions::new(&queue).events(&events).context(key))?;
                        endpoint.recv(Receive::pooled(LONGEST))?;
                        // A client may give up at any time, which is no fault of the server's.
                        if endpoint.accept(request, &[]).is_ok() {
                            connections.insert(key, Connection { endpoint, queue, fd: None });
                        }
                    }
                    EventKind::Connected { .. } => {
                        let connection =
                            connections.get_mut(&event.context).ok_or("an unknown connection")?;
                        // With no fd to spare, this client goes and the others stay.
                        match connection.queue.wait_fd() {
                            Ok(fd) => watch(connection.fd.insert(fd), event.context)?,
                            Err(_) => drop(connections.remove(&event.context)),
                        }
                    }
                    _ => drop(connections.remove(&event.context)),
                }
            }
            key => {
                queue_wakeups += 1;
                let Connection { endpoint, queue, .. } = &connections[&key];
                empty += u64::from(queue.read(&mut entries, 64)? == 0);
                for mut entry in
                    entries.drain(..).filter(|entry| entry.kind() == CompletionKind::Recv)
                {
                    // These are refused only once the client has gone, and its event follows.
                    let _ = endpoint.recv(Receive::pooled(LONGEST));
                    if let (None, Some(echo)) = (entry.error().cloned(), entry.take_buffer()) {
                        let _ = endpoint.send(Message::new(echo));
                    }
                }
            }
        }
    }
    Ok(())
}

/// Has `echoes` messages echoed, sends `unmatched` tagged ones, and stays until the server ends.
fn call(
    domain: &Arc<dyn Domain>,
    address: &Address,
    echoes: u64,
    unmatched: u64,
) -> Result<(), Box<dyn Error>> {
    let (queue, events) = (domain.completion_queue(1024)?, domain.event_queue()?);
    let endpoint = domain.endpoint(EndpointOptions::new(&queue).events(&events))?;
    endpoint.connect(address, &[])?;
    let next = || {
        Ok::<_, Box<dyn Error>>(
            queue.next(Some(Duration::from_secs(60)))?.ok_or("no answer")?.into_result()?,
        )
    };
    for number in 0..echoes {
        endpoint.recv(Receive::pooled(LONGEST))?;
        endpoint.inject(Message::borrowed(&number.to_le_bytes()))?;
        assert_eq!(next()?.bytes(), number.to_le_bytes());
    }
    for number in 0..unmatched {
        endpoint.send(
            Message::new(vec![0; 8]).tag(number).level(selvedge::CompletionLevel::Delivery),
        )?;
        next()?;
    }
    println!("{echoes} echoed, {unmatched} delivered unmatched");
    while events.wait(None)?.is_some_and(|event| matches!(event.kind, EventKind::Connected { .. }))
    {
    }
    Ok(())
}
