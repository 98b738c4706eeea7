//! An endpoint whose transport a test can reach behind the engine's back, and an honest peer for it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use selvedge_core::provider::Arena;
use selvedge_core::{
    Address, Buffer, Completion, CompletionLevel, CompletionQueue, Domain, DomainOptions, Endpoint,
    EndpointOptions, Message, PeerId, Provider, Receive, Result,
};
use selvedge_engine::{
    LinkId, Move, Offer, Outgoing, PortId, Rest, Shape, Sink, Transport, open_domain,
};

use crate::victim::{WATCHDOG, eventually};

/// The meddled side's only link.
pub(crate) const LINK: LinkId = LinkId(0);

struct Shared<T> {
    transport: Mutex<T>,
    has_engine_closed: AtomicBool,
}

/// What the engine holds. It leaves the closing of a link to the test.
struct Proxy<T> {
    shared: Arc<Shared<T>>,
    fd: OwnedFd,
}

macro_rules! forward {
    ($(fn $name:ident($this:ty $(, $argument:ident: $type:ty)*) -> $result:ty;)*) => {
        $(fn $name(self: $this $(, $argument: $type)*) -> $result {
            self.shared.transport.lock().unwrap().$name($($argument),*)
        })*
    };
}

impl<T: Transport> Transport for Proxy<T> {
    forward! {
        fn shape(&Self) -> Shape;
        fn resolve(&Self, address: &Address) -> Result<Address>;
        fn bind(&mut Self, address: Option<&Address>) -> Result<(PortId, Address)>;
        fn unbind(&mut Self, port: PortId) -> ();
        fn connect(&mut Self, from: Option<PortId>, address: &Address) -> Result<LinkId>;
        fn send(&mut Self, link: LinkId, frame: Outgoing<'_>) -> bool;
        fn flush(&mut Self) -> ();
        fn poll(&mut Self, sink: &mut impl Sink) -> bool;
        fn service(&mut Self, sink: &mut impl Sink) -> ();
        fn arm(&mut Self) -> Rest;
        fn offer(&mut Self, link: LinkId, buffer: &Buffer) -> Option<Offer>;
        fn retract(&mut Self, link: LinkId, offer: Offer) -> ();
        fn start(&mut Self, link: LinkId, job: Move<'_>) -> bool;
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    fn close(&mut self, _: LinkId) {
        self.shared.has_engine_closed.store(true, Ordering::Relaxed);
    }
}

pub(crate) struct Side {
    pub domain: Arc<dyn Domain>,
    pub endpoint: Arc<dyn Endpoint>,
    pub queue: Arc<dyn CompletionQueue>,
}

impl Side {
    fn of(domain: Arc<dyn Domain>) -> Self {
        let queue = domain.completion_queue(64).unwrap();
        Self { endpoint: domain.endpoint(EndpointOptions::new(&queue)).unwrap(), domain, queue }
    }

    pub fn know(&self, other: &Self) -> PeerId {
        self.endpoint.peers().insert(other.endpoint.address()).unwrap()
    }

    pub fn next(&self) -> Completion {
        self.queue.next(Some(WATCHDOG)).unwrap().expect("no entry came")
    }
}

pub(crate) struct Meddled<T> {
    pub own: Side,
    pub honest: Side,
    shared: Arc<Shared<T>>,
}

impl<T: Transport> Meddled<T> {
    /// The two sides have a link, which the honest one opened.
    pub fn new(provider: impl Provider, transport: T, arena: impl Arena + 'static) -> Self {
        let (info, options) =
            (provider.offers().unwrap().remove(0), DomainOptions::new().automatic_progress());
        let fd = transport.fd().try_clone_to_owned().unwrap();
        let shared =
            Arc::new(Shared { transport: transport.into(), has_engine_closed: false.into() });
        let proxy = Proxy { shared: shared.clone(), fd };
        let [own, honest] =
            [open_domain(proxy, arena, &info, &options), provider.open(&info, &options)]
                .map(|domain| Side::of(domain.unwrap()));
        own.endpoint.recv(Receive::new(vec![0])).unwrap();
        let first = Message::new(vec![1]).to(honest.know(&own)).level(CompletionLevel::Delivery);
        honest.endpoint.send(first).unwrap();
        [&own, &honest].into_iter().for_each(|side| drop(side.next().into_result().unwrap()));
        Self { own, honest, shared }
    }

    pub fn transport(&self) -> MutexGuard<'_, T> {
        self.shared.transport.lock().unwrap()
    }

    /// Stretches the moment between a link's report as down, which `fail` causes, and its closing.
    pub fn assert_a_late_send_fails(&self, fail: impl FnOnce(&mut T)) {
        fail(&mut self.transport());
        eventually(|| {
            assert!(self.own.queue.next(Some(Duration::ZERO)).unwrap().is_none());
            self.shared.has_engine_closed.load(Ordering::Relaxed).then_some(())
        });
        self.honest.endpoint.send(Message::new(vec![2]).to(self.honest.know(&self.own))).unwrap();
        let early = self.honest.queue.next(Some(Duration::from_millis(300))).unwrap();
        self.transport().close(LINK);
        let send = early.unwrap_or_else(|| self.honest.next());
        assert!(send.error().is_some(), "a message that nobody took completed as a success");
    }
}
