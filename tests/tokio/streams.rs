//! Receivers and queues as streams.

use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use selvedge::tokio::{Completions, Endpoint};
use selvedge::{
    Access, CompletionLevel, DomainOptions, EndpointOptions, EndpointType, Error, Hints, Memory,
    Receive, Rma, discover,
};
use tokio::time::timeout;

use crate::rig::*;

#[test]
fn a_receiver_waits_out_a_full_pool_and_goes_on_after_a_truncation() {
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
        // This one arrives behind it, and needs no pool.
        alice.send(numbered(0, 8).to(to_bob).tag(9)).await?;
        bob.recv(Receive::new(vec![0; 8]).tag(9)).await?;
        assert!(timeout(Duration::from_millis(20), receiver.next()).await.is_err());
        drop(hoard);

        let cut = receiver.next().await.unwrap().unwrap_err().error;
        assert_eq!(cut, Error::truncated(LONG + 1, LONG));
        send.await?;
        alice.send(numbered(2, LONG).to(to_bob)).await?;
        assert_eq!(number_in(receiver.next().await.unwrap()?.bytes()), 2);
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

#[test]
fn an_endpoint_answers_while_its_runtime_is_blocked() {
    everywhere(|fabric| async move {
        let Pair { bob, .. } = fabric.pair()?;
        let domain = fabric.domain(EndpointType::Rdm)?;
        let queue = domain.completion_queue(1)?;
        let plain = domain.endpoint(EndpointOptions::new(&queue))?;
        let to_bob = plain.peers().insert(bob.address())?;
        plain.send(numbered(1, 8).to(to_bob).level(CompletionLevel::Delivery))?;
        queue.next(None)?.unwrap().into_result()?;
        assert_eq!(number_in(bob.recv(Receive::pooled(8)).await?.bytes()), 1);
        Ok(())
    });
}
