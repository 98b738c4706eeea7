//! A first message. `SELVEDGE_PROVIDER` chooses the provider.

use selvedge::{EndpointOptions, Hints, Message, Receive};

fn main() -> selvedge::Result<()> {
    let domain = selvedge::open(&Hints::new())?;
    let queue = domain.completion_queue(1024)?;
    let alice = domain.endpoint(EndpointOptions::new(&queue))?;
    let bob = domain.endpoint(EndpointOptions::new(&queue))?;

    // An address prints and parses, so Bob could as well be in another process.
    let to_bob = alice.peers().insert(bob.address())?;
    bob.recv(Receive::pooled(64).tag(7))?;
    alice.inject(Message::borrowed(b"hello").to(to_bob).tag(7))?;

    let entry = queue.next(None)?.expect("there is no time-out").into_result()?;
    println!("Bob got {:?} at {}", String::from_utf8_lossy(entry.bytes()), bob.address());
    Ok(())
}
