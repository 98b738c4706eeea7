//! A job that hangs, for `selvedge top` to explain. Rank 1 sends tag 8, and rank 0 waits for tag 7.
//!
//! `cargo build --example wrong_tag && selvedge run -n 2 target/debug/examples/wrong_tag & selvedge top $!`

use selvedge::{Job, Message, Receive};

fn main() -> selvedge::Result<()> {
    let mut job = Job::join()?;
    match job.rank() {
        0 => {
            job.endpoint.recv(Receive::pooled(64).from(job.peer(1)).tag(7))?;
            job.queue.next(None)?;
        }
        1 => job.endpoint.inject(Message::borrowed(b"hello").to(job.peer(0)).tag(8))?,
        _ => {}
    }
    job.group.barrier()
}
