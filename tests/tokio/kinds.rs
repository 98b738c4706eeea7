//! Injects, peeks, multi-receives, counters and groups, also when their futures are dropped.

use std::pin::pin;

use selvedge::tokio::{Counter, Endpoint, Group};
use selvedge::{AtomicOp, Counted, EndpointType, GroupOptions, Message, Peek, Receive};

use crate::rig::*;

#[test]
fn injects_wait_for_room_and_keep_their_order() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.cramped_pair()?;
        let all = Vec::from_iter((0..50u64).map(u64::to_ne_bytes));
        let injects =
            all.iter().map(|bytes| alice.inject(Message::borrowed(&bytes[..]).to(to_bob)));
        let mut injects = Vec::from_iter(injects.map(Box::pin));
        let inject = async { futures_util::future::try_join_all(injects.drain(..)).await };
        let receive = async {
            for number in 0..50 {
                assert_eq!(number_in(bob.recv(Receive::pooled(8)).await?.bytes()), number);
            }
            Ok(())
        };
        tokio::try_join!(inject, receive).map(drop)
    });
}

#[test]
fn a_peek_waits_for_its_message_and_a_dropped_one_claims_nothing() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        let mut dropped = Box::pin(bob.peek(Peek::new().tag(1).claim()));
        start(dropped.as_mut()).await;
        let (peeked, sent) = tokio::join!(
            bob.peek(Peek::new().tag(1)),
            alice.send(numbered(7, 24).to(to_bob).tag(1))
        );
        assert_eq!((peeked?.len(), sent?.len()), (24, 24));
        drop(dropped);
        assert_eq!(number_in(bob.recv(Receive::pooled(24).tag(1)).await?.bytes()), 7);

        let discard =
            async { bob.discard(bob.peek(Peek::new().tag(2).claim()).await?.claim().unwrap()) };
        let (discarded, sent) =
            tokio::join!(discard, alice.send(numbered(8, LONG).to(to_bob).tag(2)));
        sent?;
        discarded
    });
}

#[test]
fn a_dropped_multi_receive_loses_no_message() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        let mut messages = bob.recv_multi(Receive::multi(vec![0; 4096], 64))?;
        for number in 0..4 {
            alice.send(numbered(number, 8).to(to_bob)).await?;
        }
        until_received(&bob, 4).await;
        assert_eq!(number_in(messages.next().await.unwrap()?.bytes()), 0);
        drop(messages);
        for number in 1..4 {
            assert_eq!(number_in(bob.recv(Receive::pooled(8)).await?.bytes()), number);
        }
        Ok(())
    });
}

#[test]
fn a_discarding_receive_that_was_dropped_lets_a_long_send_end() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        start(pin!(bob.recv_or_discard(Receive::pooled(LONG).tag(1)))).await;
        alice.send(numbered(1, LONG).to(to_bob).tag(1)).await?;
        alice.send(numbered(2, 8).to(to_bob).tag(1)).await?;
        assert_eq!(number_in(bob.recv(Receive::pooled(LONG).tag(1)).await?.bytes()), 2);
        Ok(())
    });
}

#[test]
fn a_counter_is_awaited_again_after_a_dropped_wait() {
    everywhere(|fabric| async move {
        let Pair { alice, bobs_domain: domain, .. } = fabric.pair()?;
        let received = domain.counter()?;
        let bob = Endpoint::builder(&domain)
            .options(|o| o.counter(Counted::Receives, &received))
            .open()?;
        let (mut counter, _messages) =
            (Counter::new(&received)?, bob.receiver(Receive::pooled(8), 4)?);
        start(pin!(counter.wait(1))).await;
        let to_bob = alice.peers().insert(bob.address())?;
        let send = async |number| alice.send(numbered(number, 8).to(to_bob)).await.unwrap();
        assert_eq!(tokio::join!(counter.wait(2), send(0), send(1)).0?, 2);
        Ok(())
    });
}

#[test]
fn a_dropped_collective_goes_on_for_the_other_member() {
    everywhere(|fabric| async move {
        let domain = fabric.domain(EndpointType::Rdm)?;
        let (endpoints, options) =
            ([Endpoint::open(&domain)?, Endpoint::open(&domain)?], GroupOptions::new());
        let join = |rank| {
            Group::join(&domain, &endpoints[rank], rank, 2, endpoints[0].address(), &options)
        };
        let (mut first, mut second) = tokio::try_join!(join(0), join(1))?;
        let (mut kept, mut sum) = ([1u64], [2u64]);
        start(pin!(first.allreduce(AtomicOp::Sum, &mut kept))).await;
        second.allreduce(AtomicOp::Sum, &mut sum).await?;
        assert_eq!((kept, sum), ([1], [3]));
        let (all, _) = tokio::try_join!(first.allgather(b"a"), second.allgather(b"b"))?;
        assert_eq!(all, [b"a", b"b"]);
        let member = async |group: &mut Group| {
            let mut reversed = group.split(Some(0), 1 - group.rank()).await?.unwrap();
            let rank = reversed.rank() as u8;
            let mut swapped = reversed.alltoall(&[[rank], [rank + 10]]).await?.concat();
            let block = reversed.reduce_scatter(AtomicOp::Max, &swapped).await?;
            reversed.reduce(0, AtomicOp::Sum, &mut swapped).await?;
            let parts = reversed.gather(1, &[swapped, block].concat()).await?;
            reversed.scatter(1, parts.as_deref()).await
        };
        assert_eq!(
            tokio::try_join!(member(&mut first), member(&mut second))?,
            (vec![10, 11, 11], vec![10, 12, 10])
        );
        Ok(())
    });
}
