//! Requests and replies.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use selvedge::tokio::{Endpoint, rpc};
use selvedge::{EndpointType, Error, Result};
use tokio::sync::Semaphore;

use crate::rig::*;

fn echo(server: &Endpoint, max_len: usize) {
    tokio::spawn(rpc::serve(server.clone(), max_len, |request| async { request.body }));
}

fn client_of(fabric: &Fabric, server: &Endpoint, max_len: usize) -> Result<rpc::Client> {
    rpc::Client::new(&fabric.domain(EndpointType::Rdm)?, server.address(), max_len)
}

#[test]
fn each_of_many_calls_gets_its_own_reply() {
    everywhere(|fabric| async move {
        let server = Endpoint::open(&fabric.domain(EndpointType::Rdm)?)?;
        echo(&server, LONG);
        let client = client_of(&fabric, &server, LONG)?;
        let len = |number| if number % 50 == 0 { LONG } else { 8 };
        let calls = (0..300).map(|number| client.call(numbered(number, len(number)).payload));
        let replies = try_join_all(calls).await?;
        assert!(replies.iter().map(|reply| number_in(reply)).eq(0..300));
        Ok(())
    });
}

#[test]
fn a_bad_call_fails_alone_and_gives_its_request_back() {
    everywhere(|fabric| async move {
        let server = Endpoint::open(&fabric.domain(EndpointType::Rdm)?)?;
        let client = client_of(&fabric, &server, 16)?;
        tokio::spawn(rpc::serve(
            server,
            8,
            |request| async move { vec![1; request.body[0].into()] },
        ));

        let failed = client.call(vec![1; 9]).await.unwrap_err();
        assert_eq!(failed.error, Error::too_large("a request", 9, 8));
        assert_eq!(failed.buffer.unwrap().len(), 9);
        assert!(matches!(client.call(vec![17]).await.unwrap_err().error, Error::Truncated { .. }));
        assert!(client.call(vec![]).await.unwrap_err().to_string().contains("panicked"));
        assert_eq!(client.call(vec![16]).await?.len(), 16);
        Ok(())
    });
}

#[test]
fn a_client_that_gives_its_calls_up_is_bounded_and_holds_up_no_other() {
    everywhere(|fabric| async move {
        let server = Endpoint::open(&fabric.domain(EndpointType::Rdm)?)?;
        let (hasty, other) = (client_of(&fabric, &server, LONG)?, client_of(&fabric, &server, 8)?);
        let (gate, held) = (Arc::new(Semaphore::new(0)), Arc::new(AtomicUsize::new(0)));
        let shared = (gate.clone(), held.clone());
        tokio::spawn(rpc::serve(server, 8, move |request| {
            let (gate, held) = shared.clone();
            async move {
                if request.body[0] == 0 {
                    held.fetch_add(1, Ordering::Relaxed);
                    drop(gate.acquire().await);
                    return vec![0; LONG];
                }
                request.body.to_vec()
            }
        }));
        hasty.call(vec![1]).await?;
        for _ in 0..3 * rpc::WINDOW {
            start(pin!(hasty.call(vec![0]))).await;
            tokio::task::yield_now().await;
        }
        until(|| held.load(Ordering::Relaxed) >= rpc::WINDOW).await;
        assert_eq!(other.call(vec![2]).await?[..], [2]);
        assert_eq!(held.load(Ordering::Relaxed), rpc::WINDOW);

        gate.close();
        assert_eq!(hasty.call(vec![3]).await?[..], [3]);
        until_received(hasty.endpoint(), rpc::WINDOW as u64 + 2).await;
        assert_eq!(hasty.endpoint().statistics()?.unexpected_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_call_fails_with_its_server_and_the_next_reaches_the_successor() {
    everywhere(|fabric| async move {
        let first = Endpoint::open(&fabric.domain(EndpointType::Rdm)?)?;
        let (client, address) = (client_of(&fabric, &first, 8)?, first.address().clone());
        tokio::spawn(rpc::serve(first.clone(), 8, |_| std::future::pending::<Vec<u8>>()));
        let end = async {
            until_received(&first, 1).await;
            first.close(Duration::ZERO).await
        };
        let (call, ended) = tokio::join!(client.call(vec![1]), end);
        ended?;
        let error = call.unwrap_err().error;
        assert!(matches!(error, Error::PeerGone { may_have_arrived: true, .. }), "{error}");
        assert!(is_peer_gone(client.call(vec![2]).await.unwrap_err()));

        echo(&Endpoint::bind(&fabric.domain(EndpointType::Rdm)?, &address)?, 8);
        assert_eq!(client.call(vec![3]).await?[..], [3]);
        Ok(())
    });
}

#[test]
fn a_call_fails_when_its_clients_runtime_ends() {
    watched("a call", || {
        let (home, fabric) = (multi_thread(), Fabric(provider_names().remove(0)));
        current_thread().block_on(async {
            let server = Endpoint::open(&fabric.domain(EndpointType::Rdm)?)?;
            tokio::spawn(rpc::serve(server.clone(), 8, |_| std::future::pending::<Vec<u8>>()));
            let client = {
                let _inside = home.enter();
                client_of(&fabric, &server, 8)?
            };
            let end = async {
                until_received(&server, 1).await;
                home.shutdown_background();
            };
            assert_eq!(tokio::join!(client.call(vec![1]), end).0.unwrap_err().error, Error::Closed);
            Ok(())
        })
    });
}
