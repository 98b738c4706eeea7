//! Endpoints, peers and runtimes that end.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use selvedge::tokio::{Endpoint, Events, Listener};
use selvedge::{EndpointOptions, EndpointType, Error, EventKind, Receive, Result};
use tokio::runtime::{Handle, Runtime};

use crate::rig::*;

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
fn a_dropped_send_outlasts_its_endpoint_or_runtime_for_a_late_receiver() {
    let late_receiver = |name: String, keeps_endpoint: bool| {
        let (home, away, fabric) = (current_thread(), multi_thread(), Fabric(name));
        let open = async || Endpoint::open(&fabric.domain(EndpointType::Rdm)?);
        let (alice, bob) = (home.block_on(open())?, away.block_on(open())?);
        let to_bob = alice.peers().insert(bob.address())?;
        home.block_on(async { start(pin!(alice.send(numbered(1, LONG).to(to_bob)))).await });
        let received = away.spawn(async move {
            // Later than the second that an endpoint with nothing to lose gets.
            tokio::time::sleep(Duration::from_millis(1500)).await;
            bob.recv(Receive::pooled(LONG)).await
        });
        let _kept = keeps_endpoint.then_some(alice);
        drop(home);
        assert_eq!(number_in(away.block_on(received).unwrap()?.bytes()), 1);
        Ok(())
    };
    std::thread::scope(|scope| {
        for (name, keeps) in provider_names().iter().flat_map(|name| [(name, false), (name, true)])
        {
            let (case, name) = (format!("{name}, {keeps}"), name.clone());
            scope.spawn(move || watched(&case, move || late_receiver(name, keeps)));
        }
    });
}

#[test]
fn endpoints_of_a_runtime_that_ends_do_not_wait_for_each_other() {
    for name in provider_names() {
        watched(&name.clone(), move || {
            let home = current_thread();
            let pairs = home.block_on(async {
                // Whichever endpoint closes first, some sender's comes before its receiver's.
                let pairs = [Fabric(name.clone()).pair()?, Fabric(name).pair()?];
                for (Pair { alice, bob, .. }, swap) in pairs.iter().zip([false, true]) {
                    let (from, to) = if swap { (bob, alice) } else { (alice, bob) };
                    let peer = from.peers().insert(to.address())?;
                    start(pin!(from.send(numbered(1, LONG).to(peer)))).await;
                    until(|| to.statistics().unwrap().unexpected_bytes > 0).await;
                }
                Ok::<_, Error>(pairs)
            })?;
            assert_ends_before_its_patience(home);
            drop(pairs);
            Ok(())
        });
    }
}

#[test]
fn closing_does_not_wait_to_greet_a_busy_peer() {
    everywhere(|fabric| async move {
        let Pair { alice, .. } = fabric.pair()?;
        let domain = fabric.domain(EndpointType::Rdm)?;
        let busy = domain.endpoint(EndpointOptions::new(&domain.completion_queue(1)?))?;
        let from = alice.peers().insert(busy.address())?;
        start(pin!(alice.recv(Receive::pooled(8).from(from)))).await;
        // A drop closes in the same way, but on the runtime's thread.
        alice.close(2 * WATCHDOG).await
    });
}

fn assert_ends_before_its_patience(runtime: Runtime) {
    let (done, ended) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        drop(runtime);
        done.send(())
    });
    assert!(ended.recv_timeout(Duration::from_secs(50)).is_ok(), "it waited out its minute");
}
#[test]
fn dropped_endpoints_do_not_wait_for_each_others_receives() {
    let home = current_thread();
    let open = async {
        let Pair { alice, bob, to_bob, .. } = Fabric(provider_names().remove(0)).pair()?;
        let to_alice = bob.peers().insert(alice.address())?;
        start(pin!(alice.send(numbered(1, LONG).to(to_bob)))).await;
        start(pin!(bob.send(numbered(2, LONG).to(to_alice)))).await;
        Ok::<_, Error>((alice, bob))
    };
    let _endpoints = home.block_on(open).unwrap();
    assert_ends_before_its_patience(home);
}
