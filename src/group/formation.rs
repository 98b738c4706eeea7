//! Every member greets rank 0, which answers with the list of addresses.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::Duration;

use selvedge_core::{
    Address, Buffer, CompletionLevel, Error, Message, PeerId, Receive, Result, SharedBuffer,
};

use super::call::Step;
use super::lane::{Lane, Part, Sleeper};
use super::reach::{self, Host, Member, socket};

const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// How much longer than rank 0 a member waits that has reached it, so as to be told who is missing.
const GRACE: Duration = Duration::from_secs(1);
/// So many missing ranks are named.
const MOST_NAMED: usize = 16;
const LONGEST_HELLO: usize = 8 + 2 * Address::MAX_LEN;

pub(super) async fn form(
    lane: &mut Lane<impl Sleeper>,
    size: usize,
    first: &Address,
    timeout: Duration,
) -> Result<()> {
    if lane.rank == 0 { lead(lane, size).await } else { follow(lane, size, first, timeout).await }
}

async fn lead(lane: &mut Lane<impl Sleeper>, size: usize) -> Result<()> {
    let own = lane.endpoint.address();
    let own = Member { heard: own.clone(), host: Host::here(), bound: socket(own), called: None };
    let mut members = BTreeMap::from([(0, own)]);
    let gathered = gather(lane, size, &mut members).await;
    // Even if that failed, so that those who have come are told why.
    members.values().try_for_each(|member| lane.enrol(&member.heard).map(drop))?;
    let members = gathered.map(|()| Vec::from_iter(members.into_values()))?;
    lane.addresses = reach::publish(&members)?;
    let list = lane.addresses.iter().map(Address::as_str).collect::<Vec<_>>().join("\n");
    let (list, id) = (SharedBuffer::new(list.into_bytes()), RandomState::new().hash_one(()) as u32);
    lane.call.arguments = id.into();
    let posted = (1..size).try_for_each(|rank| lane.post(rank, Part::Owned(list.view())));
    // Even if one has left, so that those who have the list hear of it.
    lane.adopt_id(id)?;
    posted?;
    lane.finish(None).await.map(drop)
}

async fn follow(
    lane: &mut Lane<impl Sleeper>,
    size: usize,
    first: &Address,
    timeout: Duration,
) -> Result<()> {
    let leader = lane.enrol(first)?;
    let answer = greet(lane, leader, size, timeout).await?;
    let addresses: Vec<Address> = String::from_utf8_lossy(answer.as_deref().unwrap_or_default())
        .lines()
        .map(str::parse)
        .collect::<Result<_>>()?;
    lane.adopt_id(lane.call.arguments as u32)?;
    if addresses.len() != size {
        return Err(Error::invalid("rank 0 sent a list of another size"));
    }
    addresses[1..].iter().try_for_each(|address| lane.enrol(address).map(drop))?;
    lane.addresses = addresses;
    Ok(())
}

/// A greeting's body: the group's size, the member's host and, on tcp, where the member is bound and found rank 0.
fn hello(lane: &Lane<impl Sleeper>, leader: PeerId, size: usize) -> Result<Vec<u8>> {
    let called = socket(&lane.endpoint.peers().lookup(leader)?);
    let sockets = socket(lane.endpoint.address()).into_iter().chain(called);
    let text: String = sockets.map(|socket| format!("{socket}\n")).collect();
    Ok([&(size as u64).to_le_bytes(), &Host::here().0.to_le_bytes(), text.as_bytes()].concat())
}

/// Who sent a greeting's `body` from `heard`, if it is for a group of this size.
fn read_hello(heard: &Address, body: &[u8], size: usize) -> Option<Member> {
    let (host, text) = body.strip_prefix(&(size as u64).to_le_bytes())?.split_first_chunk()?;
    let (host, text) = (Host(u64::from_le_bytes(*host)), str::from_utf8(text).ok()?);
    let sockets: Vec<SocketAddr> =
        text.lines().map(|line| line.parse().ok()).collect::<Option<_>>()?;
    Some(Member {
        heard: heard.clone(),
        host,
        bound: sockets.first().copied(),
        called: sockets.get(1).copied(),
    })
}

/// Tries until rank 0 answers. It may not have started, or its lane may still be an earlier group's.
async fn greet(
    lane: &mut Lane<impl Sleeper>,
    leader: PeerId,
    size: usize,
    timeout: Duration,
) -> Result<Option<Buffer>> {
    let (mut pause, mut extension) = (FIRST_PAUSE, Some(timeout.saturating_add(GRACE)));
    loop {
        lane.forget_failures()?;
        let hello = Message::new(hello(lane, leader, size)?).data(lane.rank as u64);
        let hello = hello.to(leader).tag(Step::Hello as u64).level(CompletionLevel::Delivery);
        let answer = async {
            lane.endpoint.send(hello)?;
            lane.next(|| "rank 0".to_owned()).await?.into_result()?;
            if extension.is_some() {
                lane.set_timeout(extension.take());
            }
            lane.finish(Some(0)).await
        };
        let refused = match answer.await {
            Err(refused @ Error::PeerGone { .. }) => refused,
            answer => return answer,
        };
        if lane.time_left() == Some(Duration::ZERO) {
            return Err(Error::TimedOut(
                format!("waiting for rank 0 of the group: {refused}").into(),
            ));
        }
        // Waiting on the empty queue keeps the program's own traffic moving.
        lane.forget_failures()?;
        lane.fill(Some(pause)).await?;
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Names the ranks that have not come.
fn absentees(members: &BTreeMap<usize, Member>, size: usize) -> String {
    let absent = (0..size).filter(|rank| !members.contains_key(rank));
    let named = Vec::from_iter(absent.take(MOST_NAMED).map(|rank| rank.to_string())).join(", ");
    match size - members.len() {
        1 => format!("rank {named}"),
        ..=MOST_NAMED => format!("ranks {named}"),
        count => format!("ranks {named} and {} more", count - MOST_NAMED),
    }
}

async fn gather(
    lane: &mut Lane<impl Sleeper>,
    size: usize,
    members: &mut BTreeMap<usize, Member>,
) -> Result<()> {
    while members.len() < size {
        lane.endpoint.recv(Receive::new(vec![0; LONGEST_HELLO]).tag(Step::Hello as u64))?;
        let hello = lane.next(|| absentees(members, size)).await?.into_result()?;
        let (Some(address), Some(rank)) = (hello.unknown_sender(), hello.data()) else { continue };
        let member = read_hello(address, hello.bytes(), size).filter(|_| rank < size as u64);
        let objection = match (member, members.get(&(rank as usize))) {
            (None, _) => format!("{address} joins a group whose size is not {size}"),
            (_, Some(Member { heard: other, .. })) if other != address => {
                format!("both {other} and {address} join as rank {rank}")
            }
            (Some(member), _) => {
                members.insert(rank as usize, member);
                continue;
            }
        };
        // It is told too.
        members.insert(
            size,
            Member { heard: address.clone(), host: Host::here(), bound: None, called: None },
        );
        return Err(Error::invalid(objection));
    }
    Ok(())
}
