//! Opens and closes endpoints and listeners.

use rustc_hash::FxHashSet;
use selvedge_core::{Address, EndpointOptions, EndpointType, Error, Result};

use super::Worker;
use super::ports::Tenant;
use crate::endpoint::{Bindings, Endpoint, EndpointPtr, Lane};
use crate::transport::Transport;
use crate::util::{EndpointKey, EventsKey, KeyedLists, VectorKey};

/// What a worker must know of its endpoints, kept so that nothing has to visit them all.
#[derive(Default)]
pub(super) struct EndpointIndex {
    /// The connectionless ones.
    pub by_vector: KeyedLists<VectorKey, EndpointKey>,
    counting_remote_accesses: FxHashSet<EndpointKey>,
}

impl EndpointIndex {
    fn insert(&mut self, key: EndpointKey, endpoint: &Endpoint) {
        if endpoint.kind() != EndpointType::Msg {
            self.by_vector.push(endpoint.vector(), key);
        }
        if endpoint.counts_remote_accesses() {
            self.counting_remote_accesses.insert(key);
        }
    }

    fn remove(&mut self, key: EndpointKey, endpoint: &Endpoint) {
        if endpoint.kind() != EndpointType::Msg {
            self.by_vector.remove(endpoint.vector(), key);
        }
        self.counting_remote_accesses.remove(&key);
    }
}

impl<T: Transport> Worker<T> {
    fn check_type(&self, kind: EndpointType) -> Result<()> {
        if self.transport.shape().types.contains(&kind) {
            Ok(())
        } else {
            Err(Error::unsupported(format!(
                "{kind} endpoints on this domain; open one for that type"
            )))
        }
    }

    /// `beside` is the endpoint whose address it shares, and its lane there.
    pub fn open_endpoint(
        &mut self,
        kind: EndpointType,
        options: &EndpointOptions,
        bindings: &Bindings,
        beside: Option<(EndpointKey, u16)>,
    ) -> Result<(EndpointKey, EndpointPtr)> {
        self.check_type(kind)?;
        Endpoint::check_options(options)?;
        // A program's own queue type may give the id of one that it has dropped.
        if ![bindings.send_queue, bindings.recv_queue].iter().all(|key| self.queues().is_open(*key))
        {
            return Err(Error::invalid("the completion queue has been dropped"));
        }
        let bound = |(address, lane)| (address, Some(lane));
        let (address, lane) = match (beside, kind, &options.address) {
            (Some((host, number)), EndpointType::Rdm, None) => {
                bound(self.share_port(host, number)?)
            }
            (Some(_), ..) => {
                return Err(Error::invalid(
                    "a lane is reliable, connectionless and binds no address",
                ));
            }
            (None, EndpointType::Msg, None) => (self.transport.anonymous()?, None),
            (None, EndpointType::Msg, Some(name)) => (self.transport.resolve(name)?, None),
            (None, _, wanted) => {
                bound(self.router.ports.bind(&mut self.transport, wanted.as_ref())?)
            }
        };
        tracing::debug!(%address, %kind, "endpoint opened");
        let router = &mut self.router;
        let key = router.endpoints.insert_with(|key, ptr| {
            Endpoint::new(
                (key, ptr),
                kind,
                (address, lane),
                options,
                bindings,
                &mut router.cx.queues,
            )
        });
        if let Some(holder) =
            bindings.shared_receives.and_then(|holder| router.endpoints.get_mut(holder))
        {
            holder.become_holder();
        }
        let ptr = router.endpoints.ptr(key);
        let is_first_to_count = router.endpoints[ptr].counts_remote_accesses()
            && router.index.counting_remote_accesses.is_empty();

        router.index.insert(key, &router.endpoints[ptr]);
        lane.into_iter().for_each(|lane| router.ports.open(lane, Tenant::Endpoint(key)));
        if is_first_to_count {
            self.withdraw_regions();
        }
        Ok((key, ptr))
    }

    fn share_port(&self, host: EndpointKey, number: u16) -> Result<(Address, Lane)> {
        let host = &self.router.endpoints[self.router.endpoints.find(host).ok_or(Error::Closed)?];
        host.check_open()?;
        let lane = host.lane().filter(|_| host.kind() == EndpointType::Rdm);
        let lane =
            lane.ok_or(Error::invalid("only a reliable connectionless endpoint has lanes"))?;
        if self.router.ports.tenant(lane.port, number).is_some() {
            return Err(Error::invalid(format!("lane {number} of {} is in use", host.address())));
        }
        Ok((host.address().clone(), Lane { number, ..lane }))
    }

    pub fn listen(
        &mut self,
        wanted: Option<&Address>,
        events: EventsKey,
    ) -> Result<(Address, Lane)> {
        self.check_type(EndpointType::Msg)?;
        let (address, lane) = self.router.ports.bind(&mut self.transport, wanted)?;
        self.router.ports.open(lane, Tenant::Listener(events));
        Ok((address, lane))
    }

    /// Frees a lane, and with the last one the address. Requests already reported stay open.
    pub fn close_lane(&mut self, lane: Lane) {
        if self.router.ports.close(lane) {
            self.transport.unbind(lane.port);
            let cx = &mut self.router.cx;
            for link in cx.pending.ungreeted_at(lane.port) {
                cx.pending.remove(link);
                cx.close_link(&mut self.transport, link);
            }
        }
    }

    /// The first step of closing for good, so that a peer that sees its link die can't connect again.
    pub fn free_address(&mut self, key: EndpointKey) {
        self.router.endpoints[key].lane().into_iter().for_each(|lane| self.close_lane(lane));
    }

    /// Removes a closed endpoint. What it returns must be dropped outside the lock.
    pub fn remove_endpoint(&mut self, key: EndpointKey) -> Option<impl Sized + use<T>> {
        let endpoint = self.router.endpoints.remove(key)?;
        self.router.index.remove(key, &endpoint);
        Some((endpoint.leave_queues(self.queues()), endpoint))
    }

    /// Whether peers' accesses must all pass through the engine, to be counted.
    pub fn counts_remote_accesses(&self) -> bool {
        !self.router.index.counting_remote_accesses.is_empty()
    }
}
