//! SCIF's one-sided write, whole: register, trade tokens, write, signal the fence, verify.
//!
//! It runs on the card's driver if there is one, and otherwise on the software node. Try it with
//! `SELVEDGE_SCIF_LATE=1` and a plain message in place of the signal, to see a missing fence.

use std::thread;
use std::time::Duration;

use selvedge::scif::{
    Connection, Initiator, Node, Port, Protection, Result, Signal, Token, Transfer, Window,
};

const LEN: usize = 1 << 20;
/// Each window is a word for the signal, and then the data.
const DATA: usize = 64;
const LANDED: u64 = 1;

fn pattern() -> Vec<u8> {
    (0..LEN).map(|index| (index % 251) as u8).collect()
}

/// Registers a window, and returns it with the token of the peer's.
fn trade_windows(connection: &Connection) -> Result<(Window, Token)> {
    let window = connection.register(DATA + LEN, Protection::READ | Protection::WRITE)?;
    connection.send_all(&window.token().to_bytes())?;
    let mut token = [0; Token::LEN];
    connection.recv_exact(&mut token)?;
    Ok((window, Token::from_bytes(&token)?))
}

fn write(connection: Connection) -> Result<()> {
    let (window, peer) = trade_windows(&connection)?;
    window.copy_in(DATA, &pattern())?;
    connection.write_to(window.at(DATA), peer.at(DATA), LEN, Transfer::empty())?;
    // The write has only been queued. Both words are stored once it has landed.
    let signal = Signal::local(window.at(0), LANDED).and_remote(peer.at(0), LANDED);
    connection.signal(Initiator::This, signal)?;
    window.wait_for(0, LANDED, Duration::from_secs(60))?;
    // The reader keeps its end open until it hears this.
    connection.send_all(b".")
}

fn verify(connection: Connection) -> Result<()> {
    let (window, _) = trade_windows(&connection)?;
    window.wait_for(0, LANDED, Duration::from_secs(60))?;
    let mut landed = vec![0; LEN];
    window.copy_out(DATA, &mut landed)?;
    assert!(landed == pattern(), "the window does not hold what was written");
    connection.recv_exact(&mut [0])
}

fn main() -> Result<()> {
    let node = Node::open()?;
    let listener = node.bind(Port::ANY)?.listen(1)?;
    let address = listener.address();
    thread::scope(|scope| {
        let writer = scope.spawn(|| write(node.connect(address)?));
        verify(listener.accept()?)?;
        writer.join().expect("the writer does not panic")
    })?;
    let place = node.driver().map_or("the software node".into(), |driver| format!("{driver:?}"));
    println!("{LEN} bytes written and verified on {place}");
    Ok(())
}
