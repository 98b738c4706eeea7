//! Makes a group of some members. They know each other's addresses, so they have only to agree on a lane.

use selvedge_core::{AtomicOp, Error, Result};

use super::lane::{Lane, Sleeper};
use super::{movement, reduction};

/// Programs choose their own lanes below this one.
const FIRST_LANE: u16 = 1 << 15;
const ATTEMPTS: u32 = 64;

/// What a member passed.
#[derive(Clone, Copy)]
pub(super) struct Choice {
    pub color: u32,
    pub key: usize,
}

impl Choice {
    fn to_bytes(self) -> Vec<u8> {
        [&self.color.to_le_bytes()[..], &self.key.to_le_bytes()].concat()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (color, key) = bytes.split_first_chunk()?;
        Some(Self {
            color: u32::from_le_bytes(*color),
            key: usize::from_le_bytes(key.try_into().ok()?),
        })
    }
}

pub(super) async fn split<S: Sleeper>(
    parent: &mut Lane<S>,
    own: Option<Choice>,
) -> Result<Option<Lane<S>>> {
    let choices =
        movement::allgather(parent, &own.map(Choice::to_bytes).unwrap_or_default()).await?;
    let fellow = |(rank, bytes): (usize, &Vec<u8>)| {
        let theirs = Choice::from_bytes(bytes)?;
        (theirs.color == own?.color).then_some((theirs.key, rank))
    };
    let mut members = Vec::from_iter(choices.iter().enumerate().filter_map(fellow));
    members.sort_unstable();
    let rank = members.iter().position(|(_, rank)| *rank == parent.rank);
    for attempt in 0..ATTEMPTS {
        // The same on every member, and unlike that of any recent group, whose links may still be closing.
        let id = parent.serial().wrapping_add(attempt << 16).wrapping_mul(0x9e37_79b9) | 1;
        let number = FIRST_LANE | (id >> 16) as u16;
        let opened = match rank.map(|rank| parent.open_beside(number, rank)).transpose() {
            Err(Error::AddressInUse(_)) => None,
            opened => Some(opened?),
        };
        // Nobody sends on the lane before everyone has it open.
        let mut is_free = [u8::from(opened.is_some())];
        reduction::reduce(parent, AtomicOp::Min, &is_free, |_| 0..1)
            .await?
            .copy_to(&mut is_free, 0);
        let Some(mut lane) = opened.filter(|_| is_free == [1]) else { continue };
        if let Some(lane) = &mut lane {
            members
                .iter()
                .try_for_each(|(_, rank)| lane.enrol(&parent.addresses[*rank]).map(drop))?;
            lane.adopt_id(id)?;
        }
        return Ok(lane);
    }
    Err(Error::invalid("no lane is free on all of the members; drop some groups"))
}
