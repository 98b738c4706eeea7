//! One thread passes 8-byte tagged messages between two shm domains, for callgrind to count.
//! Usage: count posted|pooled|masked|unexpected|owned|auto ROUNDS

use selvedge::{CompletionKind, EndpointOptions, Hints, Message, Receive, Result};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let (work, rounds) = (arguments[1].as_str(), arguments[2].parse::<u64>().expect("a count"));
    let [pooled, masked, late, owned] =
        ["pooled", "masked", "unexpected", "owned"].map(|name| name == work);

    let open =
        || selvedge::open(&Hints::new().provider(if work == "auto" { "auto" } else { "shm" }));
    let domains = [open()?, open()?];
    let queues = [domains[0].completion_queue(1024)?, domains[1].completion_queue(1024)?];
    let endpoint = |side: usize| domains[side].endpoint(EndpointOptions::new(&queues[side]));
    let ends = [endpoint(0)?, endpoint(1)?];
    let peers =
        [ends[0].peers().insert(ends[1].address())?, ends[1].peers().insert(ends[0].address())?];
    let mut inboxes = [Some(domains[0].alloc(8)?), Some(domains[1].alloc(8)?)];
    let mut outboxes = [Some(domains[0].alloc(8)?), Some(domains[1].alloc(8)?)];
    let mut entries = Vec::with_capacity(4);

    for round in 0..rounds {
        let (from, to) = ((round & 1) as usize, (!round & 1) as usize);
        let mut post = || {
            let receive =
                if pooled { Receive::pooled(8) } else { Receive::new(inboxes[to].take().unwrap()) };
            ends[to].recv(receive.tag(7).ignore(if masked { 0xff00 } else { 0 }))
        };
        if !late {
            post()?;
        }
        if owned {
            let mut buffer = outboxes[from].take().unwrap();
            buffer.copy_from_slice(&round.to_ne_bytes());
            ends[from].send(Message::new(buffer).to(peers[from]).tag(7))?;
            while queues[from].read(&mut entries, 1)? == 0 {
                queues[to].read(&mut Vec::new(), 0)?;
            }
            outboxes[from] = entries.pop().unwrap().take_buffer();
        } else {
            ends[from].inject(Message::borrowed(&round.to_ne_bytes()).to(peers[from]).tag(7))?;
        }
        if late {
            assert_eq!(queues[to].read(&mut entries, 1)?, 0);
            post()?;
        }
        while queues[to].read(&mut entries, 1)? == 0 {
            queues[from].read(&mut Vec::new(), 0)?;
        }
        let entry = &mut entries[0];
        assert!(entry.kind() == CompletionKind::Recv && entry.bytes() == round.to_ne_bytes());
        if !pooled {
            inboxes[to] = entry.take_buffer();
        }
        entries.clear();
    }
    Ok(())
}
