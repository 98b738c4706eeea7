//! The service on `selvedge::tokio::rpc`.

use std::sync::Arc;
use std::time::Duration;

use selvedge::tokio::{Endpoint, rpc};
use selvedge::{Address, Buffer, Domain, Hints};

use super::{MAX_LEN, Result};

pub async fn serve(address: &str) -> Result<()> {
    let address: Address = address.parse()?;
    let domain = selvedge::open(&Hints::new().provider(address.scheme()))?;
    let server = Endpoint::bind(&domain, &address)?;
    println!("{}", server.address());
    Ok(rpc::serve(server, MAX_LEN, |request| async { request.body }).await?)
}

pub struct Client {
    domain: Arc<dyn Domain>,
    calls: rpc::Client,
}

impl Client {
    pub fn new(address: &str) -> Result<Self> {
        let address: Address = address.parse()?;
        let domain = selvedge::open(&Hints::new().provider(address.scheme()))?;
        Ok(Self { calls: rpc::Client::new(&domain, &address, MAX_LEN)?, domain })
    }

    pub async fn call(&self, request: &[u8], limit: Duration) -> Result<Buffer> {
        let mut body = self.domain.alloc(request.len())?;
        body.copy_from_slice(request);
        Ok(tokio::time::timeout(limit, self.calls.call(body)).await??)
    }
}
