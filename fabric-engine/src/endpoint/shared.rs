//! Receives that several connected endpoints share.
//!
//! They are posted on a *holder*, which is never connected. Each *member* stores every message as unexpected.
//! Before the lock is released, an errand gives it the holder's oldest receive that matches.

use std::collections::VecDeque;

use selvedge_core::{Filter, Label};

use super::{Context, Endpoint};
use crate::peer::Errand;
use crate::util::{EndpointKey, StableMap};

type Endpoints = StableMap<EndpointKey, Endpoint>;

pub(super) struct Sharing {
    /// A member's holder.
    holder: Option<EndpointKey>,
    /// Whether a member is among its holder's `waiting`.
    is_waiting: bool,
    /// A holder's members that may have unmatched messages. They take turns.
    waiting: VecDeque<EndpointKey>,
}

impl Sharing {
    pub fn new(holder: Option<EndpointKey>) -> Self {
        Self { holder, is_waiting: false, waiting: VecDeque::new() }
    }

    #[inline(always)]
    pub fn is_member(&self) -> bool {
        self.holder.is_some()
    }

    #[inline(always)]
    pub fn is_awaited(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl Endpoint {
    /// Notes that it has a member.
    pub fn become_holder(&mut self) {
        self.receiver.delivery.is_shared = true;
    }

    pub(super) fn note_shared_arrival(&self, cx: &mut Context, label: Label) {
        if self.receiver.sharing.is_member() {
            cx.agenda.tasks().errands.push(Errand::SharedArrival(self.key, label));
        }
    }

    #[inline(always)]
    pub(super) fn note_shared_receive(&self, cx: &mut Context, filter: Filter) {
        if self.receiver.sharing.is_awaited() {
            cx.agenda.tasks().errands.push(Errand::SharedReceive(self.key, filter));
        }
    }

    /// A member has stored a message with this label.
    pub fn share_arrival(all: &mut Endpoints, cx: &mut Context, member: EndpointKey, label: Label) {
        let Some(holder) = all.get_mut(member).and_then(|member| member.receiver.sharing.holder)
        else {
            return;
        };
        if pair(all, cx, (holder, member), label).is_none()
            && !std::mem::replace(&mut all[member].receiver.sharing.is_waiting, true)
        {
            all[holder].receiver.sharing.waiting.push_back(member);
            all[holder].receiver.ceiling = 0;
        }
    }

    /// A holder has been given a receive with this filter, which may take several messages.
    pub fn share_receive(
        all: &mut Endpoints,
        cx: &mut Context,
        holder: EndpointKey,
        filter: Filter,
    ) {
        let mut passed = 0;
        while let Some(sharing) = all.get_mut(holder).map(|holder| &mut holder.receiver.sharing)
            && passed < sharing.waiting.len()
        {
            let key = sharing.waiting[0];
            let Some(member) = all.get_mut(key).filter(|member| member.is_open()) else {
                all[holder].receiver.sharing.waiting.pop_front();
                continue;
            };
            let store = &mut member.receiver.unexpected;
            if store.is_empty() {
                member.receiver.sharing.is_waiting = false;
                all[holder].receiver.sharing.waiting.pop_front();
                continue;
            }
            match store.find(&filter).and_then(|spot| store.get(spot)).map(|one| one.envelope.label)
            {
                Some(label) if pair(all, cx, (holder, key), label).is_some() => passed = 0,
                Some(_) => return,
                None => passed += 1,
            }
            all[holder].receiver.sharing.waiting.rotate_left(1);
        }
    }
}

/// Finds the holder's oldest receive for such a label, and gives it the member's oldest message that it takes.
fn pair(
    all: &mut Endpoints,
    cx: &mut Context,
    (holder, member): (EndpointKey, EndpointKey),
    label: Label,
) -> Option<()> {
    let posted = &mut all[holder].receiver.posted;
    let place = posted.find(label, None)?;
    let filter = *posted.get_mut(place)?.0;

    let store = &mut all.get_mut(member).filter(|member| member.is_open())?.receiver.unexpected;
    let spot = store.find(&filter)?;
    let len = store.get(spot)?.envelope.len;

    let receiver = &mut all[holder].receiver;
    let (_, receive) = receiver.posted.get_mut(place)?;
    let landing = receive.land(len, &cx.pool).ok()?;

    if receive.is_spent() {
        receiver.posted.remove(place);
        receiver.delivery.outstanding -= 1;
    }

    all[member].receiver.delivery.outstanding += 1;
    all[member].deliver_unexpected(cx, spot, landing, false);
    Some(())
}
