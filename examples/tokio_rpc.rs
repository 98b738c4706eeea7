//! A store of blobs, as an RPC service under tokio, and its client.
//!
//! Calls and replies are small JSON messages. The blobs move by RMA: a call carries the token of
//! the client's memory, which the service reads or writes. `SELVEDGE_PROVIDER` picks the provider.

use std::collections::HashMap;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use selvedge::tokio::{Endpoint, rpc};
use selvedge::{Access, Address, Domain, Hints, Memory, PeerId, Rma, SharedBuffer, Token};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const BLOBS: u64 = 16;
const BLOB_LEN: usize = 1 << 20;
const MAX_BLOB_LEN: u64 = 16 << 20;
const MAX_MESSAGE_LEN: usize = 1024;
const CALL_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
enum Call {
    Put { name: String, from: Token },
    Get { name: String, into: Token },
}

/// The bytes moved, or why the call failed.
type Reply = std::result::Result<usize, String>;

struct Service {
    domain: Arc<dyn Domain>,
    endpoint: Endpoint,
    blobs: Mutex<HashMap<String, SharedBuffer>>,
}

impl Service {
    async fn answer(self: Arc<Self>, call: rpc::Request) -> Vec<u8> {
        let reply: Reply = self.carry_out(&call.body, call.client).await.map_err(|e| e.to_string());
        serde_json::to_vec(&reply).unwrap_or_default()
    }

    async fn carry_out(&self, call: &[u8], client: Option<PeerId>) -> Result<usize> {
        match serde_json::from_slice(call)? {
            Call::Put { from, .. } if from.size() > MAX_BLOB_LEN => Err("too large".into()),
            Call::Put { name, from } => {
                let room = self.domain.alloc(from.size() as usize)?;
                let blob = self.endpoint.read(Rma::new(room, from.at(0)).to(client)).await?;
                let len = blob.len();
                self.blobs.lock().unwrap().insert(name, SharedBuffer::new(blob));
                Ok(len)
            }
            Call::Get { name, into } => {
                let blob = self.blobs.lock().unwrap().get(&name).ok_or("no such blob")?.view();
                Ok(self.endpoint.write(Rma::new(blob, into.at(0)).to(client)).await?.len())
            }
        }
    }
}

struct Client {
    domain: Arc<dyn Domain>,
    service: rpc::Client,
}

impl Client {
    fn new(service: &Address) -> Result<Self> {
        let domain = selvedge::open(&Hints::new())?;
        Ok(Self { service: rpc::Client::new(&domain, service, MAX_MESSAGE_LEN)?, domain })
    }

    async fn call(&self, call: Call) -> Result<usize> {
        let reply = self.service.call(serde_json::to_vec(&call)?);
        let reply = tokio::time::timeout(CALL_TIMEOUT, reply).await??;
        Ok(serde_json::from_slice::<Reply>(&reply)??)
    }

    async fn put(&self, name: &str, blob: &[u8]) -> Result<usize> {
        let region = self.domain.register(Memory::new(blob.len())?, Access::READ)?;
        region.copy_in(0, blob)?;
        self.call(Call::Put { name: name.into(), from: region.token() }).await
    }

    async fn get(&self, name: &str, max_len: usize) -> Result<Vec<u8>> {
        let region = self.domain.register(Memory::new(max_len)?, Access::WRITE)?;
        let len = self.call(Call::Get { name: name.into(), into: region.token() }).await?;
        let mut blob = vec![0; len.min(max_len)];
        region.copy_out(0, &mut blob)?;
        Ok(blob)
    }
}

/// Stores a blob, fetches it and compares. Returns the bytes moved.
async fn round_trip(client: Arc<Client>, number: u64) -> Result<usize> {
    let name = format!("blob-{number}");
    let blob: Vec<u8> = (number..).map(|place| (place % 251) as u8).take(BLOB_LEN).collect();
    let stored = client.put(&name, &blob).await?;
    if client.get(&name, BLOB_LEN).await? != blob {
        return Err(format!("{name} came back changed").into());
    }
    Ok(stored + blob.len())
}

#[tokio::main]
async fn main() -> Result<()> {
    let domain = selvedge::open(&Hints::new())?;
    let endpoint = Endpoint::open(&domain)?;
    // The client knows only this address, so it could as well be another process.
    let address = endpoint.address().clone();
    let service = Arc::new(Service { domain, endpoint: endpoint.clone(), blobs: Mutex::default() });
    tokio::spawn(rpc::serve(endpoint, MAX_MESSAGE_LEN, move |call| service.clone().answer(call)));

    let client = Arc::new(Client::new(&address)?);
    let trips: JoinSet<_> = (0..BLOBS).map(|number| round_trip(client.clone(), number)).collect();
    let moved: usize = trips.join_all().await.into_iter().sum::<Result<_>>()?;
    if client.get("missing", 1).await.is_ok() {
        return Err("a blob that was never stored was found".into());
    }
    let (mib, provider) = (moved >> 20, address.scheme());
    println!("{BLOBS} blobs stored, fetched and checked: {mib} MiB by RMA over {provider}");
    Ok(())
}
