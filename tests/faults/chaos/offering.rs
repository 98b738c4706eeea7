//! What each side opens to the other for one round, and how it says so.

use std::sync::Arc;

use selvedge::{Access, Address, Listener, Memory, Region, Token};

use super::plan::{Plan, Protocol};
use super::rma;
use super::station::Station;

pub struct Offering {
    pub listener: Option<Arc<dyn Listener>>,
    region: Option<Region>,
}

impl Offering {
    pub fn new(station: &Station, plan: &Plan) -> Self {
        let Station { domain, site, events, .. } = station;
        let listener = (plan.protocol == Protocol::Connections)
            .then(|| domain.listen(site.fresh_address().as_ref(), events).unwrap());
        let memory = match plan.protocol {
            Protocol::Read | Protocol::Write => Some(rma::memory(site.longest_message() / 2)),
            Protocol::Atomics => Some(Memory::new(8).unwrap()),
            _ => None,
        };
        let region = memory.map(|memory| domain.register(memory, Access::all()).unwrap());
        Self { listener, region }
    }

    pub fn card(&self, station: &Station) -> Vec<String> {
        let address = self.listener.as_ref().map(|listener| listener.address());
        let token = self.region.as_ref().map(Region::token);
        vec![serde_json::to_string(&(station.endpoint.address(), address, token)).unwrap()]
    }
}

pub struct Card {
    pub address: Address,
    pub listener: Option<Address>,
    pub token: Option<Token>,
}

impl Card {
    pub fn read(words: &[String]) -> Self {
        let (address, listener, token) = serde_json::from_str(&words[0]).unwrap();
        Self { address, listener, token }
    }
}
