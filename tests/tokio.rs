//! The tokio adapter, on each provider that needs no device and on both kinds of runtime.
#![cfg(feature = "tokio")]

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::future::{join_all, poll_immediate};
use futures_util::{FutureExt, StreamExt};
use selvedge::tokio::{Completions, Endpoint, Events, Listener};
use selvedge::{
    Access, AccessFault, Atomic, AtomicOp, Buffer, Completion, CompletionKind, Domain,
    DomainOptions, EndpointOptions, EndpointType, Error, EventKind, Hints, Memory, Message, PeerId,
    Receive, Refused, Result, Rma, SharedBuffer, discover, open, providers,
};
use tokio::runtime::{self, Handle, Runtime};
use tokio::task::{JoinSet, coop, yield_now};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const WATCHDOG: Duration = Duration::from_secs(120);
/// Over every provider's eager limit.
const LONG: usize = 1 << 20;

fn provider_names() -> Vec<String> {
    let names = providers().into_iter().map(|provider| provider.name().to_owned());
    let names: Vec<_> = names.filter(|name| ["shm", "tcp", "scif"].contains(&&**name)).collect();
    assert!(!names.is_empty());
    names
}

fn current_thread() -> Runtime {
    runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

fn multi_thread() -> Runtime {
    runtime::Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap()
}

/// Runs `body` on a thread of its own, so that even a blocked runtime fails the test.
fn watched(case: &str, body: impl FnOnce() -> Result<()> + Send + 'static) {
    let (done, outcome) = mpsc::channel();
    std::thread::spawn(move || done.send(body()));
    assert_eq!(outcome.recv_timeout(WATCHDOG), Ok(Ok(())), "{case}");
}

/// Spawning the test also shows that its futures are `Send`.
fn everywhere<F: Future<Output = Result<()>> + Send + 'static>(test: fn(Fabric) -> F) {
    for name in provider_names() {
        for runtime in [current_thread(), multi_thread()] {
            let case = format!("{name}, {:?}", runtime.handle().runtime_flavor());
            let test = test(Fabric(name.clone()));
            watched(&case, move || runtime.block_on(runtime.spawn(test)).unwrap());
        }
    }
}

struct Fabric(String);

/// Two endpoints, each in its own domain.
struct Pair {
    alice: Endpoint,
    bob: Endpoint,
    to_bob: PeerId,
    bobs_domain: Arc<dyn Domain>,
}

impl Fabric {
    fn domain(&self, kind: EndpointType) -> Result<Arc<dyn Domain>> {
        open(&Hints::new().provider(&self.0).endpoint_type(kind))
    }

    fn pair(&self) -> Result<Pair> {
        self.pair_with(4096, |options| options)
    }

    fn cramped_pair(&self) -> Result<Pair> {
        self.pair_with(1, |options| options.send_depth(1).peer_depth(1).recv_depth(1))
    }

    fn pair_with(
        &self,
        size: usize,
        change: fn(EndpointOptions) -> EndpointOptions,
    ) -> Result<Pair> {
        let open = |domain| Endpoint::builder(domain).queue_size(size).options(change).open();
        let domains = [self.domain(EndpointType::Rdm)?, self.domain(EndpointType::Rdm)?];
        let (alice, bob) = (open(&domains[0])?, open(&domains[1])?);
        let to_bob = alice.peers().insert(bob.address())?;
        Ok(Pair { alice, bob, to_bob, bobs_domain: domains[1].clone() })
    }
}

fn numbered(number: u64, len: usize) -> Message {
    let mut bytes = vec![number as u8; len];
    bytes[..8].copy_from_slice(&number.to_ne_bytes());
    Message::new(bytes)
}

fn number_in(bytes: &[u8]) -> u64 {
    let number = u64::from_ne_bytes(bytes[..8].try_into().unwrap());
    assert!(bytes[8..].iter().all(|byte| *byte == number as u8), "message {number} is damaged");
    number
}

/// Polls a future once, which posts its operation, and checks that it has to wait.
async fn start(future: Pin<&mut impl Future>) {
    assert!(poll_immediate(coop::unconstrained(future)).await.is_none());
}

async fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(1)).await;
    }
}

