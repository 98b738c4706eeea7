//! A group of three: the victim, and two threads of the survivor, which must both name it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use selvedge::{Address, AtomicOp, Error, Group, GroupOptions, SharedBuffer};

use super::station::Station;
use super::tally::Counts;
use super::traffic::Doom;
use crate::payload::Stamp;
use crate::site::Side;
use crate::{dice, spread};

const SIZE: usize = 3;

#[derive(Default)]
struct Headway {
    /// Forming counts as one.
    calls: AtomicU64,
    has_ended: AtomicBool,
}

/// This process's members, if the round has a group.
#[derive(Default)]
pub struct Members(Vec<(Arc<Headway>, JoinHandle<()>)>);

impl Members {
    /// So many calls stand for one window of a flow.
    pub const WINDOW: usize = 4;

    pub fn start(station: &Station, round: u64, theirs: &Address, doom: &Doom) -> Self {
        let victim = dice(round << 24).usize(..SIZE);
        let [main, extra] = [[1, 2], [0, 2], [0, 1]][victim];
        let mut members = vec![(victim, station.endpoint.clone())];
        if station.site.side == Side::Lead {
            let endpoint = station.domain.endpoint(station.site.options(&station.queue)).unwrap();
            members = vec![(main, station.endpoint.clone()), (extra, endpoint)];
        }
        let first = if members[0].0 == 0 { station.endpoint.address() } else { theirs };
        let start = |(rank, endpoint)| {
            let (domain, queue, doom) =
                (station.domain.clone(), station.queue.clone(), doom.clone());
            let (first, theirs, headway) =
                (first.clone(), theirs.clone(), Arc::<Headway>::default());
            let shown = headway.clone();
            let member = move || {
                let options = GroupOptions::new();
                let mut group =
                    Group::join(&domain, &endpoint, rank, SIZE, &first, &options).unwrap();
                let mut dice = dice(round << 8);
                let error = loop {
                    let number = headway.calls.fetch_add(1, SeqCst) as u32;
                    if let Err(error) = call(&mut group, number, &mut dice) {
                        break error;
                    }
                };
                let names_victim =
                    matches!(&error, Error::PeerGone { address, .. } if *address == theirs);
                assert!(
                    doom.get().is_some() && names_victim,
                    "rank {rank} of {:?}: {error}",
                    group.addresses()
                );
                headway.has_ended.store(true, SeqCst);
                queue.push(0).unwrap();
            };
            (shown, thread::spawn(member))
        };
        Self(members.into_iter().map(start).collect())
    }

    pub fn calls_made(&self) -> Option<u64> {
        self.0.iter().map(|(headway, _)| headway.calls.load(SeqCst)).min()
    }

    pub fn have_ended(&self) -> bool {
        self.0.iter().all(|(headway, _)| headway.has_ended.load(SeqCst))
    }

    pub fn finish(self, counts: &mut Counts) {
        for (headway, thread) in self.0 {
            thread.join().unwrap();
            counts.succeeded += headway.calls.load(SeqCst);
            // The call that failed. A member is never between calls for long.
            counts.cut_outbound += 1;
        }
    }
}

/// Makes the call that every member's dice choose, and checks its result.
fn call(group: &mut Group, number: u32, dice: &mut fastrand::Rng) -> Result<(), Error> {
    let (rank, root, len) = (group.rank(), dice.usize(..SIZE), spread(dice, 1, 100_000));
    let stamp = |rank: usize| Stamp { number: number + rank as u32, len };
    match dice.u8(..5) {
        0 => group.barrier()?,
        1 => group.fan_in()?,
        2 => {
            let bytes = (rank == root).then(|| SharedBuffer::new(stamp(root).bytes()));
            stamp(root).check(&group.broadcast(root, bytes)?);
        }
        3 => {
            let all = group.allgather(&stamp(rank).bytes())?;
            (0..SIZE).for_each(|rank| stamp(rank).check(&all[rank]));
        }
        _ => {
            let mut values = vec![1u32 << rank; len / 4];
            group.allreduce(AtomicOp::Sum, &mut values)?;
            assert!(values.iter().all(|sum| *sum == (1 << SIZE) - 1), "a wrong sum");
        }
    }
    Ok(())
}
