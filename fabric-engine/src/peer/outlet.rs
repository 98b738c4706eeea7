//! The one way by which a peer's frames reach its transport.

use selvedge_core::Label;
use selvedge_core::provider::Span;

use super::{Keep, Peer};
use crate::proto::eager;
use crate::transport::{Shape, Transport};
use crate::wire::{Frame, Handling, Outgoing};

/// Where one link's frames go, and how.
pub(crate) struct Outlet<F> {
    pub shape: Shape,
    /// That of the transport.
    pub usual: Shape,
    pub handling: Handling,
    send: F,
}

impl<F> Outlet<F> {
    #[inline(always)]
    fn new((shape, usual): (Shape, Shape), handling: Handling, send: F) -> Self {
        Self { shape, usual, handling, send }
    }
}

impl Peer {
    /// The way to it through `transport`, for frames that are handled so.
    #[inline(always)]
    pub fn outlet<'a, T: Transport>(
        &self,
        transport: &'a mut T,
        handling: Handling,
    ) -> Outlet<impl FnMut(Outgoing<'_>) -> bool + use<'a, T>> {
        // A link of another shape than its transport's refuses a hurried frame, and a constant is cheaper.
        let (link, usual) = (self.link(), transport.shape());
        let shape = if handling.is_hurried { usual } else { transport.shape_of(link) };
        Outlet::new(
            (shape, usual),
            handling,
            #[inline(always)]
            move |frame: Outgoing<'_>| transport.send(link, frame),
        )
    }

    /// The same, for one hurried frame after another.
    #[inline(always)]
    pub fn outlet_for_run<'a, T: Transport>(
        &self,
        transport: &'a mut T,
    ) -> Option<Outlet<impl FnMut(Outgoing<'_>) -> bool + use<'a, T>>> {
        let (shape, handling) =
            (transport.shape(), Handling { is_hurried: true, ..Handling::default() });
        Some(Outlet::new((shape, shape), handling, transport.lend(self.link())?))
    }

    /// Sends a message that there is credit for. False if the transport has no room.
    #[inline(always)]
    pub fn send_eager(
        &mut self,
        outlet: &mut Outlet<impl FnMut(Outgoing<'_>) -> bool>,
        (label, ack): (Label, Option<u64>),
        bytes: Span<'_>,
    ) -> bool {
        let is_sent = self.put(outlet, Frame::Eager { label, ack }, (bytes, Keep::Copy));
        if is_sent {
            self.credits.spend(eager::cost(bytes.len()));
        }
        is_sent
    }

    /// Hands a frame to the transport, with any grant. False if it has no room.
    #[inline(always)]
    pub fn emit(
        &mut self,
        transport: &mut impl Transport,
        frame: Frame,
        body: Span<'_>,
        handling: Handling,
    ) -> bool {
        self.emit_part(transport, frame, (body, Keep::Copy), handling)
    }

    /// The same, for a body that can be found again at `place`.
    #[inline(always)]
    pub fn emit_part(
        &mut self,
        transport: &mut impl Transport,
        frame: Frame,
        body: (Span<'_>, Keep),
        handling: Handling,
    ) -> bool {
        self.put(&mut self.outlet(transport, handling), frame, body)
    }

    #[inline(always)]
    fn put(
        &mut self,
        outlet: &mut Outlet<impl FnMut(Outgoing<'_>) -> bool>,
        frame: Frame,
        (body, place): (Span<'_>, Keep),
    ) -> bool {
        let Outlet { shape, handling, .. } = *outlet;
        // Unless a frame costs a call to the system, credit is cheaper to return in one of its own.
        let due = if handling.is_hurried && !shape.resumes { None } else { self.credits.grant() };
        let (mut grant, session) =
            (due.unwrap_or_default(), self.session.as_mut().filter(|_| shape.resumes));
        if let Some(session) = &session {
            if !session.is_caught_up() {
                return false;
            }
            grant.received = session.next_ack() as u16;
        }
        let is_sent = frame.encode(
            grant,
            body,
            #[inline(always)]
            |frame| (outlet.send)(Outgoing { handling, ..frame }),
        );
        if is_sent {
            self.link.frames_sent += 1;
            if !matches!(frame, Frame::Eager { ack: None, .. }) {
                self.link.other_frames += 1;
            }
            if let Some(session) = session {
                session.keep(frame, grant, place, body);
            }
            if due.is_some() {
                self.credits.granted();
            }
        }
        is_sent
    }
}