async fn until_received(endpoint: &Endpoint, count: u64) {
    until(|| endpoint.statistics().unwrap().messages_received >= count).await;
}

fn is_peer_gone(error: impl Into<Error>) -> bool {
    matches!(error.into(), Error::PeerGone { .. })
}

#[test]
fn a_reply_reaches_an_unknown_sender_and_buffers_come_back() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        let sent = alice.send(numbered(1, 20).to(to_bob).tag(5).data(6).unreported()).await?;
        assert_eq!(number_in(&sent), 1);

        let mut request = bob.recv(Receive::new(vec![0; 64]).ignore(7).context(9)).await?;
        assert_eq!((request.tag(), request.data(), request.context()), (Some(5), Some(6), 9));
        assert_eq!((request.len(), request.take_buffer().unwrap().len()), (20, 64));

        let reply = bob.send(numbered(2, LONG).to(bob.sender(&request)?));
        let (_, reply) = tokio::try_join!(reply, alice.recv(Receive::pooled(LONG).from(to_bob)))?;
        assert_eq!((number_in(reply.bytes()), reply.len()), (2, LONG));
        Ok(())
    });
}

#[test]
fn failures_give_the_buffer_back() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, bobs_domain } = fabric.pair()?;
        let parts = |refused: Refused| (refused.error, refused.buffer.unwrap().len());

        let nameless = alice.send(numbered(0, 11)).await.unwrap_err();
        assert!(matches!(parts(nameless), (Error::Invalid(_), 11)));
        let multi = bob.recv(Receive::multi(vec![0; 12], 1)).await.unwrap_err();
        assert!(matches!(parts(multi), (Error::Unsupported(_), 12)));

        alice.send(numbered(0, 20).to(to_bob)).await?;
        let cut = bob.recv(Receive::new(vec![0; 13])).await.unwrap_err();
        assert_eq!(parts(cut), (Error::Truncated { len: 20, room: 13 }, 13));

        let region = bobs_domain.register(Memory::new(64)?, Access::READ)?;
        let write = alice.write(Rma::new(vec![0; 14], region.token().at(0)).to(to_bob));
        assert_eq!(parts(write.await.unwrap_err()), (Error::Access(AccessFault::Rights), 14));
        let crooked = Atomic::new(AtomicOp::Read, &[0u64], region.token().at(1)).fetch(vec![0; 15]);
        let crooked = alice.atomic(crooked.to(to_bob)).await.unwrap_err();
        assert!(matches!(parts(crooked), (Error::Invalid(_), 15)));
        Ok(())
    });
}

#[test]
fn misuse_is_an_error() {
    let domain = Fabric(provider_names().remove(0)).domain(EndpointType::Rdm).unwrap();
    assert!(Endpoint::open(&domain).unwrap_err().to_string().contains("inside a tokio runtime"));
    everywhere(|fabric| async move {
        let Pair { bob, bobs_domain: domain, .. } = fabric.pair()?;
        assert!(bob.receiver(Receive::pooled(8), 0).is_err());
        assert!(bob.receiver(Receive::new(vec![0; 8]), 1).is_err());
        assert!(matches!(Endpoint::bind(&domain, bob.address()), Err(Error::AddressInUse(_))));

        let queue = domain.completion_queue(8)?;
        assert!(Endpoint::builder(&domain).options(|o| o.recv_queue(&queue)).open().is_err());
        let _stream = Completions::new(&queue)?;
        assert!(Completions::new(&queue).unwrap_err().to_string().contains("already has a stream"));
        Ok(())
    });
}

