//! What becomes of an operation whose future is dropped.

use std::pin::pin;
use std::sync::Arc;

use futures_util::future::poll_immediate;
use selvedge::tokio::Endpoint;
use selvedge::{
    Access, Buffer, CompletionKind, CompletionQueue, EndpointOptions, EndpointType, Error, Memory,
    Message, Receive, Result, Rma, SharedBuffer,
};

use crate::rig::*;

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
        assert_eq!(cut.error, Error::truncated(16, 10));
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
fn a_stalled_senders_message_holds_up_no_later_receive() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        // It moves only while its queue is read.
        let domain = fabric.domain(EndpointType::Rdm)?;
        let queue = domain.completion_queue(8)?;
        let stalled = domain.endpoint(EndpointOptions::new(&queue))?;
        let halves = [numbered(1, LONG).payload, vec![1; LONG].into()];
        let to = stalled.peers().insert(bob.address())?;
        stalled.send(Message::new(Buffer::chain(halves)).to(to))?;
        let drive = || _ = queue.read(&mut Vec::new(), 1).unwrap();
        until(|| {
            drive();
            bob.statistics().unwrap().unexpected_bytes > 0
        })
        .await;

        let receive = || bob.recv(Receive::pooled(2 * LONG));
        start(pin!(receive())).await;
        alice.send(numbered(2, 8).to(to_bob)).await?;
        assert_eq!(number_in(receive().await?.bytes()), 2);

        let resumed = until(|| {
            drive();
            bob.statistics().unwrap().messages_received == 2
        });
        let ((), late) = tokio::join!(resumed, receive());
        assert_eq!(number_in(late?.bytes()), 1);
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
        let refused = failed.into_result().unwrap_err();
        assert_eq!(number_in(refused.buffer.as_ref().unwrap()), 4);
        assert!(is_peer_gone(refused));
        Ok(())
    });
}

/// A sender that moves only while it is driven.
struct Manual {
    queue: Arc<dyn CompletionQueue>,
    endpoint: Arc<dyn selvedge::Endpoint>,
}

impl Manual {
    /// Sends `bob` a message of `2 * LONG` bytes with the number 1, and a short one with 2. It
    /// returns when `bob` has heard of both, and the first can't arrive until this is driven.
    async fn stall(fabric: &Fabric, bob: &Endpoint) -> Result<Self> {
        let domain = fabric.domain(EndpointType::Rdm)?;
        let queue = domain.completion_queue(8)?;
        let endpoint = domain.endpoint(EndpointOptions::new(&queue))?;
        let (to_bob, this) = (endpoint.peers().insert(bob.address())?, Self { queue, endpoint });
        // A chain can't be copied in one step, on any provider.
        let halves = [numbered(1, LONG).payload, vec![1; LONG].into()];
        for message in [Message::new(Buffer::chain(halves)), numbered(2, 8), numbered(0, 8).tag(9)]
        {
            this.endpoint.send(message.to(to_bob))?;
        }
        this.drive(bob.recv(Receive::pooled(8).tag(9))).await?;
        Ok(this)
    }

    async fn drive<T>(&self, future: impl Future<Output = T>) -> T {
        let drive = until(|| self.queue.read(&mut Vec::new(), 8).is_err());
        tokio::select! {
            output = future => output,
            () = drive => panic!("the queue can't be read"),
        }
    }
}

#[test]
fn a_stalled_senders_message_holds_up_no_receiver() {
    everywhere(|fabric| async move {
        for depth in [1, 4] {
            let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
            let stalled = Manual::stall(&fabric, &bob).await?;
            let mut receiver = bob.receiver(Receive::pooled(2 * LONG), depth)?;
            alice.send(numbered(3, 8).to(to_bob)).await?;
            assert_eq!(number_in(receiver.next().await.unwrap()?.bytes()), 3);
            for number in [1, 2] {
                assert_eq!(
                    number_in(stalled.drive(receiver.next()).await.unwrap()?.bytes()),
                    number
                );
            }
        }
        Ok(())
    });
}

#[test]
fn a_receiver_dropped_in_mid_transfer_keeps_the_order() {
    everywhere(|fabric| async move {
        let Pair { bob, .. } = fabric.pair()?;
        let stalled = Manual::stall(&fabric, &bob).await?;
        drop(bob.receiver(Receive::pooled(2 * LONG), 4)?);
        let mut receiver = bob.receiver(Receive::pooled(2 * LONG), 4)?;
        for number in [1, 2] {
            assert_eq!(number_in(stalled.drive(receiver.next()).await.unwrap()?.bytes()), number);
        }
        Ok(())
    });
}

#[test]
fn a_buffer_dropped_in_mid_transfer_keeps_the_order() {
    everywhere(|fabric| async move {
        let own = || Receive::new(vec![0; 2 * LONG]);
        let pooled = || Receive::pooled(2 * LONG);
        for next in [own, pooled] {
            let Pair { bob, .. } = fabric.pair()?;
            let stalled = Manual::stall(&fabric, &bob).await?;
            start(pin!(bob.recv(own()))).await;
            for number in [1, 2] {
                assert_eq!(number_in(stalled.drive(bob.recv(next())).await?.bytes()), number);
            }
        }
        let Pair { bob, .. } = fabric.pair()?;
        let stalled = Manual::stall(&fabric, &bob).await?;
        start(pin!(bob.recv(own()))).await;
        let mut receiver = bob.receiver(pooled(), 4)?;
        for number in [1, 2] {
            assert_eq!(number_in(stalled.drive(receiver.next()).await.unwrap()?.bytes()), number);
        }
        Ok(())
    });
}

