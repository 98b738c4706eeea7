//! Links that have arrived but belong to no endpoint yet.

use rustc_hash::FxHashMap;
use selvedge_core::provider::Span;
use selvedge_core::{Address, ConnectRequest, EndpointType, Event, EventKind, ObjectId, Result};

use super::namesakes::{Arrival, Holder};
use super::ports::Tenant;
use super::{Endpoint, Protocol};
use crate::table::{Id, Table};
use crate::wire::{Frame, Grant, Identity, MAX_PRIVATE_DATA, VERSION};
use crate::{FrameHeader, LinkId, PortId, Transport};

pub(super) struct Guest {
    pub link: LinkId,
    pub port: Option<PortId>,
    pub visit: Visit,
    /// The identity is known once it has greeted.
    pub holder: Holder,
}

pub(super) enum Visit {
    Arrived,
    /// A connection request that the program has yet to answer.
    Asking,
    /// It crossed or ousted a link of this endpoint to this address, and waits for that one's fate.
    Crossed(Id<Endpoint>, Address),
    /// It was told no, and closes the link once it has heard.
    TurnedAway,
}

#[derive(Default)]
pub(super) struct Lobby {
    pub guests: Table<Guest>,
    by_link: FxHashMap<LinkId, Id<Guest>>,
    answers: Vec<(Id<Guest>, Frame, Vec<u8>)>,
    pub latest: Arrival,
}

impl Lobby {
    pub fn enter(&mut self, link: LinkId, port: PortId) {
        self.insert(link, Some(port), Visit::Arrived);
    }

    /// Takes a link that an endpoint has no more use for, until it is closed.
    pub fn discard(&mut self, link: LinkId) {
        self.insert(link, None, Visit::TurnedAway);
    }

    fn insert(&mut self, link: LinkId, port: Option<PortId>, visit: Visit) {
        let holder = Holder { identity: Identity::default(), since: self.latest.advance() };
        self.by_link.insert(link, self.guests.insert(Guest { link, port, visit, holder }));
    }

    pub fn leave(&mut self, link: LinkId) -> Option<Guest> {
        self.guests.remove(self.by_link.remove(&link)?)
    }

    /// Whether the link's peer has yet to greet, or to hang up after being told no.
    pub fn awaits(&self, link: LinkId) -> bool {
        let visit = self.by_link.get(&link).map(|guest| &self.guests[*guest].visit);
        matches!(visit, Some(Visit::Arrived | Visit::TurnedAway))
    }

    pub fn turn_away(&mut self, guest: Id<Guest>, frame: Frame, body: Vec<u8>) {
        self.guests[guest].visit = Visit::TurnedAway;
        self.answers.push((guest, frame, body));
    }

    #[inline]
    pub fn has_answers(&self) -> bool {
        !self.answers.is_empty()
    }

    pub fn send_answers(&mut self, transport: &mut impl Transport) {
        for (guest, frame, body) in self.answers.drain(..) {
            if let Some(guest) = self.guests.get(guest) {
                frame.encode(Grant::default(), (&body).into(), |frame| {
                    transport.send(guest.link, frame)
                });
            }
        }
    }
}

impl Protocol {
    /// Takes a frame from a link that is still in the lobby.
    #[cold]
    pub(super) fn greet(&mut self, link: LinkId, header: FrameHeader, payload: Span<'_>) {
        let Some(&guest) = self.lobby.by_link.get(&link) else { return };
        if matches!(self.lobby.guests[guest].visit, Visit::Arrived)
            && let Err(reason) = self.admit_guest(guest, header, payload)
        {
            tracing::warn!(reason, "turned a peer away");
            self.lobby.turn_away(guest, Frame::TurnAway, reason.into_bytes());
        }
    }

    fn admit_guest(
        &mut self,
        guest: Id<Guest>,
        header: FrameHeader,
        payload: Span<'_>,
    ) -> Result<(), String> {
        if let Some(version) = Frame::greeting_version(header).filter(|theirs| *theirs != VERSION) {
            return Err(format!("it speaks protocol version {VERSION}, not {version}"));
        }
        let garbled = || "the greeting was malformed".to_owned();
        let Some((Frame::Hello { endpoint_type, lane, address_len, identity, .. }, _, body)) =
            Frame::decode(header, payload)
        else {
            return Err(garbled());
        };
        let body = body.to_vec();
        let (address, private_data) =
            body.split_at_checked(address_len.into()).ok_or_else(garbled)?;
        let address = str::from_utf8(address).ok().and_then(|text| text.parse::<Address>().ok());
        let address =
            address.filter(|_| private_data.len() <= MAX_PRIVATE_DATA).ok_or_else(garbled)?;
        self.lobby.guests[guest].holder.identity = identity;
        let Guest { link, port: Some(port), holder, .. } = self.lobby.guests[guest] else {
            return Ok(());
        };
        match self.tenant(port, lane).ok_or_else(|| format!("its lane {lane} is not open"))? {
            Tenant::Endpoint(id) if self.endpoints[id].kind == endpoint_type => {
                tracing::debug!(%address, "peer connected");
                if self.confirms(id) {
                    self.confirm(guest, id, address);
                } else {
                    self.lobby.leave(link);
                    let link = self.attach(link, id, address.clone());
                    (link.reached, link.holder) = (true, Some(holder));
                    self.oust_earlier_holders(id, &address);
                }
            }
            Tenant::Listener(events) if endpoint_type == EndpointType::Msg => {
                self.lobby.guests[guest].visit = Visit::Asking;
                let (id, listener) =
                    (ObjectId::new(self.domain, guest.word()), self.ports[&port].address.clone());
                let request = ConnectRequest::new(
                    id,
                    listener,
                    address,
                    private_data.into(),
                    self.rejecter.clone(),
                );
                self.queues.report(events, Event::new(0, EventKind::ConnectRequest(request)));
            }
            Tenant::Endpoint(id) => {
                return Err(format!(
                    "its endpoint type is {}, not {endpoint_type}",
                    self.endpoints[id].kind
                ));
            }
            Tenant::Listener(_) => {
                return Err(format!("its endpoint type is msg, not {endpoint_type}"));
            }
        }
        Ok(())
    }
}