/// Sends numbered messages, a few of them long, and lets the receiving side run dry between bursts.
async fn race_against_time_outs(
    Pair { alice, bob, to_bob, .. }: Pair,
    count: u64,
    mut receive_by: impl AsyncFnMut(Instant) -> Option<Result<Completion, Refused>>,
) -> Result<()> {
    const BURST: u64 = 50;
    let (caught_up, mut progress) = tokio::sync::watch::channel(0);
    let sender = tokio::spawn(async move {
        for first in (0..count).step_by(BURST as usize) {
            progress.wait_for(|received| *received == first).await.unwrap();
            let len = |number| if number % 997 == 0 { LONG / 4 } else { 8 };
            let send = |number| alice.send(numbered(number, len(number)).to(to_bob));
            let sent = join_all((first..first + BURST).map(send).map(coop::unconstrained)).await;
            assert!(sent.iter().all(Result::is_ok));
        }
    });

    let long_ago = Instant::now() - Duration::from_secs(1);
    let (mut received, mut time_outs, mut in_a_row) = (0, 0, 0);
    while received < count {
        // A deadline that has passed fires at the first wait. The others race the arrival.
        let deadline = if in_a_row < 8 { long_ago } else { Instant::now() };
        if let Some(message) = receive_by(deadline).await {
            assert_eq!(number_in(message?.bytes()), received);
            (received, in_a_row) = (received + 1, 0);
        } else {
            (time_outs, in_a_row) = (time_outs + 1, in_a_row + 1);
            caught_up.send_replace(received);
            yield_now().await;
        }
    }
    sender.await.unwrap();
    assert!(time_outs >= count / BURST - 1, "only {time_outs} time-outs fired");
    assert!(receive_by(Instant::now()).await.is_none());
    assert_eq!(bob.statistics()?.messages_received, count);
    println!("{count} messages, {time_outs} time-outs");
    Ok(())
}

#[test]
fn a_receiver_raced_against_time_outs_loses_and_doubles_nothing() {
    everywhere(|fabric| async move {
        let pair = fabric.pair()?;
        let mut receiver = pair.bob.receiver(Receive::pooled(LONG), 16)?;
        let next = async move |deadline| timeout_at(deadline, receiver.next()).await.ok().flatten();
        race_against_time_outs(pair, 100_000, next).await
    });
}

#[test]
fn single_receives_raced_against_time_outs_lose_and_double_nothing() {
    everywhere(|fabric| async move {
        let pair = fabric.pair()?;
        let bob = pair.bob.clone();
        let next =
            async move |deadline| timeout_at(deadline, bob.recv(Receive::pooled(LONG))).await.ok();
        race_against_time_outs(pair, 100_000, next).await
    });
}

#[test]
fn a_new_receiver_for_each_message_loses_and_doubles_nothing() {
    everywhere(|fabric| async move {
        let pair = fabric.pair()?;
        let bob = pair.bob.clone();
        let next = async move |deadline| {
            let mut receiver = bob.receiver(Receive::pooled(LONG), 4).unwrap();
            timeout_at(deadline, receiver.next()).await.ok().flatten()
        };
        race_against_time_outs(pair, 10_000, next).await
    });
}

#[test]
fn a_dropped_receivers_messages_go_to_the_receives_that_want_them() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        let receiver = bob.receiver(Receive::pooled(64).ignore(!0), 8)?;
        for tag in 0..4 {
            alice.send(numbered(tag, 16).to(to_bob).tag(tag)).await?;
        }
        until_received(&bob, 4).await;
        drop(receiver);

        start(pin!(bob.recv(Receive::pooled(64)))).await;
        let to_alice = bob.peers().insert(alice.address())?;
        let own = Receive::new(vec![0; 99]).tag(2).from(to_alice).context(7);
        let mut two = bob.recv(own).await?;
        assert_eq!((number_in(two.bytes()), two.peer(), two.context()), (2, Some(to_alice), 7));
        assert_eq!(two.take_buffer().unwrap().len(), 99);

        let cut = bob.recv(Receive::pooled(10).tag(1)).await.unwrap_err();
        assert_eq!(cut.error, Error::Truncated { len: 16, room: 10 });
        for rest in [0, 3] {
            assert_eq!(number_in(bob.recv(Receive::pooled(64).ignore(!0)).await?.bytes()), rest);
        }
        start(pin!(bob.recv(Receive::pooled(64).ignore(!0)))).await;
        Ok(())
    });
}

