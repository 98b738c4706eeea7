//! Groups, with each member in its own process.

use std::sync::Arc;
use std::time::Duration;

use selvedge::{
    Address, AtomicOp, CompletionQueue, Domain, Element, Endpoint, EndpointOptions, Error, Group,
    GroupOptions, Peek, SharedBuffer,
};

use crate::node::{parse_address, pattern, room};
use crate::rig::{Partner, Rig, hang};
use crate::watcher::QUIET;

cases! {
    collectives_agree_and_leave_the_program_alone: RDM, TAGGED, DIRECTED_RECV;
    reductions_are_right_at_every_length: RDM, TAGGED, DIRECTED_RECV;
    parts_of_any_length_reach_their_ranks: RDM, TAGGED, DIRECTED_RECV;
    every_member_gets_the_same_bits_at_every_size: RDM, TAGGED, DIRECTED_RECV;
    a_group_splits_by_color_and_goes_on: RDM, TAGGED, DIRECTED_RECV;
    a_barrier_waits_for_all_and_a_fan_in_only_at_rank_0: RDM, TAGGED, DIRECTED_RECV;
    members_may_start_before_rank_0: RDM, TAGGED, DIRECTED_RECV, WELL_KNOWN_ADDRESS;
    a_lane_serves_one_group_after_another: RDM, TAGGED, DIRECTED_RECV;
    forming_has_a_deadline: RDM, TAGGED, DIRECTED_RECV;
    members_that_never_come_are_named_on_those_that_do: RDM, TAGGED, DIRECTED_RECV;
    a_disagreement_is_named_on_every_member: RDM, TAGGED, DIRECTED_RECV;
    a_member_is_told_that_its_size_is_wrong: RDM, TAGGED, DIRECTED_RECV;
    a_member_that_died_unreached_is_not_awaited: RDM, TAGGED, DIRECTED_RECV;
    a_dead_member_fails_every_kind_of_call_on_every_survivor: RDM, TAGGED, DIRECTED_RECV;
}

const SIZE: usize = 6;

struct Member {
    domain: Arc<dyn Domain>,
    queue: Arc<dyn CompletionQueue>,
    endpoint: Arc<dyn Endpoint>,
}

impl Member {
    fn new(rig: &Rig, address: Option<Address>) -> Self {
        let domain = rig.open();
        let queue = domain.completion_queue(8).unwrap();
        let options =
            address.into_iter().fold(EndpointOptions::new(&queue), EndpointOptions::address);
        Self { endpoint: domain.endpoint(options).unwrap(), domain, queue }
    }

    fn join(
        &self,
        rank: usize,
        size: usize,
        first: &Address,
        options: &GroupOptions,
    ) -> Result<Group, Error> {
        Group::join(&self.domain, &self.endpoint, rank, size, first, options)
    }
}

/// Forms a group from a list, and runs `lead` as rank 0 and `helper` as each other rank.
fn in_group(
    rig: &Rig,
    lead: impl FnOnce(&mut Group, &mut [Partner]),
    helper: impl FnOnce(&mut Group, &mut Partner),
) {
    let member = Member::new(rig, None);
    let own = member.endpoint.address().as_str().as_bytes();
    let form = |list: &[u8]| {
        let addresses: Vec<_> = list.split(|byte| *byte == b'\n').map(parse_address).collect();
        Group::from_addresses(&member.domain, &member.endpoint, &addresses, &GroupOptions::new())
            .unwrap()
    };
    member.endpoint.recv(room(8)).unwrap();
    member.endpoint.recv(room(8).ignore(u64::MAX)).unwrap();
    member.queue.push(7).unwrap();
    rig.crowd(
        SIZE - 1,
        |partners| {
            let list = [vec![own.to_vec()], partners.iter_mut().map(Partner::hear).collect()]
                .concat()
                .join(&b'\n');
            partners.iter_mut().for_each(|partner| partner.tell(&list));
            lead(&mut form(&list), partners);
        },
        |_, partner| helper(&mut form(&partner.swap(own)), partner),
    );
    let mut entries = Vec::new();
    member.queue.read(&mut entries, 8).unwrap();
    assert!(
        entries.iter().map(|entry| entry.context()).eq([7]),
        "the group touched the program's queue"
    );
    assert!(member.endpoint.peek(Peek::new().ignore(u64::MAX)).unwrap().is_none());
    assert_eq!(
        member.endpoint.peers().peer_at(0),
        Ok(None),
        "the group touched the program's peers"
    );
}

