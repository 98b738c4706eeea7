//! What a provider implements.

mod aio;
pub mod cause;
#[allow(missing_debug_implementations, missing_docs)]
#[doc(hidden)]
pub mod direct;
#[allow(missing_debug_implementations)]
#[doc(hidden)]
pub mod lookout;
mod moves;
mod parts;
#[doc(hidden)]
pub mod poller;
#[allow(missing_debug_implementations)]
#[doc(hidden)]
pub mod reliable;
mod shape;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use selvedge_core::provider::Span;
use selvedge_core::{Address, Buffer, Error, Memory, Path, Rail, RailState, Result, Token};
pub use selvedge_core::{Cause, CauseKind};

use direct::{Direct, Reached};
pub(crate) use moves::Subject;
pub use moves::{Direction, Far, Move, Ticket};
pub use parts::{Blank, Remainder};
pub use shape::Shape;

use crate::wire::{FrameHeader, Offer, Outgoing};

/// A bound address, numbered by the transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortId(pub usize);

/// A reliable, ordered, two-way path for frames. The transport numbers links densely, and uses a
/// number again only after [`Transport::close`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkId(pub usize);

/// Whether a thread may sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rest {
    /// No: there is work to do now.
    Busy,
    /// Yes, until the fd is readable or this time comes.
    Until(Option<Instant>),
}

/// Whether the frames that were sent on a link are reaching the peer's host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Transit {
    /// They have, or the transport can't tell.
    Clear,
    /// Some are on their way.
    Busy,
    /// That host has been silent for much longer than a round trip takes.
    Stalled,
}

pub(crate) mod sealed {
    pub trait Engine {}
}

/// Frames that may have arrived on one link, oldest first.
#[doc(hidden)]
pub trait Arrivals {
    /// No later one is there to get.
    fn most(&self) -> usize;

    /// A frame, if it has arrived. All before it must have.
    fn get(&self, index: usize) -> Option<(FrameHeader, Span<'_>)>;
}

/// Takes a transport's news. No method calls back into the transport.
pub trait Sink: sealed::Engine {
    /// A peer connected to `port`. The link has room for a frame.
    fn accepted(&mut self, link: LinkId, port: PortId);

    /// The same, for a link with a shape of its own.
    #[doc(hidden)]
    fn accepted_as(&mut self, link: LinkId, port: PortId, shape: Shape) {
        let _ = shape;
        self.accepted(link, port);
    }

    /// A datagram came to `port` from a new address, for which `link` now stands. Only for a shape
    /// of [datagrams](Shape::datagrams).
    fn met(&mut self, link: LinkId, port: PortId, address: Address);