#[test]
fn a_dropped_receives_message_wakes_one_that_already_waits() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.cramped_pair()?;
        let mut first = Box::pin(bob.recv(Receive::pooled(64)));
        start(first.as_mut()).await;
        alice.send(numbered(1, 8).to(to_bob)).await?;
        until_received(&bob, 1).await;
        let mut posted = pin!(bob.recv(Receive::new(vec![0; 32])));
        start(posted.as_mut()).await;
        drop(first);
        assert_eq!(number_in(posted.await?.bytes()), 1);

        let mut second = Box::pin(bob.recv(Receive::pooled(64)));
        start(second.as_mut()).await;
        alice.send(numbered(2, 8).to(to_bob)).await?;
        until_received(&bob, 2).await;
        let _takes_the_room = bob.receiver(Receive::pooled(8).tag(9), 1)?;
        let mut awaiting_room = pin!(bob.recv(Receive::new(vec![0; 32])));
        start(awaiting_room.as_mut()).await;
        drop(second);
        assert_eq!(number_in(awaiting_room.await?.bytes()), 2);
        Ok(())
    });
}

#[test]
fn a_receive_dropped_in_mid_transfer_leaves_the_message() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        for (number, ignored) in [(1, 0), (2, 1)] {
            // A chain can't be copied in one step, on any provider.
            let halves = [numbered(number, LONG).payload, vec![number as u8; LONG].into()];
            let mut send = pin!(alice.send(Message::new(Buffer::chain(halves)).to(to_bob).tag(4)));
            start(send.as_mut()).await;
            until(|| bob.statistics().unwrap().unexpected_bytes > 0).await;
            let receive = |ignored| bob.recv(Receive::pooled(2 * LONG).tag(4).ignore(ignored));
            let message = match poll_immediate(receive(0)).await {
                Some(at_once) => at_once?,
                None => receive(ignored).await?,
            };
            assert_eq!((number_in(message.bytes()), message.len()), (number, 2 * LONG));
            send.await?;
        }
        Ok(())
    });
}

#[test]
fn a_receiver_goes_on_after_a_truncation_and_a_full_pool() {
    everywhere(|fabric| async move {
        let Pair { alice, .. } = fabric.pair()?;
        let offer = discover(&Hints::new().provider(&fabric.0));
        let domain = offer.best()?.open_with(&DomainOptions::new().pool_cap(4 * LONG))?;
        let bob = Endpoint::open(&domain)?;
        let to_bob = alice.peers().insert(bob.address())?;
        let mut receiver = bob.receiver(Receive::pooled(LONG), 8)?;

        let hoard: Vec<_> = std::iter::from_fn(|| domain.alloc(LONG).ok()).collect();
        let mut send = pin!(alice.send(numbered(1, LONG + 1).to(to_bob)));
        start(send.as_mut()).await;
        until(|| bob.statistics().unwrap().unexpected_bytes > 0).await;
        let full = receiver.next().await.unwrap().unwrap_err();
        assert!(matches!(full.error, Error::PoolExhausted { .. }));
        drop(hoard);

        // Entries that the driver had yet to read may say so again.
        let cut = loop {
            match receiver.next().await.unwrap().unwrap_err().error {
                Error::PoolExhausted { .. } => {}
                other => break other,
            }
        };
        assert_eq!(cut, Error::Truncated { len: LONG + 1, room: LONG });
        send.await?;
        alice.send(numbered(2, LONG).to(to_bob)).await?;
        assert_eq!(number_in(receiver.next().await.unwrap()?.bytes()), 2);
        Ok(())
    });
}

#[test]
fn posts_wait_for_room_and_keep_their_order() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.cramped_pair()?;
        let len = |number| if number % 100 == 0 { LONG } else { 8 };
        let mut sends: Vec<_> =
            (0..1000).map(|n| Box::pin(alice.send(numbered(n, len(n)).to(to_bob)))).collect();
        for send in &mut sends {
            start(send.as_mut()).await;
        }
        let mut receiver = bob.receiver(Receive::pooled(LONG), 8)?;
        for number in 0..1000 {
            assert_eq!(number_in(receiver.next().await.unwrap()?.bytes()), number);
        }
        assert!(join_all(sends).await.iter().all(Result::is_ok));
        assert!(alice.statistics()?.stalls > 0 && bob.statistics()?.stalls > 0);
        Ok(())
    });
}