fn collectives_agree_and_leave_the_program_alone(rig: &Rig) {
    let part = |group: &mut Group| {
        let rank = group.rank();
        for (root, len) in (0..SIZE).flat_map(|root| [0, 100, 300_000].map(|len| (root, len))) {
            let bytes = pattern(len, root as u64);
            let own = (rank == root).then(|| SharedBuffer::new(bytes.clone()));
            assert!(*group.broadcast(root, own).unwrap() == *bytes);
        }
        let share = |rank: usize| pattern(rank * 9000, rank as u64);
        assert!(group.allgather(&share(rank)).unwrap().into_iter().eq((0..SIZE).map(share)));
        let (mut sums, mut least) = ([rank as u64, 1], vec![2.5 - rank as f64; 5000]);
        group.allreduce(AtomicOp::Sum, &mut sums).unwrap();
        group.allreduce(AtomicOp::Min, &mut least).unwrap();
        assert!(sums == [15, 6] && least == [-2.5; 5000]);
        assert!(
            group.allreduce(AtomicOp::BitOr, &mut least).is_err()
                && group.broadcast(SIZE, None).is_err()
        );
        group.barrier().unwrap();
    };
    in_group(rig, |group, _| part(group), |group, _| part(group));
}

fn reductions_are_right_at_every_length(rig: &Rig) {
    let part = |group: &mut Group| {
        let rank = group.rank();
        // The longest is halved, and no length but 0 divides evenly.
        for (len, root) in [(0, 0), (4, 5), (1001, 2), (20_003, 4)] {
            let own = Vec::from_iter((0..len).map(|index| index << rank));
            let sums = Vec::from_iter((0..len).map(|index: u64| index * 63));
            let (mut all, mut one) = (own.clone(), own.clone());
            group.allreduce(AtomicOp::Sum, &mut all).unwrap();
            group.reduce(root, AtomicOp::Sum, &mut one).unwrap();
            assert!(all == sums && one == *if rank == root { &sums } else { &own });
            let block = group.reduce_scatter(AtomicOp::Sum, &own).unwrap();
            assert_eq!(block.len(), (len as usize + SIZE - 1 - rank) / SIZE);
            assert!(group.gather(0, &block).unwrap().is_none_or(|blocks| blocks.concat() == sums));
        }
        // The order of the operands shows in these.
        let mut tricky = [
            if rank.is_multiple_of(2) { 0.0 } else { -0.0 },
            if rank == 3 { f64::NAN } else { rank as f64 },
        ];
        group.allreduce(AtomicOp::Min, &mut tricky).unwrap();
        let results = group.allgather(tricky.map(f64::to_ne_bytes).as_flattened()).unwrap();
        assert!(results.iter().all(|result| *result == results[0]), "the members' results differ");
    };
    in_group(rig, |group, _| part(group), |group, _| part(group));
}

fn parts_of_any_length_reach_their_ranks(rig: &Rig) {
    let between = |from: usize, to: usize| {
        vec![(from * SIZE + to) as u16; [0, 3, 40_000][(from + 2 * to) % 3]]
    };
    let part = |group: &mut Group| {
        let rank = group.rank();
        let (outgoing, incoming): (Vec<_>, Vec<_>) =
            (0..SIZE).map(|other| (between(rank, other), between(other, rank))).unzip();
        assert!(group.alltoall(&outgoing).unwrap() == incoming);
        for root in [0, 5] {
            let is_root = rank == root;
            assert!(
                group.gather(root, &outgoing[root]).unwrap().as_ref()
                    == is_root.then_some(&incoming)
            );
            assert!(group.scatter(root, is_root.then_some(&outgoing)).unwrap() == incoming[root]);
        }
        assert!(group.alltoall(&outgoing[1..]).is_err() && group.gather(SIZE, &[0u8]).is_err());
        group.barrier().unwrap();
    };
    in_group(rig, |group, _| part(group), |group, _| part(group));
}

