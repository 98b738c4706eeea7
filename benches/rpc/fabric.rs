//! The service on an endpoint's own futures.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use selvedge::tokio::{Endpoint, Events};
use selvedge::{Address, Completion, Domain, EventKind, Hints, Message, PeerId, Receive};

use super::{MAX_LEN, Result};

pub async fn serve(address: &str) -> Result<()> {
    let address: Address = address.parse()?;
    let domain = selvedge::open(&Hints::new().provider(address.scheme()))?;
    let queue = domain.event_queue()?;
    let server = Endpoint::builder(&domain).options(|o| o.address(address).events(&queue));
    let (server, mut events) = (server.open()?, Events::new(&queue)?);
    let mut requests = server.receiver(Receive::pooled(MAX_LEN).ignore(!0), 64)?;
    println!("{}", server.address());
    loop {
        tokio::select! {
            Some(request) = requests.next() => {
                let Ok(mut request) = request else { continue };
                let client = server.insert_sender(&request)?;
                let Some(body) = request.take_buffer() else { continue };
                let reply = Message::new(body).to(client).tag(request.tag());
                let server = server.clone();
                tokio::spawn(async move { server.send(reply).await.ok() });
            }
            Some(event) = events.next() => {
                if let EventKind::PeerLeft { peer: Some(peer), .. } = event?.kind {
                    server.peers().remove(peer).ok();
                }
            }
            else => return Ok(()),
        }
    }
}

pub struct Client {
    domain: Arc<dyn Domain>,
    pub endpoint: Endpoint,
    server: PeerId,
    calls: AtomicU64,
}

impl Client {
    pub fn new(address: &str) -> Result<Self> {
        let address: Address = address.parse()?;
        let domain = selvedge::open(&Hints::new().provider(address.scheme()))?;
        let endpoint = Endpoint::open(&domain)?;
        let server = endpoint.peers().insert(&address)?;
        Ok(Self { domain, endpoint, server, calls: 0.into() })
    }

    /// A reply that comes after its time-out is never received, and stays in the endpoint.
    pub async fn call(&self, request: &[u8], limit: Duration) -> Result<Completion> {
        let id = self.calls.fetch_add(1, Ordering::Relaxed);
        let mut body = self.domain.alloc(request.len())?;
        body.copy_from_slice(request);
        let reply = self.endpoint.recv(Receive::pooled(MAX_LEN).from(self.server).tag(id));
        let sent = self.endpoint.send(Message::new(body).to(self.server).tag(id));
        Ok(tokio::time::timeout(limit, async { tokio::try_join!(reply, sent) }).await??.0)
    }
}