#[test]
fn rma_and_atomics_wait_for_room() {
    everywhere(|fabric| async move {
        let Pair { alice, bob: _bob, to_bob, bobs_domain } = fabric.cramped_pair()?;
        let region = bobs_domain.register(Memory::new(4096)?, Access::READ | Access::WRITE)?;
        let at = |place: u64| region.token().at(8 * place);
        let write = |n| alice.write(Rma::new(numbered(n, 8).payload, at(n)).to(to_bob));
        let read = |n| alice.read(Rma::new(vec![0; 8], at(n)).to(to_bob));
        let swap = |n: u64| {
            let swap = Atomic::new(AtomicOp::SwapIfEq, &[n + 1], at(n)).compare(&[n]);
            alice.atomic(swap.fetch(vec![0; 8]).to(to_bob))
        };
        let numbers = |results: Vec<Result<Buffer, Refused>>| {
            results.into_iter().map(|result| number_in(&result.unwrap()))
        };
        assert!(numbers(join_all((0..200).map(write)).await).eq(0..200));
        assert!(numbers(join_all((0..200).map(swap)).await).eq(0..200));
        assert!(numbers(join_all((0..200).map(read)).await).eq(1..201));
        assert!(alice.statistics()?.stalls > 0);
        Ok(())
    });
}

#[test]
fn a_stalled_peer_holds_up_no_other_and_its_removal_frees_its_line() {
    everywhere(|fabric| async move {
        let Pair { alice, bob: _stalled, to_bob, bobs_domain } = fabric.cramped_pair()?;
        let mut posted = pin!(alice.send(numbered(0, LONG).to(to_bob)));
        let mut awaiting_room = pin!(alice.send(numbered(1, 8).to(to_bob)));
        start(posted.as_mut()).await;
        start(awaiting_room.as_mut()).await;

        let carol = Endpoint::open(&bobs_domain)?;
        alice.send(numbered(2, 8).to(alice.peers().insert(carol.address())?)).await?;
        assert_eq!(number_in(carol.recv(Receive::pooled(8)).await?.bytes()), 2);

        alice.peers().remove(to_bob)?;
        assert!(is_peer_gone(posted.await.unwrap_err()));
        assert_eq!(awaiting_room.await.unwrap_err().error, Error::UnknownPeer(to_bob));
        Ok(())
    });
}

#[test]
fn a_dropped_send_goes_on_only_if_it_was_posted() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.cramped_pair()?;
        let payload = SharedBuffer::new(numbered(0, LONG).payload);
        start(pin!(alice.send(Message::new(payload.view()).to(to_bob)))).await;
        start(pin!(alice.send(numbered(1, 8).to(to_bob)))).await;
        let mut kept = pin!(alice.send(numbered(2, 8).to(to_bob)));
        start(kept.as_mut()).await;

        for number in [0, 2] {
            assert_eq!(number_in(bob.recv(Receive::pooled(LONG)).await?.bytes()), number);
        }
        kept.await?;
        assert!(payload.into_inner().is_ok(), "the dropped send's buffer is still held");
        Ok(())
    });
}

#[test]
fn dropped_rma_takes_effect_and_a_dropped_posts_failure_is_reported() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, bobs_domain } = fabric.pair()?;
        let region = bobs_domain.register(Memory::new(LONG)?, Access::READ | Access::WRITE)?;
        let whole = |buffer: Buffer| Rma::new(buffer, region.token().at(0)).to(to_bob);
        poll_immediate(alice.read(whole(Buffer::zeroed(LONG)))).await;
        poll_immediate(alice.write(whole(numbered(3, LONG).payload).data(8).fence())).await;
        let landed = bob.completions().next().await.unwrap()?;
        assert_eq!((landed.kind(), landed.data()), (CompletionKind::RemoteWrite, Some(8)));
        assert_eq!(number_in(&alice.read(whole(Buffer::zeroed(LONG))).await?), 3);

        start(pin!(alice.send(numbered(4, LONG).to(to_bob).context(44)))).await;
        drop(bob);
        let failed = alice.completions().next().await.unwrap()?;
        assert_eq!((failed.kind(), failed.context()), (CompletionKind::Send, 44));
        let refused = failed.ok().unwrap_err();
        assert_eq!(number_in(refused.buffer.as_ref().unwrap()), 4);
        assert!(is_peer_gone(refused));
        Ok(())
    });
}

