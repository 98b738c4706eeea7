//! A group of two, whose other member the test plays on the group's lane.

use std::thread;

use proptest::prelude::*;
use selvedge::*;

use crate::mangle::{damage, seeded};
use crate::victim::{Node, WATCHDOG};

const HELLO: u64 = 0;
const MEMBERS: u64 = 1;
const ALLGATHER: u64 = FIRST_CALL | 5;
const ALLREDUCE: u64 = FIRST_CALL | 6;
const ABORT: u64 = 0x80;
/// The part of a tag that numbers the first call of a group whose id is 0.
const FIRST_CALL: u64 = 1 << 32;
/// The CQ data of a sum of one `u64`.
const SUM_OF_ONE: u64 = 1 << 32 | (ElementType::U64 as u64) << 4 | AtomicOp::Sum as u64;

struct Pair {
    real: Node,
    _beside: Node,
    lane: Node,
}

impl Pair {
    fn new() -> Self {
        let [real, beside] = [0; 2].map(|_| Node::open(Shm::new(), &Hints::new()));
        let (domain, queue) = (beside.domain.clone(), beside.queue.clone());
        let endpoint =
            domain.endpoint(EndpointOptions::new(&queue).lane(&beside.endpoint, 1)).unwrap();
        Self { real, _beside: beside, lane: Node { domain, queue, endpoint } }
    }

    fn list(&self) -> String {
        format!("{}\n{}", self.lane.endpoint.address(), self.real.endpoint.address())
    }

    fn join(&self, rank: usize) -> Result<Group> {
        let first = [&self.real, &self.lane][rank].endpoint.address();
        let options = GroupOptions::new().join_timeout(WATCHDOG).timeout(WATCHDOG);
        Group::join(&self.real.domain, &self.real.endpoint, rank, 2, first, &options)
    }

    /// Plays rank 0, which answers rank 1's greeting with `messages`.
    fn lead<R: Send>(
        &self,
        messages: &[(u64, &[u8])],
        member: impl FnOnce(Group) -> R + Send,
    ) -> Result<R> {
        thread::scope(|scope| {
            let member = scope.spawn(|| self.join(1).map(member));
            self.lane.endpoint.recv(Receive::pooled(8).tag(HELLO)).unwrap();
            self.lane.queue.next(Some(WATCHDOG)).unwrap().unwrap();
            let peer = self.lane.insert(self.real.endpoint.address());
            for (tag, bytes) in messages {
                let message = Message::borrowed(bytes).to(peer).tag(*tag);
                let arguments = if *tag == ALLREDUCE { SUM_OF_ONE } else { 0 };
                self.lane.endpoint.inject(message.data(arguments)).unwrap();
            }
            member.join().unwrap()
        })
    }

    /// Forms the group, and answers its first call with `bytes`.
    fn answer<R: Send>(
        tag: u64,
        bytes: &[u8],
        call: impl FnOnce(Group) -> Result<R> + Send,
    ) -> Result<R> {
        let pair = Self::new();
        pair.lead(&[(MEMBERS, pair.list().as_bytes()), (tag, bytes)], call).unwrap()
    }
}

fn record(rank: u64, bytes: &[u8]) -> Vec<u8> {
    [&rank.to_le_bytes(), &(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_damaged_list_of_members_is_refused_or_read_as_it_stands(damage in damage()) {
        let pair = Pair::new();
        let list = damage.to(pair.list());
        // The group makes no call, so none of these addresses is dialled.
        match pair.lead(&[(MEMBERS, &list)], |group| group.addresses().to_vec()) {
            Ok(addresses) => prop_assert!(String::from_utf8_lossy(&list).lines().eq(addresses.iter().map(Address::as_str))),
            Err(error) => prop_assert!(list != pair.list().as_bytes() && !matches!(error, Error::TimedOut(_))),
        }
    }

    #[test]
    fn only_the_right_greeting_forms_a_group(damage in damage(), rank in prop_oneof![0..3u64, any::<u64>()]) {
        let (pair, hello) = (Pair::new(), damage.to(2u64.to_le_bytes()));
        let peer = pair.lane.insert(pair.real.endpoint.address());
        // It waits in the ring, since rank 0 makes no progress before it has opened its lane.
        let with_any_host = [&hello[..], &[0; 8]].concat();
pair.lane.endpoint.inject(Message::borrowed(&with_any_host).to(peer).tag(HELLO).data(rank)).unwrap();
        let formed = pair.join(0).map(drop);
        prop_assert!(!matches!(formed, Err(Error::TimedOut(_))));
        prop_assert_eq!(formed.is_ok(), rank == 1 && hello == 2u64.to_le_bytes());
    }

    #[test]
    fn a_damaged_allgather_is_refused_or_read_as_it_stands(damage in damage()) {
        let all = damage.to([record(0, b"zero"), record(1, b"one")].concat());
        match Pair::answer(ALLGATHER, &all, |mut group| group.allgather(b"one")) {
            Ok(parts) => {
                let [a, b] = [0, 1].map(|rank| record(rank as u64, &parts[rank]));
                prop_assert!(all == [&a[..], &b].concat() || all == [b, a].concat());
            }
            Err(error) => prop_assert!(error.to_string().contains("malformed allgather"), "{error}"),
        }
    }

    #[test]
    fn any_last_words_end_the_group(damage in damage()) {
        let outcome = Pair::answer(ABORT, &damage.to("shm://culprit"), |mut group| group.barrier());
        prop_assert!(matches!(outcome, Err(Error::PeerGone { .. })), "{outcome:?}");
    }
}

#[test]
fn an_allgather_with_a_rank_twice_or_bytes_to_spare_is_malformed() {
    for all in
        [[record(0, b"a"), record(0, b"b"), vec![]], [record(0, b"a"), record(1, b"b"), vec![0]]]
    {
        let error =
            Pair::answer(ALLGATHER, &all.concat(), |mut group| group.allgather(b"b")).unwrap_err();
        assert!(error.to_string().contains("malformed allgather"), "{error}");
    }
}

#[test]
fn a_reduction_of_another_length_is_not_taken_for_the_result() {
    for len in [0, 7, 9] {
        let reduce = |mut group: Group| group.allreduce(AtomicOp::Sum, &mut [1u64]);
        let error = Pair::answer(ALLREDUCE, &vec![0; len], reduce).unwrap_err();
        assert!(error.to_string().contains("different numbers of values"), "{error}");
    }
}

#[test]
fn a_message_of_no_known_call_is_not_taken_for_this_one() {
    let error = Pair::answer(FIRST_CALL | 99, &[], |mut group| group.barrier()).unwrap_err();
    assert!(error.to_string().contains("rank 0 sent a malformed message"), "{error}");
}
