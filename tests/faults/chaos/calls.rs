//! Endpoints that live for one exchange, so that set-up and closing are always under way.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use selvedge::{
    Completion, CompletionLevel, Endpoint, EndpointOptions, EndpointType, Error, EventKind,
};

use super::flows::Work;
use super::ledger::{Ending, Purpose};
use super::station::Station;
use super::traffic::Traffic;

const SENDS_BEFORE_CLOSE: usize = 4;

pub struct Call {
    flow: usize,
    endpoint: Arc<dyn Endpoint>,
    open: usize,
    closer: Option<JoinHandle<()>>,
}

impl Traffic {
    pub(super) fn start_call(&mut self, station: &mut Station, flow: usize) {
        let key = self.open_call(station, flow);
        let endpoint = self.calls[key].endpoint.clone();
        match self.flows[flow].work {
            Work::Connect => {
                endpoint.connect(self.theirs.listener.as_ref().unwrap(), b"chaos").unwrap();
                self.call_recv(station, key, Ending::Success);
                self.call_send(station, key, CompletionLevel::Delivery, Ending::Success);
            }
            Work::Greet => self.call_send(station, key, CompletionLevel::Delivery, Ending::Success),
            _ => {
                for _ in 0..SENDS_BEFORE_CLOSE {
                    self.call_send(station, key, CompletionLevel::Transmit, Ending::Success);
                }
                self.call_recv(station, key, Ending::Cancelled);
                let close = move || endpoint.close(Duration::MAX).unwrap();
                self.calls[key].closer = Some(thread::spawn(close));
            }
        }
        self.end_if_done(key);
    }

    fn is_connected(&self, flow: usize) -> bool {
        matches!(self.flows[flow].work, Work::Connect | Work::Accept)
    }

    fn open_call(&mut self, station: &Station, flow: usize) -> usize {
        let options = if self.is_connected(flow) {
            let options = EndpointOptions::new(&station.queue);
            options.endpoint_type(EndpointType::Msg).events(&station.events)
        } else {
            station.site.options(&station.queue).peers(station.endpoint.peers())
        };
        let endpoint = station.domain.endpoint(options).unwrap();
        self.flows[flow].open += 1;
        self.calls.insert(Call { flow, endpoint, open: 0, closer: None })
    }

    pub(super) fn on_event(&mut self, station: &mut Station, event: EventKind) {
        match event {
            EventKind::ConnectRequest(request) => {
                assert_eq!(request.private_data(), b"chaos");
                let accepts = self.flows.iter().position(|flow| flow.work == Work::Accept);
                // A request that is dropped is rejected.
                let Some(flow) = accepts.filter(|flow| !self.flows[*flow].is_halted) else {
                    return;
                };
                let key = self.open_call(station, flow);
                match self.calls[key].endpoint.accept(request, &[]) {
                    Ok(()) => {
                        self.call_recv(station, key, Ending::Success);
                        self.call_send(station, key, CompletionLevel::Transmit, Ending::Any);
                        // This one ends when the caller hangs up.
                        self.call_recv(station, key, Ending::Any);
                    }
                    Err(error) => self.on_failure(flow, &error),
                }
                self.end_if_done(key);
            }
            EventKind::Rejected { .. } => panic!("a connection was rejected"),
            _ => {}
        }
    }

    fn call_send(
        &mut self,
        station: &mut Station,
        key: usize,
        level: CompletionLevel,
        ending: Ending,
    ) {
        let (flow, tag) = (self.calls[key].flow, self.tag);
        let peer = Some(self.peer).filter(|_| !self.is_connected(flow));
        self.numbered += 1;
        let payload = self.payload(station, flow, self.numbered);
        let (endpoint, purpose) = (&*self.calls[key].endpoint, Purpose::Call(key, ending));
        let posted =
            station.send(endpoint, purpose, payload, |it| it.to(peer).tag(tag).level(level));
        self.on_call_post(key, ending, posted);
    }

    fn call_recv(&mut self, station: &mut Station, key: usize, ending: Ending) {
        let room = self.room(station, self.calls[key].flow);
        let (endpoint, purpose) = (&*self.calls[key].endpoint, Purpose::Call(key, ending));
        let posted = station.recv(endpoint, purpose, room, (None, self.tag));
        self.on_call_post(key, ending, posted);
    }

    fn on_call_post(&mut self, key: usize, ending: Ending, posted: Result<(), Error>) {
        match posted {
            Ok(()) => self.calls[key].open += 1,
            Err(Error::PeerGone { .. }) if ending == Ending::Any => {}
            Err(error) => self.on_failure(self.calls[key].flow, &error),
        }
    }

    pub(super) fn on_call_entry(&mut self, key: usize, ending: Ending, entry: &Completion) {
        match (ending, entry.error()) {
            (Ending::Cancelled, error) => assert_eq!(error, Some(&Error::Cancelled)),
            (Ending::Any, Some(Error::PeerGone { .. })) => {}
            (_, error) => {
                error.into_iter().for_each(|error| self.on_failure(self.calls[key].flow, error));
                self.count(entry);
            }
        }
        self.calls[key].open -= 1;
        self.end_if_done(key);
    }

    fn end_if_done(&mut self, key: usize) {
        if self.calls[key].open == 0 {
            let call = self.calls.remove(key);
            call.closer.into_iter().for_each(|closer| closer.join().unwrap());
            self.flows[call.flow].open -= 1;
            self.flows[call.flow].succeeded += 1;
        }
    }

    pub(super) fn shut_connections(&self) {
        for (_, call) in self.calls.iter().filter(|(_, call)| self.is_connected(call.flow)) {
            call.endpoint.shutdown().unwrap();
        }
    }
}