#[test]
fn peers_writes_wait_for_a_stream_but_not_for_the_lack_of_one() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, bobs_domain } = fabric.pair_with(4, |options| options)?;
        let region = bobs_domain.register(Memory::new(8)?, Access::WRITE)?;
        let write = |n| alice.write(Rma::new(vec![1], region.token().at(0)).to(to_bob).data(n));
        for number in 0..100 {
            write(number).await?;
        }
        // This message's entry follows those of the writes.
        alice.send(numbered(0, 8).to(to_bob)).await?;
        bob.recv(Receive::pooled(8)).await?;

        let mut stream = bob.completions();
        let mut writes = pin!(async {
            for number in 100..300 {
                write(number).await.unwrap();
            }
        });
        assert!(timeout(Duration::from_millis(50), writes.as_mut()).await.is_err());
        let read = stream.by_ref().take(204).map(|entry| entry.unwrap().data().unwrap());
        let ((), read) = tokio::join!(writes, read.collect::<Vec<_>>());
        assert!(read.into_iter().eq(96..300));

        bob.close(WATCHDOG).await?;
        assert!(stream.next().await.is_none());
        Ok(())
    });
}

#[test]
fn a_departure_fails_only_what_names_the_peer() {
    everywhere(|fabric| async move {
        let Pair { alice: leaver, bobs_domain: domain, .. } = fabric.pair()?;
        let queue = domain.event_queue()?;
        let mut events = Events::new(&queue)?;
        let bob = Endpoint::builder(&domain).options(|o| o.events(&queue).peer_depth(1)).open()?;
        let to_leaver = bob.peers().insert(leaver.address())?;
        leaver.send(numbered(1, 8).to(leaver.peers().insert(bob.address())?).tag(1)).await?;
        until(|| bob.statistics().unwrap().unexpected_bytes > 0).await;

        let mut named = bob.receiver(Receive::pooled(8).tag(1).from(to_leaver), 4)?;
        let mut anyone = bob.receiver(Receive::pooled(8).tag(2), 4)?;
        let mut sends = [0, 1].map(|n| Box::pin(bob.send(numbered(n, LONG).to(to_leaver))));
        for send in &mut sends {
            start(send.as_mut()).await;
        }
        drop(leaver);

        assert!(join_all(sends).await.into_iter().all(|sent| is_peer_gone(sent.unwrap_err())));
        assert_eq!(number_in(named.next().await.unwrap()?.bytes()), 1);
        assert!(is_peer_gone(named.next().await.unwrap().unwrap_err()));
        assert!(named.next().await.is_none());
        let left = events.next().await.unwrap()?.kind;
        assert!(matches!(left, EventKind::PeerLeft { peer, .. } if peer == Some(to_leaver)));

        let carol = Endpoint::open(&domain)?;
        carol.send(numbered(2, 8).to(carol.peers().insert(bob.address())?).tag(2)).await?;
        assert_eq!(number_in(anyone.next().await.unwrap()?.bytes()), 2);
        Ok(())
    });
}

#[test]
fn a_connection_carries_messages_until_one_end_goes() {
    everywhere(|fabric| async move {
        let (near, far) = (fabric.domain(EndpointType::Msg)?, fabric.domain(EndpointType::Msg)?);
        let listener = Listener::bind(&far, None)?;
        let connect = Endpoint::builder(&near).private_data(b"hi").connect(listener.address());
        let accept =
            async { Endpoint::builder(&far).private_data(b"ho").accept(listener.request().await?) };
        let (client, server) = tokio::join!(connect, accept);
        let (client, server) = (client?, server?);
        assert_eq!((server.private_data(), client.private_data()), (&b"hi"[..], &b"ho"[..]));

        client.send(numbered(1, 8)).await?;
        let request = server.recv(Receive::pooled(8)).await?;
        for number in 0..10 {
            server.send(numbered(number, 8).to(server.sender(&request)?)).await?;
        }
        assert!(server.closed().now_or_never().is_none());
        drop(server);

        assert!(is_peer_gone(client.closed().await));
        let mut all: Vec<_> = client.receiver(Receive::pooled(8), 4)?.collect().await;
        assert!(is_peer_gone(all.pop().unwrap().unwrap_err()));
        assert!(all.into_iter().map(|message| number_in(message.unwrap().bytes())).eq(0..10));
        assert!(is_peer_gone(client.send(numbered(0, 8)).await.unwrap_err()));
        Ok(())
    });
}