fn every_member_gets_the_same_bits_at_every_size(rig: &Rig) {
    let part = |group: &mut Group| {
        let rank = group.rank();
        for size in 1..=SIZE {
            let Some(mut some) = group.split((rank < size).then_some(0), rank).unwrap() else {
                continue;
            };
            // The second sum depends on the order of its terms.
            let mut sums = [f64::from(1 << rank), [1.0, 1e16, -1e16, 3.0, 1e16, -1e16][rank]];
            some.allreduce(AtomicOp::Sum, &mut sums).unwrap();
            assert_eq!(sums[0], f64::from((1 << size) - 1));
            let bits = sums[1].to_le_bytes();
            assert_eq!(some.allgather(&bits).unwrap(), vec![bits; size]);
        }
    };
    in_group(rig, |group, _| part(group), |group, _| part(group));
}

fn a_group_splits_by_color_and_goes_on(rig: &Rig) {
    let part = |group: &mut Group| {
        let rank = group.rank();
        let own = group.split((rank != 3).then_some(rank as u32 % 2), SIZE - rank).unwrap();
        assert_eq!(own.is_none(), rank == 3);
        if let Some(mut own) = own {
            let members: &[u8] = if rank.is_multiple_of(2) { &[4, 2, 0] } else { &[5, 1] };
            assert_eq!(
                (own.allgather(&[rank as u8]).unwrap().concat(), members[own.rank()]),
                (members.to_vec(), rank as u8)
            );
            let mut again = own.split(Some(0), 0).unwrap().unwrap();
            assert_eq!((again.rank(), again.addresses()), (own.rank(), own.addresses()));
            drop(own);
            again.barrier().unwrap();
        }
        group.barrier().unwrap();
    };
    in_group(rig, |group, _| part(group), |group, _| part(group));
}

fn members_that_never_come_are_named_on_those_that_do(rig: &Rig) {
    let member = Member::new(rig, None);
    let play = |rank, first: &Address, patience| {
        let error =
            member.join(rank, 4, first, &GroupOptions::new().join_timeout(patience)).unwrap_err();
        assert!(matches!(error, Error::TimedOut(_)), "{error}");
        error.to_string()
    };
    rig.bare_pair(
        |partner| {
            partner.swap(member.endpoint.address().as_str().as_bytes());
            // On a slow machine rank 1 may itself be too late, and then it tries again.
            let mut patiences = (1..).map(|attempt| QUIET * (1 << attempt));
            while !play(0, member.endpoint.address(), patiences.next().unwrap())
                .contains("for ranks 2, 3 of")
            {}
            partner.sync();
        },
        |partner| {
            let error = play(1, &parse_address(&partner.swap(&[])), Duration::MAX);
            assert!(error.contains("for ranks 2, 3 of"), "{error}");
            partner.sync();
        },
    );
}

fn a_barrier_waits_for_all_and_a_fan_in_only_at_rank_0(rig: &Rig) {
    in_group(
        rig,
        |group, partners| {
            // Rank 0 holds back from the barrier, so nobody may say that it has passed.
            std::thread::sleep(QUIET);
            assert!(!partners.iter().any(Partner::has_spoken), "a member passed the barrier early");
            group.barrier().unwrap();
            partners.iter_mut().for_each(|partner| drop(partner.hear()));
            std::thread::scope(|scope| {
                let fan_in = scope.spawn(|| group.fan_in().unwrap());
                let (last, others) = partners.split_last_mut().unwrap();
                others.iter_mut().for_each(Partner::sync);
                std::thread::sleep(QUIET);
                assert!(!fan_in.is_finished(), "rank 0 did not wait for the last member");
                last.sync();
            });
        },
        |group, partner| {
            group.barrier().unwrap();
            partner.swap(&[]);
            group.fan_in().unwrap();
            partner.tell(&[]);
        },
    );
}

fn members_may_start_before_rank_0(rig: &Rig) {
    let meet = |member: Member, rank, first: &Address| {
        let mut group = member.join(rank, SIZE, first, &GroupOptions::new()).unwrap();
        assert_eq!((group.size(), &group.addresses()[rank]), (SIZE, member.endpoint.address()));
        group.barrier().unwrap();
    };
    rig.crowd(
        SIZE - 1,
        |partners| {
            let first = Member::new(rig, None).endpoint.address().clone();
            partners.iter_mut().for_each(|partner| drop(partner.swap(first.as_str().as_bytes())));
            std::thread::sleep(QUIET);
            // For a while the address is bound and served, but has no group on it.
            let member = Member::new(rig, Some(first.clone()));
            assert!(member.queue.next(Some(4 * QUIET)).unwrap().is_none());
            meet(member, 0, &first);
        },
        |rank, partner| {
            let member = Member::new(rig, None);
            meet(member, rank, &parse_address(&partner.swap(&[])));
        },
    );
}

