//! Answers every request exactly once, and bounds what each client can hold.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Refusal, WINDOW};
use crate::tokio::Endpoint;
use crate::{Buffer, Error, Message, PeerId, Receive, Result};

/// A reply's send can complete here after its client has had it and called again, so this is more than the window.
const MOST_PER_CLIENT: usize = 2 * WINDOW;
/// Idle clients are forgotten whenever there are this many more than there are busy ones.
const IDLE_CLIENTS: usize = 64;

/// One call, as its handler gets it.
#[derive(Debug)]
#[non_exhaustive]
pub struct Request {
    /// What the client sent. It lies in the domain's pool, and can be the reply too.
    pub body: Buffer,
    /// Who called, for RMA to its memory.
    pub client: Option<PeerId>,
}

struct Server {
    endpoint: Endpoint,
    /// Each client's requests that are being handled, or whose replies are being sent.
    loads: Mutex<Loads>,
}

#[derive(Default)]
struct Loads {
    by_client: FxHashMap<Option<PeerId>, usize>,
    tidy_at: usize,
}

/// Counts in its client's load until it is dropped.
struct Call {
    server: Arc<Server>,
    client: Option<PeerId>,
    tag: Option<u64>,
    load: usize,
}

impl Call {
    fn new(server: &Arc<Server>, client: Option<PeerId>, tag: Option<u64>) -> Self {
        let Loads { by_client, tidy_at } = &mut *server.loads.lock();
        if by_client.len() >= *tidy_at {
            by_client.retain(|_, load| *load > 0);
            *tidy_at = 2 * by_client.len() + IDLE_CLIENTS;
        }
        let load = by_client.entry(client).or_default();
        *load += 1;
        Self { server: server.clone(), client, tag, load: *load }
    }

    /// A client that has gone needs no answer, so a failure is of no interest.
    async fn answer(self, reply: Result<Buffer, Refusal>) {
        let message = match reply {
            Ok(body) => Message::new(body),
            Err(refusal) => Message::new(Vec::new()).data(refusal.to_word()),
        };
        let _ = self.server.endpoint.send(message.to(self.client).tag(self.tag)).await;
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.server.loads.lock().by_client.entry(self.client).and_modify(|load| *load -= 1);
    }
}

/// Runs `handler` in a task of its own for each request of up to `max_len` bytes, and sends its result as the reply.
/// It takes all of the endpoint's tagged messages, and returns once the endpoint is closed or its connection has ended.
///
/// A handler runs to its end even if its caller has given up. One that panics fails only its own call. A client that stalls,
/// or never takes its replies, holds at most twice the [`WINDOW`] of requests or replies here, and holds up no other.
pub async fn serve<F>(
    endpoint: Endpoint,
    max_len: usize,
    handler: impl Fn(Request) -> F + Send + Sync + 'static,
) -> Result<()>
where
    F: Future<Output: Into<Buffer>> + Send + 'static,
{
    let mut requests = endpoint.receiver(Receive::pooled(max_len).ignore(!0), WINDOW)?;
    let (server, handler) =
        (Arc::new(Server { endpoint, loads: Mutex::default() }), Arc::new(handler));
    while let Some(mut entry) = poll_fn(|cx| requests.poll_entry(cx)).await {
        let refusal = match entry.error() {
            None => None,
            Some(Error::Truncated { .. }) => Some(Refusal::TooLong(max_len)),
            Some(Error::PeerGone { .. }) => continue,
            Some(error) => return Err(error.clone()),
        };
        let Ok(client) = server.endpoint.insert_sender(&entry) else { continue };
        let call = Call::new(&server, client, entry.tag());
        match (
            refusal.or((call.load > MOST_PER_CLIENT).then_some(Refusal::Busy)),
            entry.take_buffer(),
        ) {
            (None, Some(body)) => {
                let handler = handler.clone();
                tokio::spawn(async move {
                    let reply =
                        unless_it_panics(async { handler(Request { body, client }).await.into() })
                            .await;
                    call.answer(reply.ok_or(Refusal::Panicked)).await;
                });
            }
            // No `Client` gets this far, and one that takes no refusals either must not make them pile up.
            _ if call.load > 2 * MOST_PER_CLIENT => {}
            (refusal, _) => drop(tokio::spawn(call.answer(Err(refusal.unwrap_or(Refusal::Busy))))),
        }
    }
    Ok(())
}

async fn unless_it_panics<T>(work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|cx| {
        catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(cx)))
            .map_or(Poll::Ready(None), |polled| polled.map(Some))
    })
    .await
}