#[test]
fn a_connect_can_be_rejected_given_up_or_find_nobody() {
    everywhere(|fabric| async move {
        let domain = fabric.domain(EndpointType::Msg)?;
        let listener = Listener::bind(&domain, None)?;
        let address = listener.address().clone();
        let connect = || Endpoint::builder(&domain).connect(&address);

        let (rejected, _) =
            tokio::join!(connect(), async { listener.request().await?.reject(b"no") });
        assert_eq!(rejected.unwrap_err().rejection.unwrap(), b"no");

        let mut given_up = Box::pin(connect());
        start(given_up.as_mut()).await;
        let request = listener.request().await?;
        drop(given_up);
        let cause = match Endpoint::builder(&domain).accept(request) {
            Ok(server) => server.closed().await,
            Err(error) => error,
        };
        assert!(is_peer_gone(cause));

        let mut unheard = pin!(connect());
        start(unheard.as_mut()).await;
        drop(listener);
        assert!(is_peer_gone(unheard.await.unwrap_err()));
        let nobody = connect().await.unwrap_err();
        assert!(nobody.rejection.is_none() && is_peer_gone(nobody));
        Ok(())
    });
}

#[test]
fn accepts_in_several_tasks_raced_against_time_outs_lose_no_connection() {
    everywhere(|fabric| async move {
        let domain = fabric.domain(EndpointType::Msg)?;
        let listener = Arc::new(Listener::bind(&domain, None)?);
        let (mut acceptors, time_outs) = (JoinSet::new(), Arc::new(AtomicU64::new(0)));
        for _ in 0..3 {
            let (listener, time_outs) = (listener.clone(), time_outs.clone());
            acceptors.spawn(async move {
                loop {
                    match timeout(Duration::ZERO, listener.accept()).await {
                        Ok(server) => drop(server.unwrap().send(numbered(7, 8)).await.unwrap()),
                        Err(_) => drop(time_outs.fetch_add(1, SeqCst)),
                    }
                }
            });
        }
        for _ in 0..20 {
            let before = time_outs.load(SeqCst);
            until(|| time_outs.load(SeqCst) > before).await;
            let client = Endpoint::connect(&domain, listener.address()).await?;
            assert_eq!(number_in(client.recv(Receive::pooled(8)).await?.bytes()), 7);
        }
        Ok(())
    });
}

#[test]
fn many_tasks_share_cramped_endpoints() {
    const TASKS: u64 = 8;
    const EACH: u64 = 1000;
    everywhere(|fabric| async move {
        let cramp = |options: EndpointOptions| options.send_depth(2).recv_depth(3);
        let Pair { alice, bob, to_bob, .. } = fabric.pair_with(2, cramp)?;
        let (mut senders, mut receivers) = (JoinSet::new(), JoinSet::new());
        for task in 0..TASKS {
            let (alice, bob) = (alice.clone(), bob.clone());
            senders.spawn(async move {
                for number in task * EACH..(task + 1) * EACH {
                    let len = if number % 50 == 0 { LONG / 4 } else { 8 };
                    alice.send(numbered(number, len).to(to_bob)).await.unwrap();
                }
            });
            receivers.spawn(async move {
                let mut numbers = Vec::new();
                while numbers.len() < EACH as usize {
                    let mut receive = pin!(bob.recv(Receive::pooled(LONG)));
                    // Half of the tasks give up at once, and leave their messages to the others.
                    let message = match poll_immediate(receive.as_mut()).await {
                        Some(message) => message,
                        None if task % 2 == 0 => receive.await,
                        None => {
                            yield_now().await;
                            continue;
                        }
                    };
                    numbers.push(number_in(message.unwrap().bytes()));
                }
                numbers
            });
        }
        senders.join_all().await;
        let mut numbers = receivers.join_all().await.concat();
        numbers.sort();
        assert!(numbers.into_iter().eq(0..TASKS * EACH));
        Ok(())
    });
}

