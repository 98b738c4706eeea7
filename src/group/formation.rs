//! Every member greets rank 0, which answers with the list of addresses.

use std::time::Duration;

use selvedge_core::{
    Address, Buffer, CompletionLevel, Error, Message, Receive, Result, SharedBuffer,
};

use super::lane::{Lane, Step};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub(super) fn form(lane: &mut Lane, size: usize, first: &Address) -> Result<()> {
    if lane.rank == 0 {
        enrol(lane, gather(lane, size)?)?;
        let list = lane.addresses.iter().map(Address::as_str).collect::<Vec<_>>().join("\n");
        return lane.send(1..size, Step::Members, &SharedBuffer::new(list.into_bytes()));
    }
    enrol(lane, vec![first.clone()])?;
    let list = greet(lane, size)?;
    let addresses: Vec<_> =
        String::from_utf8_lossy(&list).lines().map(str::parse).collect::<Result<_>>()?;
    if addresses.len() != size {
        return Err(Error::invalid("rank 0 sent a list of another size"));
    }
    enrol(lane, addresses)
}

fn enrol(lane: &mut Lane, addresses: Vec<Address>) -> Result<()> {
    lane.peers = addresses
        .iter()
        .map(|address| lane.endpoint.peers().insert(address))
        .collect::<Result<_>>()?;
    lane.addresses = addresses;
    Ok(())
}

/// Tries until rank 0 answers. It may not have started, or its lane may still be an earlier group's.
fn greet(lane: &mut Lane, size: usize) -> Result<Buffer> {
    let mut pause = FIRST_PAUSE;
    loop {
        lane.forget_departures()?;
        let hello = Message::new((size as u64).to_le_bytes().to_vec()).data(lane.rank as u64);
        let hello =
            hello.to(lane.peers[0]).tag(Step::Hello as u64).level(CompletionLevel::Delivery);
        let delivered = lane
            .endpoint
            .send(hello)
            .map_err(Error::from)
            .and_then(|()| Ok(lane.next(|| "rank 0".to_owned())?.into_result()?));
        let refused = match delivered.and_then(|_| lane.receive(0, Step::Members)) {
            Err(refused @ Error::PeerGone { .. }) => refused,
            answer => return answer,
        };
        let left = lane.time_left().unwrap_or(pause);
        if left.is_zero() {
            return Err(Error::TimedOut(
                format!("waiting for rank 0 of the group: {refused}").into(),
            ));
        }
        // Waiting on the empty queue keeps the program's own traffic moving.
        lane.queue.next(Some(pause.min(left)))?;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

fn gather(lane: &Lane, size: usize) -> Result<Vec<Address>> {
    let mut members = std::collections::BTreeMap::from([(0, lane.endpoint.address().clone())]);
    while members.len() < size {
        lane.endpoint.recv(Receive::new(vec![0; 8]).tag(Step::Hello as u64))?;
        let absent = || {
            let first = (0..size).find(|rank| !members.contains_key(rank)).unwrap_or_default();
            format!("{} members, rank {first} among them,", size - members.len())
        };
        let hello = lane.next(absent)?.into_result()?;
        let (Some(address), Some(rank)) = (hello.unknown_sender(), hello.data()) else { continue };
        if hello.bytes() != (size as u64).to_le_bytes() || rank >= size as u64 {
            return Err(Error::invalid(format!(
                "{address} joins a group whose size is not {size}"
            )));
        }
        if let Some(other) =
            members.insert(rank as usize, address.clone()).filter(|other| other != address)
        {
            return Err(Error::invalid(format!("both {other} and {address} join as rank {rank}")));
        }
    }
    Ok(members.into_values().collect())
}
