//! Tells a program how a peer is reached.

use selvedge_core::{EndpointType, Path, PeerId, RailState, Result};

use super::{Context, Endpoint};
use crate::transport::Transport;

impl Endpoint {
    pub fn path(
        &self,
        cx: &Context,
        transport: &impl Transport,
        id: Option<PeerId>,
    ) -> Result<Option<Path>> {
        self.check_source(cx, id)?;
        let key = match id.map(|id| cx.vectors[self.vector].get(id)) {
            Some(entry) => {
                entry.ok().and_then(|entry| self.peers.with_id(&entry.address, id).first().copied())
            }
            None if self.kind == EndpointType::Msg => {
                self.peers.route(None).map(|peer| self.peer_key(peer))
            }
            None => None,
        };
        Ok(key.map(|key| {
            let peer = &self.peers[key];
            let mut path = transport.path(peer.link(), peer.address());
            let unopened = path
                .rails
                .iter_mut()
                .filter(|rail| rail.state == RailState::Active && !peer.is_open());
            unopened.for_each(|rail| rail.state = RailState::Connecting);
            path
        }))
    }
}
