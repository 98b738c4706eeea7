//! How a post takes the lock, and leaves it.
//!
//! The lock's favourite thread first tries a post in a way that needs no call. Failing that, or on another
//! thread, the same steps are taken out of line, where they may wait, allocate and refuse.

use std::hint::cold_path;

use selvedge_core::{Error, Failure, Message, Receive, Result, Rma};

use super::endpoint::EndpointHandle;
use crate::endpoint::{self, Context, Emitted, Payload, Refused, Spot};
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

    /// The same, if that is next to free.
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
    pub(super) fn emit(
        &self,
        message: &Message<impl Payload>,
    ) -> Option<(Locked<'_, Worker<T>>, Emitted)> {
        let mut locked =
            self.lock_at_once().filter(|_| !(message.post.more | message.post.fence))?;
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
                let queued = endpoint.queue_message(cx, transport, message);
                end_post(locked, more_follows);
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
                Err(error) => Err(Failure::new(error, receive.into_buffer())),
            }
        })
    }

    #[inline(always)]
    pub(super) fn rma(&self, rma: Rma, direction: Direction) -> Result<(), Failure> {
        if self.shared.origin.is_inherited() {
            return Err(Failure::new(Error::Forked, rma.buffer));
        }
        let (mut locked, more_follows) = (self.lock(), rma.post.more);
        let (endpoint, cx, transport) = locked.state().endpoint(self.ptr);
        let posted = endpoint.rma(cx, transport, rma, direction);
        end_post(locked, more_follows);
        posted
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