fn forming_has_a_deadline(rig: &Rig) {
    let (member, absent) =
        (Member::new(rig, None), Member::new(rig, None).endpoint.address().clone());
    let options = GroupOptions::new().join_timeout(QUIET);
    for (rank, first) in [(0, member.endpoint.address()), (1, &absent)] {
        assert!(matches!(member.join(rank, 2, first, &options), Err(Error::TimedOut(_))));
    }
    member.join(0, 1, member.endpoint.address(), &options).unwrap().barrier().unwrap();
}

fn a_dead_member_fails_every_kind_of_call_on_every_survivor(rig: &Rig) {
    const VICTIM: usize = 4;
    let calls: [Call; _] = [
        Group::barrier,
        |group| reduce::<u64>(group, AtomicOp::Sum, 20_000),
        |group| group.reduce(1, AtomicOp::Sum, &mut [0u8]),
        |group| group.gather(1, &[0u8]).map(drop),
        |group| group.alltoall(&[[0u8]; SIZE]).map(drop),
        |group| group.split(None, 0).map(drop),
    ];
    let form = |group: &mut Group| {
        let copies = calls.map(|_| group.split(Some(0), 0).unwrap().unwrap());
        group.barrier().unwrap();
        copies
    };
    let survive = |groups: [Group; _]| {
        for (mut group, call) in groups.into_iter().zip(calls) {
            let error = call(&mut group).unwrap_err();
            assert!(
                matches!(&error, Error::PeerGone { address, .. } if *address == group.addresses()[VICTIM]),
                "{error}"
            );
            assert_eq!(group.fan_in(), Err(error));
        }
    };
    in_group(
        rig,
        |group, partners| {
            let groups = form(group);
            partners.iter_mut().for_each(Partner::sync);
            partners[VICTIM - 1].kill();
            survive(groups);
        },
        |group, partner| {
            let groups = form(group);
            partner.sync();
            if group.rank() == VICTIM { hang() } else { survive(groups) }
        },
    );
}

fn a_lane_serves_one_group_after_another(rig: &Rig) {
    let member = Member::new(rig, None);
    let play = |rank, first: &Address| {
        for _ in 0..3 {
            let mut group = member.join(rank, 3, first, &GroupOptions::new()).unwrap();
            group.barrier().unwrap();
            // Rank 1 moves on while rank 0 still waits here for rank 2.
            std::thread::sleep(QUIET * u32::from(rank == 2));
            group.fan_in().unwrap();
        }
    };
    rig.crowd(
        2,
        |partners| {
            partners
                .iter_mut()
                .for_each(|partner| partner.tell(member.endpoint.address().as_str().as_bytes()));
            play(0, member.endpoint.address());
        },
        |rank, partner| play(rank, &parse_address(&partner.hear())),
    );
}

type Call = fn(&mut Group) -> Result<(), Error>;

fn reduce<T: Element + From<u8>>(group: &mut Group, op: AtomicOp, len: usize) -> Result<(), Error> {
    let mut values = vec![T::from(1); len];
    group.allreduce(op, &mut values).inspect_err(|_| {
        assert!(values.iter().all(|value| *value == T::from(1)), "a failure changed the values");
    })
}

fn broadcast(group: &mut Group, root: usize, len: usize) -> Result<(), Error> {
    let own = (group.rank() == root).then(|| SharedBuffer::new(vec![0; len]));
    group.broadcast(root, own).map(drop)
}

