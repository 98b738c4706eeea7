//! Which capabilities and orderings an offer has, and which of them a caller is given.

use selvedge::{Capabilities, EndpointType, Info};

use crate::abi::{Flags, Order};

const KINDS: Flags = Flags::MSG.union(Flags::TAGGED).union(Flags::RMA).union(Flags::ATOMIC);
const MESSAGE_SIDES: Flags = Flags::SEND.union(Flags::RECV);
const MEMORY_SIDES: Flags =
    Flags::READ.union(Flags::WRITE).union(Flags::REMOTE_READ).union(Flags::REMOTE_WRITE);

pub const DOMAIN: Flags = Flags::LOCAL_COMM.union(Flags::REMOTE_COMM);
pub const TRANSMIT: Flags =
    KINDS.union(Flags::SEND).union(Flags::READ).union(Flags::WRITE).union(Flags::FENCE);
pub const RECEIVE: Flags = KINDS
    .union(Flags::RECV)
    .union(Flags::REMOTE_READ)
    .union(Flags::REMOTE_WRITE)
    .union(Flags::DIRECTED_RECV)
    .union(Flags::MULTI_RECV)
    .union(Flags::SOURCE)
    .union(Flags::SOURCE_ERR)
    .union(Flags::RMA_EVENT);

/// Orderings that hold only while no device serves a region. Writes may always overtake reads,
/// whose replies are streamed.
pub const ORDER_IN_FRAMES: Order = Order::RAW
    .union(Order::WAW)
    .union(Order::SAW)
    .union(Order::RMA_RAR)
    .union(Order::RMA_RAW)
    .union(Order::RMA_WAW);

pub fn supported(offer: &Info) -> Flags {
    let same_name = offer.capabilities.iter_names().filter_map(|(name, _)| Flags::from_name(name));
    let mut caps = same_name.collect::<Flags>() | MESSAGE_SIDES;
    caps.set(MEMORY_SIDES | Flags::RMA_EVENT, offer.capabilities.contains(Capabilities::RMA));
    caps.set(Flags::SOURCE_ERR | Flags::AV_USER_ID, caps.contains(Flags::SOURCE));
    if offer.ip.is_some_and(|ip| ip.is_loopback()) {
        caps.remove(Flags::REMOTE_COMM);
    }
    caps
}

/// What was asked for, what that implies, and whatever changes nothing for those who ignore it.
pub fn given(supported: Flags, asked: Flags) -> Flags {
    if asked.is_empty() {
        // The first is strictly a flag of operations, and the others change what entries say.
        return supported - Flags::REMOTE_CQ_DATA - Flags::SOURCE_ERR - Flags::AV_USER_ID;
    }
    let mut caps = asked | Flags::MULTI_RECV | Flags::FENCE | DOMAIN;
    if !asked.intersects(KINDS) {
        caps |= KINDS;
    }
    for (kinds, sides) in
        [(Flags::MSG | Flags::TAGGED, MESSAGE_SIDES), (Flags::RMA | Flags::ATOMIC, MEMORY_SIDES)]
    {
        if caps.intersects(kinds) && !asked.intersects(sides) {
            caps |= sides;
        }
    }
    caps & supported
}

pub fn order(offer: &Info) -> Order {
    let atomics = Order::ATOMIC_RAR | Order::ATOMIC_RAW | Order::ATOMIC_WAR | Order::ATOMIC_WAW;
    match offer.endpoint_type {
        EndpointType::Dgram => Order::empty(),
        _ => Order::SAS | atomics | ORDER_IN_FRAMES,
    }
}
