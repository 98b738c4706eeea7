//! Receives raced against time-outs and each other.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::{join_all, poll_immediate};
use selvedge::{Completion, EndpointOptions, Failure, PeerId, Receive, Result};
use tokio::task::{JoinSet, coop, yield_now};
use tokio::time::{Instant, timeout_at};

use crate::rig::*;

/// The source for Bob's receives: Alice if she is to be `named`, or else anyone.
fn source_for(named: bool, pair: &Pair) -> Result<Option<PeerId>> {
    named.then(|| pair.bob.peers().insert(pair.alice.address())).transpose()
}

/// Sends numbered messages, a few of them long, and lets the receiving side run dry between bursts.
async fn race_against_time_outs(
    Pair { alice, bob, to_bob, .. }: Pair,
    count: u64,
    mut receive_by: impl AsyncFnMut(Instant) -> Option<Result<Completion, Failure>>,
) -> Result<()> {
    const BURST: u64 = 50;
    let len = |number: u64| if number.is_multiple_of(997) { LONG / 4 } else { 8 };
    // Her departure would fail a receive that names her.
    let _alice = alice.clone();
    let (caught_up, mut progress) = tokio::sync::watch::channel(0);
    let sender = tokio::spawn(async move {
        for first in (0..count).step_by(BURST as usize) {
            progress.wait_for(|received| *received == first).await.unwrap();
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
        for named in [true, false] {
            let pair = fabric.pair()?;
            let (bob, source) = (pair.bob.clone(), source_for(named, &pair)?);
            let next = async move |deadline| {
                timeout_at(deadline, bob.recv(Receive::pooled(LONG).from(source))).await.ok()
            };
            race_against_time_outs(pair, 100_000, next).await?;
        }
        Ok(())
    });
}

#[test]
fn receives_of_every_kind_raced_in_turn_keep_the_order() {
    everywhere(|fabric| async move {
        let pair = fabric.pair()?;
        let (bob, mut random) = (pair.bob.clone(), fastrand::Rng::with_seed(1));
        let next = async move |deadline| match random.u8(..3) {
            0 => timeout_at(deadline, bob.recv(Receive::new(vec![0; LONG / 4]))).await.ok(),
            1 => timeout_at(deadline, bob.recv(Receive::pooled(LONG))).await.ok(),
            _ => {
                let mut receiver = bob.receiver(Receive::pooled(LONG), 4).unwrap();
                timeout_at(deadline, receiver.next()).await.ok().flatten()
            }
        };
        race_against_time_outs(pair, 5000, next).await
    });
}

#[test]
fn a_new_receiver_for_each_message_loses_and_doubles_nothing() {
    everywhere(|fabric| async move {
        for named in [true, false] {
            let pair = fabric.pair()?;
            let (bob, source) = (pair.bob.clone(), source_for(named, &pair)?);
            let next = async move |deadline| {
                let mut receiver = bob.receiver(Receive::pooled(LONG).from(source), 4).unwrap();
                timeout_at(deadline, receiver.next()).await.ok().flatten()
            };
            race_against_time_outs(pair, 10_000, next).await?;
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
