//! Connecting and accepting.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use selvedge::tokio::{Endpoint, Listener};
use selvedge::{EndpointType, Receive};
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::rig::*;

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
            server.send(numbered(number, 8).to(server.insert_sender(&request)?)).await?;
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
