//! Counts, in all and by peer.

use std::pin::pin;

use selvedge::tokio::Endpoint;
use selvedge::{Access, Atomic, AtomicOp, Memory, Receive, Rma, Statistics};

use crate::rig::*;

fn of_peer(endpoint: &Endpoint, peer: &Endpoint) -> Statistics {
    let mut all = endpoint.peer_statistics().unwrap().into_iter();
    all.find(|(address, _)| address == peer.address()).unwrap().1
}

#[test]
fn rma_and_failures_count_for_their_peer_and_outlive_it_in_the_totals() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, bobs_domain } = fabric.pair()?;
        let region = bobs_domain.register(Memory::new(64)?, Access::all())?;
        let rma = |len| Rma::new(vec![0; len], region.token().at(0)).to(to_bob);
        for _ in 0..3 {
            alice.read(rma(10)).await?;
        }
        alice.write(rma(7)).await?;
        alice.write(rma(65)).await.unwrap_err();
        alice.atomic(Atomic::new(AtomicOp::Sum, &[1u64], region.token().at(0)).to(to_bob)).await?;

        let figures = |it: Statistics| {
            [it.reads, it.bytes_read, it.writes, it.bytes_written, it.atomics, it.failures]
        };
        assert_eq!(figures(of_peer(&alice, &bob)), [3, 30, 1, 7, 1, 1]);
        assert_eq!(alice.statistics()?.peers, 1);
        drop(bob);
        until(|| alice.statistics().unwrap().peers == 0).await;
        assert_eq!(figures(alice.statistics()?), [3, 30, 1, 7, 1, 1]);
        Ok(())
    });
}

#[test]
fn gauges_show_who_waits_for_whom() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, bobs_domain } = fabric.pair()?;
        let (carol, to_alice) =
            (Endpoint::open(&bobs_domain)?, bob.peers().insert(alice.address())?);
        carol.send(numbered(0, 8).to(carol.peers().insert(bob.address())?).tag(1)).await?;
        let mut send = pin!(alice.send(numbered(1, LONG).to(to_bob).tag(1)));
        start(send.as_mut()).await;
        let _waiting = [
            bob.receiver(Receive::pooled(8).from(to_alice).tag(2), 3)?,
            bob.receiver(Receive::pooled(8).tag(3), 2)?,
        ];
        until(|| bob.statistics().unwrap().unmatched_messages == 2).await;

        let figures =
            |it: Statistics| [it.posted_receives, it.unmatched_messages, it.messages_received];
        assert_eq!(figures(bob.statistics()?), [5, 2, 0]);
        assert_eq!(
            [&alice, &carol].map(|peer| figures(of_peer(&bob, peer))),
            [[3, 1, 1], [0, 1, 1]]
        );
        assert_eq!(
            [alice.statistics()?.pending_sends, of_peer(&alice, &bob).pending_sends],
            [1, 1]
        );
        Ok(())
    });
}
