//! What programs rely on that no signature shows.

use std::fmt::Debug;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use selvedge::tokio as rt;
use selvedge::{
    AddressVector, Atomic, AtomicOp, Backpressure, Buffer, Completion, CompletionQueue, Counter,
    Discovery, Domain, Endpoint, EndpointOptions, Error, Event, EventQueue, Failure, Group, Hints,
    Listener, Memory, Message, Provider, Receive, Region, Rma, SharedBuffer, Shm, Token, WaitFd,
    open, scif,
};

fn is_shareable<T: Send + Sync + Debug + 'static>() {}

#[test]
fn handles_cross_threads_and_print() {
    macro_rules! all { ($($handle:ty),*) => { $(is_shareable::<$handle>();)* }; }
    all!(
        Buffer,
        SharedBuffer,
        Completion,
        Error,
        Failure,
        Event,
        Memory,
        Region,
        Group,
        WaitFd,
        EndpointOptions
    );
    all!(
        Arc<dyn Domain>,
        Arc<dyn Endpoint>,
        Arc<dyn Listener>,
        Arc<dyn AddressVector>,
        Arc<dyn Provider>
    );
    all!(Arc<dyn CompletionQueue>, Arc<dyn EventQueue>, Arc<dyn Counter>);
    all!(scif::Node, scif::Connection, scif::Window, scif::Error);
    all!(rt::Endpoint, rt::Listener, rt::Receiver);

    let domain = open(&Hints::new().provider("shm")).unwrap();
    let options = EndpointOptions::new(&domain.completion_queue(1).unwrap());
    let endpoint = domain.endpoint(options).unwrap();
    assert_eq!(format!("{endpoint:?}"), format!("Endpoint({:?})", endpoint.address()));
}

#[test]
fn an_error_keeps_its_meaning_as_an_io_error() {
    let error = io::Error::from(Error::WouldBlock(Backpressure::RecvDepth(1)));
    assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
    assert_eq!(error.downcast().ok(), Some(Error::WouldBlock(Backpressure::RecvDepth(1))));
    assert_eq!(
        io::Error::from(Error::os("open", libc::EACCES)).kind(),
        io::ErrorKind::PermissionDenied
    );
}

/// Whether a future is `Send` follows from its body, so a change there could break callers.
#[tokio::test]
async fn futures_can_be_spawned() {
    fn is_send(_: impl Future + Send) {}
    let domain = open(&Hints::new().provider("shm")).unwrap();
    let (endpoint, remote) = (rt::Endpoint::open(&domain).unwrap(), Token::from_key(0).at(0));
    is_send(rt::Endpoint::connect(&domain, endpoint.address()));
    is_send(rt::Endpoint::builder(&domain).connect(endpoint.address()));
    is_send(rt::Listener::bind(&domain, None).unwrap().accept());
    is_send(endpoint.send(Message::new(b"")));
    is_send(endpoint.recv(Receive::pooled(0)));
    is_send(endpoint.receiver(Receive::pooled(0), 1).unwrap().next());
    is_send(endpoint.read(Rma::new(b"", remote)));
    is_send(endpoint.write(Rma::new(b"", remote)));
    is_send(endpoint.atomic(Atomic::new(AtomicOp::Sum, &[0u8], remote)));
    is_send(endpoint.close(Duration::ZERO));
    is_send(endpoint.closed());
}

#[test]
fn a_folder_holds_fresh_shm_addresses() {
    let folder = tempfile::tempdir().unwrap();
    let provider: Arc<dyn Provider> = Arc::new(Shm::new().folder(folder.path()));
    let domain = Discovery::among(&[provider], &Hints::new()).best().unwrap().open().unwrap();
    let options = EndpointOptions::new(&domain.completion_queue(1).unwrap());
    let endpoint = domain.endpoint(options).unwrap();
    let socket = Path::new(endpoint.address().location());
    assert!(socket.exists() && socket.parent() == Some(folder.path()), "{socket:?}");
}

/// A program's own queue type, which names a queue without keeping it.
struct Unowned(selvedge::ObjectId);

impl selvedge::WaitObject for Unowned {
    fn wait_fd(&self) -> selvedge::Result<WaitFd> {
        Err(Error::Closed)
    }
}

impl CompletionQueue for Unowned {
    fn id(&self) -> selvedge::ObjectId {
        self.0
    }
    fn read(&self, _: &mut Vec<Completion>, _: usize) -> selvedge::Result<usize> {
        Err(Error::Closed)
    }
    fn wait(
        &self,
        _: &mut Vec<Completion>,
        _: usize,
        _: Option<Duration>,
    ) -> selvedge::Result<usize> {
        Err(Error::Closed)
    }
    fn push(&self, _: u64) -> selvedge::Result<()> {
        Err(Error::Closed)
    }
}

#[test]
fn an_endpoint_keeps_its_queue_even_if_a_wrapper_does_not() {
    let domain = open(&Hints::new().provider("shm")).unwrap();
    let queue = domain.completion_queue(2).unwrap();
    let unowned: Arc<dyn CompletionQueue> = Arc::new(Unowned(queue.id()));
    let endpoint = domain.endpoint(EndpointOptions::new(&unowned)).unwrap();
    drop(queue);
    for context in 0..2 {
        endpoint.recv(Receive::pooled(8).context(context)).unwrap();
        assert!(endpoint.cancel(context).unwrap());
    }
    let refusal = endpoint.recv(Receive::pooled(8)).unwrap_err();
    assert_eq!(refusal.error, Error::WouldBlock(Backpressure::QueueSize(2)));
    drop(endpoint);
    let error = domain.endpoint(EndpointOptions::new(&unowned)).unwrap_err();
    assert_eq!(error.to_string(), "the completion queue has been dropped");
}
