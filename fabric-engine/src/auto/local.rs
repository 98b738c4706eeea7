//! Passes the local transport's news on, in the engine's numbers.

use selvedge_core::Address;
use selvedge_core::provider::Span;

use super::links::local_link;
use super::pacing::Pacing;
use super::ports::Ports;
use crate::transport::{
    Arrivals, Blank, Cause, LinkId, PortId, Remainder, Shape, Sink, Ticket, sealed,
};
use crate::wire::FrameHeader;

pub(super) struct LocalNews<'a, S> {
    pub sink: &'a mut S,
    pub shared: &'a mut Shared,
}

/// What the local transport's news needs of the whole.
pub(super) struct Shared {
    pub ports: Ports,
    pub local_shape: Shape,
    pub pacing: Pacing,
    pub has_local_death: bool,
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {$(
        #[inline(always)]
        fn $name(&mut self, link: LinkId, $($argument: $kind),*) $(-> $result)? {
            self.sink.$name(local_link(link), $($argument),*)
        }
    )*};
}

impl<S> sealed::Engine for LocalNews<'_, S> {}

impl<S: Sink> Sink for LocalNews<'_, S> {
    fn accepted(&mut self, link: LinkId, port: PortId) {
        let port = self
            .shared
            .ports
            .owner(None, port)
            .expect("a transport accepts only on a port that is bound");
        self.sink.accepted_as(local_link(link), port, self.shared.local_shape);
    }

    fn met(&mut self, _: LinkId, _: PortId, _: Address) {}

    fn moved(&mut self, ticket: Ticket, succeeded: bool) {
        self.sink.moved(ticket, succeeded);
    }

    fn down(&mut self, link: LinkId, cause: Cause) {
        self.shared.has_local_death = true;
        self.shared.pacing.look_now();
        self.sink.down(local_link(link), cause);
    }

    #[inline(always)]
    fn frames(&mut self, link: LinkId, frames: impl Arrivals) -> usize {
        self.sink.frames(local_link(link), frames)
    }

    forward! {
        fn frame(header: FrameHeader, payload: Span<'_>);
        fn begin_frame(header: FrameHeader, start: Span<'_>, len: usize) -> Option<Remainder>;
        fn fill_frame(rest: &mut Remainder, fill: &mut dyn FnMut(&mut Blank<'_>));
        fn writable();
        fn settled(frames: u64);
        fn retried();
        fn is_awaited() -> bool;
        fn interrupted();
        fn unread(header: FrameHeader, payload: Span<'_>);

    }
}