#[test]
fn a_loop_of_ready_operations_lets_other_tasks_run() {
    everywhere(|fabric| async move {
        let Pair { alice, .. } = fabric.pair()?;
        let other = tokio::spawn(async {});
        while !other.is_finished() {
            assert!(alice.send(numbered(0, 8)).await.is_err());
        }
        Ok(())
    });
}

#[test]
fn closing_ends_every_operation_with_its_buffer() {
    everywhere(|fabric| async move {
        let Pair { alice, bob: _bob, to_bob, .. } = fabric.cramped_pair()?;
        let mut sends = [0, 1].map(|n| Box::pin(alice.send(numbered(n, LONG).to(to_bob))));
        let mut receives = [8, 8].map(|len| Box::pin(alice.recv(Receive::new(vec![0; len]))));
        for (send, receive) in sends.iter_mut().zip(&mut receives) {
            start(send.as_mut()).await;
            start(receive.as_mut()).await;
        }
        let mut receiver = alice.receiver(Receive::pooled(8), 2)?;
        assert!(matches!(alice.close(Duration::ZERO).await, Err(Error::TimedOut(_))));

        let sends = join_all(sends).await.into_iter().map(Result::unwrap_err);
        let receives = join_all(receives).await.into_iter().map(Result::unwrap_err);
        let ends: Vec<_> = sends.chain(receives).map(|r| (r.error, r.buffer.is_some())).collect();
        let expected = [Error::Cancelled, Error::Closed, Error::Cancelled, Error::Closed];
        assert_eq!(ends, expected.map(|error| (error, true)));
        assert!(receiver.next().await.is_none());
        assert_eq!(alice.closed().await, Error::Closed);
        Ok(())
    });
}

#[test]
fn dropping_the_handles_flushes_without_blocking_and_leaves_nothing() {
    everywhere(|fabric| async move {
        let tasks = || Handle::current().metrics().num_alive_tasks();
        let tasks_before = tasks();
        let Pair { alice, bob, to_bob, bobs_domain } = fabric.pair()?;
        let vectors = [&alice, &bob].map(|endpoint| Arc::downgrade(endpoint.peers()));

        // If the drop blocked, nothing could receive this in time.
        start(pin!(alice.send(numbered(1, LONG).to(to_bob)))).await;
        drop(alice);
        let (mut receiver, address) =
            (bob.receiver(Receive::pooled(LONG), 4)?, bob.address().clone());
        drop(bob);
        assert_eq!(number_in(receiver.next().await.unwrap()?.bytes()), 1);

        drop(receiver);
        drop(Endpoint::bind(&bobs_domain, &address)?);
        until(|| tasks() == tasks_before).await;
        until(|| vectors.iter().all(|vector| vector.strong_count() == 0)).await;
        Ok(())
    });
}

#[test]
fn a_runtimes_end_fails_the_futures_that_outlive_it() {
    for name in provider_names() {
        watched(&name.clone(), move || {
            let home = multi_thread();
            let (endpoint, listener) = home.block_on(async {
                let fabric = Fabric(name);
                let listener = Listener::bind(&fabric.domain(EndpointType::Msg)?, None)?;
                Ok::<_, Error>((fabric.pair()?.alice, listener))
            })?;
            current_thread().block_on(async {
                let mut receive = pin!(endpoint.recv(Receive::new(vec![0; 8])));
                start(receive.as_mut()).await;
                home.shutdown_background();
                let refused = receive.await.unwrap_err();
                assert_eq!((refused.error, refused.buffer.is_some()), (Error::Cancelled, true));
                assert!(listener.accept().await.unwrap_err().to_string().contains("shut down"));
            });
            Ok(())
        });
    }
}

#[test]
fn a_plain_queue_streams_every_entry_from_another_thread() {
    everywhere(|fabric| async move {
        let queue = fabric.domain(EndpointType::Rdm)?.completion_queue(8)?;
        queue.push(0)?;
        assert_eq!(Completions::new(&queue)?.next().await.unwrap()?.context(), 0);

        let stream = Completions::new(&queue)?.take(20_000).map(|entry| entry.unwrap().context());
        let pusher = std::thread::spawn(move || (0..20_000).try_for_each(|n| queue.push(n)));
        assert!(stream.collect::<Vec<_>>().await.into_iter().eq(0..20_000));
        pusher.join().unwrap()
    });
}