fn a_disagreement_is_named_on_every_member(rig: &Rig) {
    let sum: (Call, _) = (|group| reduce::<u64>(group, AtomicOp::Sum, 2), "Sum on 2 of U64");
    let from_0: (Call, _) = (|group| broadcast(group, 0, 8), "broadcast from rank 0");
    let long_from_2: (Call, _) = (|group| broadcast(group, 2, 300_000), "broadcast from rank 2");
    let barrier: (Call, _) = (Group::barrier, "barrier");
    let fan_in: (Call, _) = (Group::fan_in, "fan_in");
    // The rank that differs, its call, and that of the others.
    let disagreements: [(usize, (Call, _), _); _] = [
        (4, (|group| reduce::<f64>(group, AtomicOp::Sum, 2), "Sum on 2 of F64"), sum),
        (0, (|group| reduce::<u64>(group, AtomicOp::Max, 2), "Max on 2 of U64"), sum),
        (2, (|group| reduce::<u64>(group, AtomicOp::Sum, 3), "Sum on 3 of U64"), sum),
        (5, long_from_2, from_0),
        (5, from_0, long_from_2),
        (3, from_0, barrier),
        (1, (|group| group.allgather(&[]).map(drop), "allgather"), barrier),
        (2, (|group| group.gather(1, &[0u8]).map(drop), "gather to rank 1 of U8"), sum),
        (4, fan_in, barrier),
        (4, barrier, fan_in),
        (5, sum, barrier),
        (1, sum, fan_in),
        (1, fan_in, sum),
    ];
    let member = Member::new(rig, None);
    let play = |rank, first: &Address, sync: &mut dyn FnMut()| {
        // In a small group, a sum takes another way than the calls that differ from it.
        let has_sum =
            |(_, odd, usual): &(_, (_, &str), (_, &str))| [odd.1, usual.1].contains(&sum.1);
        let small = disagreements.into_iter().filter(has_sum).flat_map(|one| [(3, one), (4, one)]);
        let all = disagreements.map(|one| (SIZE, one)).into_iter().chain(small);
        for (lane, (size, (odd_rank, odd, usual))) in (1..).zip(all) {
            if rank >= size {
                (0..2).for_each(|_| sync());
                continue;
            }
            let mut group =
                member.join(rank, size, first, &GroupOptions::new().lane(lane)).unwrap();
            group.barrier().unwrap();
            let (call, name) = if rank == odd_rank.min(size - 1) { odd } else { usual };
            match call(&mut group) {
                Ok(()) => assert!(name == "fan_in" && rank != 0, "rank {rank} passed {name}"),
                Err(error) => {
                    let names_both = [odd.1, usual.1].map(|name| error.to_string().contains(name));
                    assert!(
                        matches!(error, Error::Invalid(_)) && names_both == [true; 2],
                        "{error}"
                    );
                }
            }
            // Those who did not wait stay, and make no call that would show up the difference.
            (0..2).for_each(|_| sync());
        }
    };
    rig.crowd(
        SIZE - 1,
        |partners| {
            let first = member.endpoint.address();
            partners.iter_mut().for_each(|partner| partner.tell(first.as_str().as_bytes()));
            play(0, first, &mut || partners.iter_mut().for_each(Partner::sync));
        },
        |rank, partner| play(rank, &parse_address(&partner.hear()), &mut || partner.sync()),
    );
}

fn a_member_is_told_that_its_size_is_wrong(rig: &Rig) {
    let member = Member::new(rig, None);
    let play = |rank, first: &Address| {
        let error = member.join(rank, 2 + rank, first, &GroupOptions::new()).unwrap_err();
        assert!(error.to_string().contains("whose size is not 2"), "{error}");
    };
    rig.bare_pair(
        |partner| {
            partner.tell(member.endpoint.address().as_str().as_bytes());
            play(0, member.endpoint.address());
        },
        |partner| play(1, &parse_address(&partner.hear())),
    );
}

fn a_member_that_died_unreached_is_not_awaited(rig: &Rig) {
    // Forming links a member with rank 0 alone, so its first partner has never heard from it.
    const VICTIM: usize = 5;
    const TWIN: usize = 1;
    in_group(
        rig,
        |_, partners| {
            partners.iter_mut().for_each(Partner::sync);
            partners[VICTIM - 1].kill();
            partners[TWIN - 1].sync();
            let others = partners.iter_mut().enumerate().filter(|(index, _)| index + 1 != VICTIM);
            others.for_each(|(_, partner)| partner.sync());
        },
        |group, partner| {
            partner.sync();
            match group.rank() {
                VICTIM => hang(),
                3 => assert!(group.barrier().is_err()),
                TWIN => {
                    partner.sync();
                    let error = group.barrier().unwrap_err();
                    let victim = &group.addresses()[VICTIM];
                    assert!(matches!(&error, Error::PeerGone { address, .. } if address == victim));
                }
                _ => {}
            }
            partner.sync();
        },
    );
}
