//! What a tokio service costs in threads, allocations and memory.

use std::env;
use std::time::Duration;

use selvedge::tokio::{Endpoint, rpc};
use selvedge::{Buffer, Hints, Message, Receive, open};
use tokio::runtime::Builder;
use tokio::time::timeout;

use crate::common::WATCHDOG;
use crate::process::{Trial, alone, count, on_each_provider, status};
use crate::steady::ALLOCATIONS;

on_each_provider!(futures_need_no_relay_and_no_allocation: shm "shm", tcp "tcp");
on_each_provider!(calls_that_time_out_leave_memory_level: shm "shm", tcp "tcp");

fn run(trial: Trial, body: impl Future<Output = ()>) {
    alone(trial.name(), || {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async { timeout(WATCHDOG, body).await }).unwrap();
    });
}

fn futures_need_no_relay_and_no_allocation(trial: Trial) {
    run(trial, async {
        let endpoint = || {
            let domain = open(&Hints::new().provider(trial.provider)).unwrap();
            domain.stop_progress().unwrap();
            Endpoint::open(&domain).unwrap()
        };
        let threads = count("/proc/self/task");
        let (alice, bob) = (endpoint(), endpoint());
        let to_bob = alice.peers().insert(bob.address()).unwrap();
        let (mut buffer, mut before) = (Buffer::zeroed(64), 0);
        for round in 0..4000 {
            before = if round == 2000 { ALLOCATIONS.get() } else { before };
            let both = tokio::try_join!(
                bob.recv(Receive::pooled(64)),
                alice.send(Message::new(buffer).to(to_bob))
            );
            buffer = both.unwrap().1;
        }
        // A busy machine can make a timer run out, and the engine's timers take memory.
        let allocations = ALLOCATIONS.get() - before;
        assert!(before > 0 && allocations < 20, "{allocations} allocations for 2,000 messages");
        assert_eq!(count("/proc/self/task"), threads);
    });
}

/// Each hasty call reaches the server and is answered, but only once it has timed out. `FULL` makes 100,000 of them.
fn calls_that_time_out_leave_memory_level(trial: Trial) {
    const LEN: usize = 512 << 10;
    let calls = if env::var_os("FULL").is_some() { 100_000 } else { 4_000 };
    run(trial, async {
        let domain = || open(&Hints::new().provider(trial.provider)).unwrap();
        let (servers, (given_up, gate)) = (domain(), tokio::sync::watch::channel(0));
        let server = Endpoint::open(&servers).unwrap();
        let [hasty, patient] =
            [(); 2].map(|()| rpc::Client::new(&domain(), server.address(), LEN).unwrap());
        tokio::spawn(rpc::serve(server.clone(), 8, move |request| {
            let (servers, mut gate) = (servers.clone(), gate.clone());
            async move {
                let Ok(round) = request.body[..].try_into().map(usize::from_ne_bytes) else {
                    return request.body;
                };
                gate.wait_for(|given_up| *given_up > round).await.unwrap();
                servers.alloc(LEN).unwrap()
            }
        }));
        let (rounds, mut early) = (calls / 20, 0);
        hasty.call(vec![1]).await.unwrap();
        for round in 0..rounds {
            let call = || timeout(Duration::ZERO, hasty.call(usize::to_ne_bytes(round).to_vec()));
            assert!(
                futures_util::future::join_all([(); 20].map(|()| call()))
                    .await
                    .iter()
                    .all(Result::is_err)
            );
            given_up.send_replace(round + 1);
            assert_eq!(patient.call(vec![7]).await.unwrap()[..], [7]);
            while hasty.endpoint().statistics().unwrap().messages_received < 20 * round as u64 {
                tokio::task::yield_now().await;
            }
            early = if round == rounds / 4 { status("VmRSS:") } else { early };
        }
        let (late, held) = (status("VmRSS:"), server.statistics().unwrap().pending_sends);
        assert!(
            late < early + (48 << 10) && held <= 64,
            "{early} KiB, then {late}; {held} replies are held"
        );
    });
}
