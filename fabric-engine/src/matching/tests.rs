//! Holds both matchers to a plain list.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use selvedge_core::{Filter, Label, PeerId};

use super::{Arrived, Cancellable, PostedQueue, UnexpectedQueue};

impl Cancellable for usize {
    fn context(&self) -> u64 {
        *self as u64 % 3
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Letter {
    number: usize,
    origin: usize,
    tag: Option<u64>,
    sender: Option<PeerId>,
}

impl Arrived for Letter {
    type Origin = usize;

    fn origin(&self) -> usize {
        self.origin
    }

    fn label(&self) -> Label {
        Label::new(self.tag, None)
    }

    fn sender(&self) -> Option<PeerId> {
        self.sender
    }

    fn is_lagging(&self) -> bool {
        false
    }
}

#[derive(Clone, Debug)]
enum Step {
    Arrive(Option<u64>, Option<PeerId>),
    Post(Filter),
    Peek(Filter),
    Claim(Filter),
    /// Cancels the oldest receive whose number leaves this remainder by 3.
    Cancel(usize),
    /// Fails the receives that name a peer, and makes strangers of its messages.
    Remove(PeerId),
    /// Gives a peer's id to the messages that it sent as a stranger.
    Insert(PeerId),
}

/// The rule of fi_tagged(3), written apart from `Filter::admits`.
fn takes(filter: &Filter, letter: &Letter) -> bool {
    let masked = |tag: Option<u64>| tag.map(|tag| tag & !filter.ignored());
    masked(filter.tag()) == masked(letter.tag)
        && filter.source.is_none_or(|source| letter.sender == Some(source))
}

fn step() -> impl Strategy<Value = Step> {
    let stamp = selvedge_core::Stamp::draw();
    let peer = move || (0..3usize).prop_map(move |index| PeerId::new(index, stamp));
    let tag = || prop::option::weighted(0.8, 0..4u64);
    let masks = || prop::sample::select(vec![0, 0, 0, 1, 2, 3, 5, 6, u64::MAX]);
    let filter = || {
        (tag(), masks(), prop::option::of(peer()))
            .prop_map(|(tag, ignore, source)| Filter::new(tag, ignore, source))
    };
    prop_oneof![
        8 => (tag(), prop::option::weighted(0.8, peer())).prop_map(|(tag, sender)| Step::Arrive(tag, sender)),
        8 => filter().prop_map(Step::Post),
        2 => filter().prop_map(Step::Peek),
        1 => filter().prop_map(Step::Claim),
        1 => (0..3usize).prop_map(Step::Cancel),
        1 => peer().prop_map(Step::Remove),
        1 => peer().prop_map(Step::Insert),
    ]
}

fn remove_first<T>(list: &mut Vec<T>, test: impl Fn(&T) -> bool) -> Option<T> {
    list.iter().position(test).map(|index| list.remove(index))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_matchers_agree_with_a_list(steps in prop::collection::vec(step(), 0..200)) {
        let (mut posted, mut unexpected) = (PostedQueue::default(), UnexpectedQueue::default());
        let (mut receives, mut letters) = (Vec::<(Filter, usize)>::new(), Vec::<Letter>::new());
        for (number, step) in steps.into_iter().enumerate() {
            match step {
                Step::Arrive(tag, sender) => {
                    let letter = Letter { number, origin: sender.map_or(3, PeerId::index), tag, sender };
                    let found = posted.find(letter.label(), sender).and_then(|place| posted.remove(place)).map(|(_, number)| number);
                    prop_assert_eq!(found, remove_first(&mut receives, |(filter, _)| takes(filter, &letter)).map(|(_, number)| number));
                    if found.is_none() {
                        unexpected.slot().fill(letter);
                        letters.push(letter);
                    }
                }
                Step::Post(filter) | Step::Claim(filter) => {
                    let found = unexpected.find(&filter).and_then(|place| unexpected.remove(place));
                    prop_assert_eq!(found, remove_first(&mut letters, |letter| takes(&filter, letter)));
                    if found.is_none() && matches!(step, Step::Post(_)) {
                        posted.slot().fill((filter, number));
                        receives.push((filter, number));
                    }
                }
                Step::Peek(filter) => {
                    let found = unexpected.find(&filter).and_then(|place| unexpected.get_mut(place)).copied();
                    prop_assert_eq!(found, letters.iter().find(|letter| takes(&filter, letter)).copied());
                }
                Step::Cancel(remainder) => {
                    let found = posted.cancel(remainder as u64);
                    prop_assert_eq!(found, remove_first(&mut receives, |(_, number)| number % 3 == remainder));
                }
                Step::Remove(peer) => {
                    let failed: Vec<_> = receives.extract_if(.., |(filter, _)| filter.source == Some(peer)).collect();
                    prop_assert_eq!(posted.names(peer), !failed.is_empty());
                    prop_assert_eq!(posted.remove_all(Some(peer)), failed);
                    let keep = |letter: &mut Letter| letter.sender.take_if(|sender| *sender == peer).is_none() || letter.number.is_multiple_of(2);
                    unexpected.revise(&[peer.index()], keep);
                    letters.retain_mut(keep);
                }
                Step::Insert(peer) => {
                    let rename = |letter: &mut Letter| letter.sender = Some(peer);
                    unexpected.revise(&[peer.index()], |letter| { rename(letter); true });
                    letters.iter_mut().filter(|letter| letter.origin == peer.index()).for_each(rename);
                }
            }
        }
    }
}