    /// A frame arrived.
    fn frame(&mut self, link: LinkId, header: FrameHeader, payload: Span<'_>);

    /// Takes some of the oldest frames, for less than [`frame`](Self::frame) would cost, and returns how many. It leaves private ones.
    #[doc(hidden)]
    #[inline(always)]
    fn frames(&mut self, link: LinkId, frames: impl Arrivals) -> usize
    where
        Self: Sized,
    {
        let _ = (link, frames);
        0
    }

    /// The `start` of a payload of `len` bytes arrived. On `None` nothing was taken, and the frame
    /// must be given whole.
    fn begin_frame(
        &mut self,
        link: LinkId,
        header: FrameHeader,
        start: Span<'_>,
        len: usize,
    ) -> Option<Remainder>;

    /// Lets `fill` put the next bytes of a begun frame where they belong.
    fn resume_frame(
        &mut self,
        link: LinkId,
        rest: &mut Remainder,
        fill: impl FnOnce(&mut Blank<'_>),
    ) where
        Self: Sized,
    {
        let mut fill = Some(fill);
        self.fill_frame(link, rest, &mut |blank| {
            fill.take().into_iter().for_each(|fill| fill(blank))
        });
    }

    /// The same, in a form that a trait object can have.
    #[doc(hidden)]
    fn fill_frame(
        &mut self,
        link: LinkId,
        rest: &mut Remainder,
        fill: &mut dyn FnMut(&mut Blank<'_>),
    );

    /// A link that refused a frame is worth trying again.
    fn writable(&mut self, link: LinkId);

    /// So many more of the link's sent frames will arrive even if this process exits.
    fn settled(&mut self, link: LinkId, frames: u64);

    /// The transport had to repeat a connection attempt or a frame.
    fn retried(&mut self, link: LinkId);

    /// A [`Move`] is over. If it failed, the engine moves the bytes in frames.
    fn moved(&mut self, ticket: Ticket, succeeded: bool);

    /// A [`Move`] failed, and may have been carried out all the same. A write is then not repeated.
    fn moved_in_doubt(&mut self, ticket: Ticket, cause: Cause) {
        let _ = cause;
        self.moved(ticket, false);
    }

    /// Whether the link's peer is worth probing: an operation waits on it, or it has yet to greet,
    /// or to hang up after a refusal.
    fn is_awaited(&mut self, link: LinkId) -> bool;

    /// The link's connection broke, but its peer may live. Only for a shape that [resumes](Shape::resumes).
    ///
    /// What was on its way is forgotten, in both directions. The transport then connects the link anew and
    /// reports [`writable`](Self::writable), or waits for the peer to, and in the end reports [`down`](Self::down).
    fn interrupted(&mut self, link: LinkId);

    /// Gives back a frame that a peer which has ended certainly never read. They come in the order sent, just
    /// before [`down`](Self::down).
    fn unread(&mut self, link: LinkId, header: FrameHeader, payload: Span<'_>);

    /// The link is dead. Report this only after every frame that the peer got through, on this
    /// link or on one that it was still opening.
    fn down(&mut self, link: LinkId, cause: Cause);
}

/// Moves frames, and reports peers coming and going.
///
/// The engine calls it under the domain's lock, so no method may block.
pub trait Transport: Send + 'static {
    /// Its fixed traits.
    fn shape(&self) -> Shape;

    /// Another transport with the same settings and on the same device, for a new [worker](selvedge_core::Domain::worker).
    /// The domain's pool, and the regions that this one has exposed, must be of use to it too.
    fn sibling(&self) -> Result<Self>
    where
        Self: Sized,
    {
        Err(Error::unsupported("workers"))
    }

    /// For a transport that is made of others: what holds for all its links.
    #[doc(hidden)]
    fn common_shape(&self) -> Shape {
        self.shape()
    }

    /// A link's shape. If that is not [`shape`](Self::shape), the link must refuse a frame that is hurried.
    #[doc(hidden)]
    #[inline(always)]
    fn shape_of(&self, link: LinkId) -> Shape {
        let _ = link;
        self.shape()
    }

    /// A number that changes whenever frames come or go.
    #[doc(hidden)]
    fn odometer(&self) -> u64 {
        0
    }

    /// Whether any link's shape may probe.
    #[doc(hidden)]
    #[inline(always)]
    fn may_probe(&self) -> bool {
        self.shape().probes
    }

    /// Whether any link's shape may resume.
    #[doc(hidden)]
    #[inline(always)]
    fn may_resume(&self) -> bool {
        self.shape().resumes
    }

    /// How a link reaches the peer at `address`.
    #[doc(hidden)]
    fn path(&self, link: LinkId, address: &Address) -> Path {
        let _ = link;
        Path::new(vec![Rail::new(address.clone(), RailState::Active)], Vec::new())
    }

    /// An fd that is readable while [`service`](Self::service) has work, such as an epoll fd.
    fn fd(&self) -> BorrowedFd<'_>;

    /// More such fds. An epoll fd for them all would slow each arrival.
    #[doc(hidden)]
    fn other_fds(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// An eventfd that peers write to have this side [`poll`](Self::poll). It is watched for edges and
    /// never read, which makes it the quickest way to wake a sleeper.
    fn bell(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Replaces any host name in an address that a program gave. This alone may block, since no lock is held.
    fn look_up(address: &Address) -> Result<Address>
    where
        Self: Sized,
    {
        Ok(address.clone())
    }

    /// Checks an address, and returns the spelling that [`bind`](Self::bind) would give it.
    fn resolve(&self, address: &Address) -> Result<Address>;

    /// A name for a connected endpoint, which takes no links.
    fn anonymous(&mut self) -> Result<Address> {
        Err(Error::unsupported("connected endpoints"))
    }

    /// Starts to take links at `address`, or at a fresh one.
    fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)>;

    /// Frees the address. Links that were reported live on.
    fn unbind(&mut self, port: PortId);

    /// Starts a link. The error is for faults here; an absent peer is reported by [`Sink::down`].
    /// `from` is the caller's own port, which a connected endpoint lacks.
    fn connect(&mut self, from: Option<PortId>, address: &Address) -> Result<LinkId>;

    /// Starts a connected endpoint's link from the local address `source`, where links have such a thing.
    fn connect_from(&mut self, source: &Address, address: &Address) -> Result<LinkId> {
        let _ = source;
        self.connect(None, address)
    }

    /// Why a link that was just started has failed, if that is known already.
    #[doc(hidden)]
    fn refusal(&self, link: LinkId) -> Option<Cause> {
        let _ = link;
        None
    }

    /// Whether a new link may carry messages before its peer has answered. The peer can't hold those back, even
    /// when it is past its cap on unmatched messages. So say no if connecting needs the peer's progress anyway.
    fn may_send_unanswered(&self, link: LinkId) -> bool {
        let _ = link;
        true
    }

    /// Shows dialers whether a port is past that cap, for [`may_send_unanswered`](Self::may_send_unanswered).
    fn show_full(&mut self, port: PortId, is_full: bool) {
        let _ = (port, is_full);
    }

    /// Whether something on the link's path could still lose frames that have settled. Closing then waits a
    /// moment for the peer's word. Called only if the shape [resumes](Shape::resumes).
    fn may_break(&self, link: LinkId) -> bool {
        let _ = link;
        true
    }

    /// Whether the link's frames are getting through. Closing waits for those that are on their way. Called only
    /// if the shape [resumes](Shape::resumes).
    fn transit(&self, link: LinkId) -> Transit {
        let _ = link;
        Transit::Clear
    }

    /// The name by which the peer of a new link should know the endpoint at `own`.
    fn introduce(&self, link: LinkId, own: &Address) -> Address {
        let _ = link;
        own.clone()
    }

    /// Ends a link. On return the peer can make no more use of any [`Offer`].
    fn close(&mut self, link: LinkId);

    /// The same, in a way that the peer does not take for this side's end.
    #[doc(hidden)]
    fn abort(&mut self, link: LinkId) {
        self.close(link);
    }

    /// Reports [`Sink::down`] after the frames that are already here, with no wait for the peer.
    /// Needed only where two live peers can give the same address.
    fn hang_up(&mut self, link: LinkId) {
        let _ = link;
    }

    /// Copies a frame out, or returns false and later reports [`Sink::writable`] or [`Sink::down`].
    fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool;

    /// Lends a link for one hurried frame after another, with no other call between them. With `None`, it would refuse them.
    #[doc(hidden)]
    #[inline(always)]
    fn lend(&mut self, link: LinkId) -> Option<impl FnMut(Outgoing<'_>) -> bool>
    where
        Self: Sized,
    {
        Some(
            #[inline(always)]
            move |frame: Outgoing<'_>| self.send(link, frame),
        )
    }

    /// A long payload is going out in frames. Returns the most that each may hold on this link, if
    /// that is more than the shape says.
    fn widen(&mut self, link: LinkId) -> Option<usize> {
        let _ = link;
        None
    }

    /// Two sides dialed each other at once, and each sends on its own link. So one link's frames answer the other's.
    #[doc(hidden)]
    fn pair(&mut self, links: [LinkId; 2]) {
        let _ = links;
    }

    /// Makes sure that peers will notice the frames sent so far.
    fn flush(&mut self) {}

    /// Whether a [`flush`](Self::flush) would do anything. Saying no spares each post a call.
    fn needs_flush(&self) -> bool {
        true
    }

    /// Something now waits for the frames that were not [awaited](Outgoing::is_awaited). A flush follows.
    #[doc(hidden)]
    fn hasten(&mut self) {}

    /// Reports what flushes have learnt, with no system call, so that no sleeper is woken just for that.
    fn report_flushed(&mut self, sink: &mut impl Sink)
    where
        Self: Sized,
    {
        let _ = sink;
    }

    /// Reports a bounded amount of what is cheap to find. Returns whether there was anything.
    fn poll(&mut self, sink: &mut impl Sink) -> bool
    where
        Self: Sized;

    /// Reports what its fd and timers have to tell. Called when they wake a sleeper, and before a
    /// wait gives up. [`poll`](Self::poll) always follows.
    fn service(&mut self, sink: &mut impl Sink)
    where
        Self: Sized,
    {
        let _ = sink;
    }

    /// Does the same now and then while a caller polls, with no sign that anything is due. What it
    /// skips, a later tick must find.
    fn tick(&mut self, sink: &mut impl Sink)
    where
        Self: Sized,
    {
        self.service(sink);
    }

    /// Makes sure that any later news makes its fd readable, and then looks for earlier news.
    fn arm(&mut self) -> Rest;

    /// Describes `buffer` so that the peer can [`pull`](Self::pull) it.
    fn offer(&mut self, link: LinkId, buffer: &Buffer) -> Option<Offer> {
        let _ = (link, buffer);
        None
    }

    /// Ends an offer on a link that is still open.
    fn retract(&mut self, link: LinkId, offer: Offer) {
        let _ = (link, offer);
    }

    /// Ends every offer and every move on a link, whose frames go on flowing. On return the peer can make no use
    /// of those offers, and no device touches the moves' buffers. On false the engine closes the link instead.
    fn revoke(&mut self, link: LinkId) -> bool {
        let _ = link;
        false
    }

    /// Starts a move and later reports [`Sink::moved`], or returns false to decline it.
    fn start(&mut self, link: LinkId, job: Move<'_>) -> bool {
        let _ = (link, job);
        false
    }

    /// Lets peers' devices reach a region, and returns the key that they need.
    fn expose(&mut self, memory: &Memory, token: Token) -> Result<Option<u32>> {
        let _ = (memory, token);
        Ok(None)
    }

    /// Lets peers on this host [reach](Self::reach) a region by themselves, if it can.
    #[doc(hidden)]
    fn publish(&mut self, memory: &Memory, token: Token) {
        let _ = (memory, token);
    }

    /// Has peers leave a published region to the engine from now on. An access that has begun goes on.
    #[doc(hidden)]
    fn withdraw(&mut self, token: Token) {
        let _ = token;
    }

    /// Makes an access to a region that the link's peer has published.
    #[doc(hidden)]
    #[inline(always)]
    fn reach(&mut self, link: LinkId, direct: Direct<'_>) -> Reached {
        let _ = (link, direct);
        Reached::Declined
    }

    /// Undoes [`expose`](Self::expose). On return neither a device nor a peer touches the region.
    fn conceal(&mut self, token: Token) {
        let _ = token;
    }

    /// A receive now waits on the link's peer. Called only if the shape [probes](Shape::probes).
    fn watch(&mut self, link: LinkId) {
        let _ = link;
    }

    /// Whether frames may beat a [`pull`](Self::pull) of this offer. The engine then times both.
    fn pulls_slowly(&self, link: LinkId, offer: Offer) -> bool {
        let _ = (link, offer);
        false
    }

    /// Copies up to `len` offered bytes from offset `at` to the same offset of `into`, and returns
    /// how many. On `None` the engine asks for the message in frames.
    fn pull(
        &mut self,
        link: LinkId,
        offer: Offer,
        at: usize,
        len: usize,
        into: &mut Buffer,
    ) -> Option<usize> {
        let _ = (link, offer, at, len, into);
        None
    }
}
