//! Posts that wait for room.

use std::pin::pin;

use futures_util::future::join_all;
use selvedge::tokio::Endpoint;
use selvedge::{Access, Atomic, AtomicOp, Buffer, Error, Failure, Memory, Receive, Result, Rma};

use crate::rig::*;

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
        let numbers = |results: Vec<Result<Buffer, Failure>>| {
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