#[test]
fn a_loop_of_time_outs_gets_past_a_stalled_sender_and_keeps_its_order() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        let own = || bob.recv(Receive::new(vec![0; 2 * LONG]));
        let stalled = Manual::stall(&fabric, &bob).await?;
        for _ in 0..3 {
            start(pin!(own())).await;
        }
        alice.send(numbered(3, 8).to(to_bob)).await?;
        assert_eq!(number_in(own().await?.bytes()), 3);
        let (first, second) = stalled.drive(async { tokio::join!(own(), own()) }).await;
        assert_eq!([first?, second?].map(|entry| number_in(entry.bytes())), [1, 2]);
        Ok(())
    });
}

#[test]
fn a_dropped_receives_message_goes_to_the_oldest_that_waits() {
    everywhere(|fabric| async move {
        let Pair { bob, bobs_domain, .. } = fabric.pair()?;
        let own = || bob.recv(Receive::new(vec![0; 2 * LONG]));
        let stalled = Manual::stall(&fabric, &bob).await?;
        start(pin!(own())).await;
        let mut first = pin!(own());
        start(first.as_mut()).await;
        // With no await, so that the long message has arrived but its entry is unread.
        let beside_bob = bobs_domain.completion_queue(1)?;
        while bob.statistics()?.messages_received < 3 {
            beside_bob.read(&mut Vec::new(), 1)?;
            stalled.queue.read(&mut Vec::new(), 8)?;
        }
        assert_eq!(number_in(own().await?.bytes()), 2);
        assert_eq!(number_in(first.await?.bytes()), 1);
        Ok(())
    });
}

#[test]
fn a_dropped_receivers_messages_go_ahead_of_those_that_others_hold() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        let first = bob.receiver(Receive::pooled(8), 2)?;
        let mut own = pin!(bob.recv(Receive::new(vec![0; 32])));
        start(own.as_mut()).await;
        let mut second = bob.receiver(Receive::pooled(8), 2)?;
        for number in 0..6 {
            alice.send(numbered(number, 8).to(to_bob)).await?;
        }
        until_received(&bob, 5).await;
        drop(first);

        let mut entry = own.await?;
        assert_eq!((number_in(entry.bytes()), entry.take_buffer().unwrap().len()), (0, 32));
        for number in 1..6 {
            assert_eq!(number_in(second.next().await.unwrap()?.bytes()), number);
        }
        Ok(())
    });
}

#[test]
fn a_report_of_undelivered_messages_is_no_posts_result() {
    everywhere(|fabric| async move {
        // The endpoint's context is 0, as is the adapter's for its first operation.
        let Pair { alice, bob, to_bob, bobs_domain } = fabric.pair()?;
        let mut receive = pin!(alice.recv(Receive::pooled(8)));
        start(receive.as_mut()).await;
        // A listener turns a connectionless caller away. On shm, a send completes before that.
        let listener = bobs_domain.listen(None, &bobs_domain.event_queue()?)?;
        let wrong = alice.peers().insert(listener.address())?;
        if alice.send(numbered(1, 8).to(wrong)).await.is_ok() {
            let report = alice.completions().next().await.unwrap()?;
            assert!(matches!(report.error(), Some(Error::Undelivered { messages: 1, .. })));
        }
        bob.send(numbered(2, 8).to(bob.peers().insert(alice.address())?)).await?;
        assert_eq!(receive.await?.peer(), Some(to_bob));
        Ok(())
    });
}

#[test]
fn a_dropped_receivers_message_stays_its_senders_after_another_takes_the_address() {
    everywhere(|fabric| async move {
        let Pair { alice, bob, to_bob, .. } = fabric.pair()?;
        let mut receiver = bob.receiver(Receive::pooled(8), 4)?;
        for number in 0..2 {
            alice.send(numbered(number, 8).to(to_bob)).await?;
        }
        until_received(&bob, 2).await;
        let from_alice = bob.insert_sender(&receiver.next().await.unwrap()?)?;
        drop(receiver);

        let address = alice.address().clone();
        alice.close(WATCHDOG).await?;
        until(|| bob.peers().lookup(from_alice.unwrap()).is_err()).await;
        let carol = Endpoint::bind(&fabric.domain(EndpointType::Rdm)?, &address)?;
        let to_bob = carol.peers().insert(bob.address())?;
        for tag in [Some(1), None] {
            carol.send(numbered(2, 8).to(to_bob).tag(tag)).await?;
        }
        let from_carol = bob.insert_sender(&bob.recv(Receive::pooled(8).tag(1)).await?)?;
        for (sender, number) in [(from_carol, 2), (from_alice, 1)] {
            assert_eq!(number_in(bob.recv(Receive::pooled(8).from(sender)).await?.bytes()), number);
        }
        Ok(())
    });
}
