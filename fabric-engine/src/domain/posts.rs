//! How a post takes the lock, and leaves it.
//!
//! The lock's favourite thread first tries a post in a way that needs no call. Failing that, or on another
//! thread, the same steps are taken out of line, where they may wait, allocate and refuse.

use std::hint::cold_path;

use selvedge_core::provider::ElementUpdate;
use selvedge_core::{Atomic, Error, Failure, Message, PeerId, Receive, Remote, Result, Rma};

use super::endpoint::EndpointHandle;
use super::progress::Duty;
use crate::endpoint::{self, Context, Emitted, Payload, Refused, Spot};
use crate::proto::eager;
use crate::transport::direct::Reached;
use crate::transport::{Direction, Transport};
use crate::wire::Handling;
use crate::worker::{Locked, Worker};

impl<T: Transport> EndpointHandle<T> {
    /// Takes the lock for a post.
    #[inline(always)]
    fn lock(&self) -> Locked<'_, Worker<T>> {
        let mut locked = self.shared.monitor.lock();
        if locked.state().is_out_of_touch() {
            locked.state().look_around();
        }
        locked
    }

    /// The same, for RMA or an atomic.
    #[inline(always)]
    fn lock_for_access(&self) -> Locked<'_, Worker<T>> {
        let mut locked = self.shared.monitor.lock();
        if locked.state().is_access_out_of_touch() {
            locked.state().look_around();
        }
        locked
    }

    /// Takes the lock for a post, if that is next to free.
    #[inline(always)]
    pub(super) fn lock_at_once(&self) -> Option<Locked<'_, Worker<T>>> {
        let mut locked = self.shared.monitor.lock_if_favoured()?;
        (!locked.state().is_too_late_to_hurry()).then_some(locked)
    }

    /// Runs a post under the lock. The caller has checked the origin.
    #[inline(always)]
    pub(super) fn post<R>(
        &self,
        more_follows: bool,
        body: impl FnOnce(&mut endpoint::Endpoint, &mut Context, &mut T) -> R,
    ) -> R {
        let mut locked = self.lock();
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        let result = body(endpoint, cx, transport);
        end_post(locked, more_follows);
        result
    }

    /// Sends a message's frame, if that means waiting neither for the lock nor for the peer.
    #[inline(always)]
    pub(super) fn emit<P: Payload>(
        &self,
        message: &Message<P>,
    ) -> Option<(Locked<'_, Worker<T>>, Emitted)> {
        // A buffer's length would be read again under the lock.
        let is_long = P::IS_BORROWED && message.payload.size() > eager::SHORT;
        if is_long || message.post.more | message.post.fence {
            cold_path();
            return None;
        }
        let mut locked = self.lock_at_once()?;
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        let handling = Handling { is_last: true, is_hurried: true, ..Handling::default() };
        let Some(emitted) = endpoint.emit(cx, transport, message, handling) else {
            cold_path();
            return None;
        };
        Some((locked, emitted))
    }

    #[inline(always)]
    pub(super) fn end_send<E>(
        &self,
        (mut locked, emitted): (Locked<'_, Worker<T>>, Emitted),
        message: Message<impl Payload>,
    ) -> Result<(), E> {
        let (endpoint, cx, _) = locked.state().endpoint(self.ptr);
        endpoint.end_send(cx, emitted, message);
        end_post(locked, false);
        Ok(())
    }

    #[cold]
    #[inline(never)]
    pub(super) fn lock_and_send<P: Payload, E: From<Refused<P>>>(
        &self,
        message: Message<P>,
    ) -> Result<(), E> {
        if self.shared.origin.is_inherited() {
            return Err(Refused { error: Error::Forked, message }.into());
        }
        let (mut locked, more_follows) = (self.lock(), message.post.more);
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        let handling = Handling { is_last: !more_follows, ..Handling::default() };
        match endpoint.emit(cx, transport, &message, handling) {
            Some(emitted) => endpoint.end_send(cx, emitted, message),
            None => {
                let needs_thread = message.post.silent && self.options.stands_by;
                let queued = endpoint.queue_message(cx, transport, message);
                end_post(locked, more_follows);
                if needs_thread && let Err(error) = self.shared.progress.start(Duty::StandBy) {
                    tracing::warn!(%error, "an inject will leave only at the program's next call");
                }
                // Its peer is not keeping up.
                self.shared.monitor.give_way();
                return Ok(queued?);
            }
        }
        end_post(locked, more_follows);
        Ok(())
    }

    /// Takes a receive that found no vacancy, most likely because its message is here.
    #[cold]
    #[inline(never)]
    pub(super) fn recv_late(&self, receive: Receive) -> Result<(), Failure> {
        let Some(mut locked) = self.lock_at_once() else {
            return self.lock_and_recv(receive);
        };
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        if !endpoint.admits_to_head(cx, &receive) {
            drop(locked);
            return self.lock_and_recv(receive);
        }
        endpoint.recv(cx, transport, receive, Some(Spot::HEAD));
        end_post(locked, false);
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn lock_and_recv(&self, receive: Receive) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, receive.into_buffer()));
        }
        self.post(false, |endpoint, cx, transport| {
            match endpoint.admit_recv(cx, transport, &receive) {
                Ok(found) => {
                    endpoint.recv(cx, transport, receive, found);
                    Ok(())
                }
                Err(error) => {
                    self.shared.monitor.give_way();
                    Err(Failure::new(error, receive.into_buffer()))
                }
            }
        })
    }

    #[inline(always)]
    pub(super) fn rma(&self, mut rma: Rma, direction: Direction) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, rma.buffer));
        }
        let (mut locked, more_follows) = (self.lock_for_access(), rma.post.more);
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        let reached = endpoint.reach_rma(cx, transport, &mut rma, direction);
        if reached == Reached::Declined {
            return self.queue_access(locked, more_follows, move |endpoint, cx, transport| {
                endpoint.queue_rma(cx, transport, rma, direction)
            });
        }
        endpoint.end_rma(cx, reached, rma, direction);
        end_post(locked, more_follows);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn post_atomic(&self, mut atomic: Atomic) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, atomic.result));
        }
        let (mut locked, more_follows) = (self.lock_for_access(), atomic.post.more);
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        let reached = endpoint.reach_atomic(cx, transport, &mut atomic);
        if reached == Reached::Declined {
            return self.queue_access(locked, more_follows, move |endpoint, cx, transport| {
                endpoint.queue_atomic(cx, transport, atomic)
            });
        }
        endpoint.end_atomic(cx, reached, atomic);
        end_post(locked, more_follows);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn update(
        &self,
        peer: Option<PeerId>,
        remote: &Remote,
        update: &ElementUpdate,
    ) -> Option<u64> {
        if self.shared.origin.is_inherited() {
            return None;
        }
        let mut locked = self.lock_for_access();
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        let old = endpoint.try_update(cx, transport, peer, remote, update);
        end_post(locked, false);
        old
    }

    #[cold]
    #[inline(never)]
    fn queue_access(
        &self,
        mut locked: Locked<'_, Worker<T>>,
        more_follows: bool,
        queue: impl FnOnce(&mut endpoint::Endpoint, &mut Context, &mut T) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        let queued = queue(endpoint, cx, transport);
        end_post(locked, more_follows);
        self.shared.monitor.give_way();
        queued
    }
}

/// Ties up what a post has left, and unlocks.
#[inline(always)]
pub(super) fn end_post<T: Transport>(mut locked: Locked<'_, Worker<T>>, more_follows: bool) {
    #[cold]
    #[inline(never)]
    fn tie_up<T: Transport>(mut locked: Locked<'_, Worker<T>>, more_follows: bool) {
        locked.state().after_post(more_follows);
        locked.release();
    }
    if locked.state().has_loose_ends() {
        cold_path();
        tie_up(locked, more_follows);
    }
}
