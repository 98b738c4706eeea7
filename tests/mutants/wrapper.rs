//! A provider that is shm in all but one fault.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use selvedge::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    SpuriousWakeUp,
    LostWakeUp,
    SwappedMessages,
    DoubledCompletion,
    DroppedCompletion,
    FlippedByte,
    IgnoredKey,
}

/// Most faults strike only now and then, as real ones do.
const EVERY: usize = 29;

pub struct Mutant<T: ?Sized> {
    inner: Arc<T>,
    fault: Fault,
    count: AtomicUsize,
}

pub fn mutate<T: ?Sized>(inner: Arc<T>, fault: Fault) -> Arc<Mutant<T>> {
    Arc::new(Mutant { inner, fault, count: AtomicUsize::new(1) })
}

impl<T: ?Sized> Mutant<T> {
    fn strikes(&self, fault: Fault) -> bool {
        self.fault == fault && self.count.fetch_add(1, Relaxed).is_multiple_of(EVERY)
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($argument: $type),*) -> $result { self.inner.$name($($argument),*) })*
    };
}

impl Provider for Mutant<Shm> {
    forward! {
        name() -> &str;
        version() -> &str;
        offers() -> Result<Vec<Info>>;
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        Ok(mutate(self.inner.open(info, options)?, self.fault))
    }
}

impl Domain for Mutant<dyn Domain> {
    forward! {
        info() -> &Info;
        address_vector() -> Result<Arc<dyn AddressVector>>;
        alloc(len: usize) -> Result<Buffer>;
        event_queue() -> Result<Arc<dyn EventQueue>>;
        counter() -> Result<Arc<dyn Counter>>;
        listen(address: Option<&Address>, events: &Arc<dyn EventQueue>) -> Result<Arc<dyn Listener>>;
        register(memory: Memory, access: Access) -> Result<Region>;
    }

    fn completion_queue(&self, size: usize) -> Result<Arc<dyn CompletionQueue>> {
        Ok(mutate(self.inner.completion_queue(size)?, self.fault))
    }

    fn endpoint(&self, options: EndpointOptions) -> Result<Arc<dyn Endpoint>> {
        Ok(mutate(self.inner.endpoint(options)?, self.fault))
    }
}

impl WaitObject for Mutant<dyn CompletionQueue> {
    forward! { wait_fd() -> Result<WaitFd>; }
}

impl Mutant<dyn CompletionQueue> {
    fn tamper(&self, entries: &mut Vec<Completion>, taken: usize) -> Result<usize> {
        let before = entries.len() - taken;
        let Some(last) = entries.last_mut().filter(|_| taken > 0) else { return Ok(0) };
        if self.strikes(Fault::SpuriousWakeUp) {
            rustix::io::write(self.inner.wait_fd()?, &1u64.to_ne_bytes()).unwrap();
        } else if self.fault == Fault::LostWakeUp {
            let _ = rustix::io::read(self.inner.wait_fd()?, &mut [0; 8]);
        } else if self.strikes(Fault::DoubledCompletion) {
            let double =
                Completion::new(last.kind(), last.context(), last.len(), Some(last.bytes().into()));
            entries.push(double);
        } else if self.strikes(Fault::DroppedCompletion) {
            entries.pop();
        }
        Ok(entries.len() - before)
    }
}

impl CompletionQueue for Mutant<dyn CompletionQueue> {
    forward! {
        id() -> ObjectId;
        push(context: u64) -> Result<()>;
    }

    fn read(&self, entries: &mut Vec<Completion>, max: usize) -> Result<usize> {
        let taken = self.inner.read(entries, max)?;
        self.tamper(entries, taken)
    }

    fn wait(
        &self,
        entries: &mut Vec<Completion>,
        max: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        loop {
            let taken = self.inner.wait(entries, max, timeout)?;
            if let left @ 1.. = self.tamper(entries, taken)? {
                return Ok(left);
            } else if taken == 0 {
                return Ok(0);
            }
        }
    }
}

/// With keys ignored, every write goes to the first region that was written.
static FIRST_KEY: OnceLock<u64> = OnceLock::new();
static HELD_BACK: Mutex<Option<Message>> = Mutex::new(None);

impl Endpoint for Mutant<dyn Endpoint> {
    forward! {
        id() -> ObjectId;
        address() -> &Address;
        peers() -> &Arc<dyn AddressVector>;
        inject(message: Message<&[u8]>) -> Result<()>;
        recv(receive: Receive) -> Result<(), Failure>;
        send_batch(messages: &mut VecDeque<Message>) -> Result<()>;
        recv_batch(receives: &mut VecDeque<Receive>) -> Result<()>;
        cancel(context: u64) -> Result<bool>;
        close(timeout: Duration) -> Result<()>;
        statistics() -> Result<Statistics>;
        peek(peek: Peek) -> Result<Option<Completion>>;
        read(rma: Rma) -> Result<(), Failure>;
        atomic(atomic: Atomic) -> Result<(), Failure>;
    }

    fn send(&self, mut message: Message) -> Result<(), Failure> {
        if self.strikes(Fault::FlippedByte) {
            let (mut bytes, middle) = (message.payload.to_vec(), message.payload.len() / 2);
            bytes[middle] ^= 1;
            message.payload = bytes.into();
        } else if self.strikes(Fault::SwappedMessages) {
            *HELD_BACK.lock().unwrap() = Some(message);
            return Ok(());
        }
        self.inner.send(message)?;
        HELD_BACK.lock().unwrap().take().map_or(Ok(()), |held| self.inner.send(held))
    }

    fn write(&self, mut rma: Rma) -> Result<(), Failure> {
        if self.fault == Fault::IgnoredKey {
            let token = rma.remote.token;
            rma.remote.token =
                Token::new(*FIRST_KEY.get_or_init(|| token.key()), token.size(), token.access());
        }
        self.inner.write(rma)
    }
}
