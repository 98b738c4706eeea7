//! Work requests. They are linked once, so that posting one writes only what differs.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use selvedge_core::provider::Span;

use super::AddressHandle;
use super::abi::*;

/// Registered bytes.
#[derive(Clone, Copy)]
pub(crate) struct Segment(Sge);

impl Segment {
    pub fn new(bytes: Span<'_>, key: u32) -> Self {
        Self(Sge {
            addr: bytes.as_ptr().expose_provenance() as u64,
            length: bytes.len() as u32,
            lkey: key,
        })
    }

    pub fn part(self, at: usize, len: usize) -> Self {
        Self(Sge { addr: self.0.addr + at as u64, length: len as u32, ..self.0 })
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Action<'a> {
    Send,
    Datagram { to: &'a AddressHandle, queue_pair: u32 },
    Read { address: u64, key: u32 },
    Write { address: u64, key: u32 },
}

pub(crate) struct Request<'a> {
    pub action: Action<'a>,
    pub bytes: Option<Segment>,
}

/// A slice that has pointers into itself, so that no reference to the whole may be made.
struct Linked<T>(NonNull<[T]>);

// SAFETY: it owns its items, which point only to each other, or to what a device is lent.
unsafe impl<T> Send for Linked<T> {}

impl<T> Linked<T> {
    fn new(items: impl Iterator<Item = T>) -> Self {
        Self(Box::leak(items.collect()).into())
    }

    /// # Panics
    /// If there is no such item.
    #[inline(always)]
    fn at(&self, index: usize) -> *mut T {
        assert!(index < self.0.len());
        self.0.as_ptr().cast::<T>().wrapping_add(index)
    }
}

impl<T> Drop for Linked<T> {
    fn drop(&mut self) {
        // SAFETY: it was leaked from such a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

#[repr(C)]
struct SendSlot {
    request: SendRequest,
    segment: Sge,
    bytes: [u8; 1 << u8::BITS],
}

/// Sends that wait to go to one pair with one doorbell.
pub(crate) struct Chain {
    slots: Linked<SendSlot>,
    len: usize,
}

impl Chain {
    pub const CAPACITY: usize = 64;

    pub fn new() -> Self {
        let request = SendRequest { remote_qkey: RDMA_UDP_QKEY, ..Default::default() };
        let blank = |_| SendSlot { request, segment: Sge::default(), bytes: [0; _] };
        let slots = Linked::new((0..Self::CAPACITY).map(blank));
        // SAFETY: the slots are alive, and nothing else uses them yet.
        (0..Self::CAPACITY)
            .map(|index| slots.at(index))
            .for_each(|slot| unsafe { (*slot).request.sg_list = &raw mut (*slot).segment });
        Self { slots, len: 0 }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Fills the next slot but for its segment.
    #[inline(always)]
    fn add(&mut self, id: u64, action: Action<'_>, segments: c_int, flags: u32) -> *mut SendSlot {
        let slot = self.slots.at(self.len);
        // SAFETY: the slot and the one before it are alive, and only this has them.
        unsafe {
            let request = &raw mut (*slot).request;
            if self.len > 0 {
                (*slot.sub(1)).request.next = request;
            }
            ((*request).wr_id, (*request).next, (*request).num_sge, (*request).send_flags) =
                (id, ptr::null_mut(), segments, flags);
            let (opcode, far) = match action {
                Action::Send => (IBV_WR_SEND, None),
                Action::Datagram { to, queue_pair } => {
                    (IBV_WR_SEND, Some((to.handle.expose_provenance() as u64, queue_pair)))
                }
                Action::Read { address, key } => (IBV_WR_RDMA_READ, Some((address, key))),
                Action::Write { address, key } => (IBV_WR_RDMA_WRITE, Some((address, key))),
            };
            (*request).opcode = opcode;
            if let Some(far) = far {
                ((*request).remote_addr, (*request).rkey) = far;
            }
        }
        self.len += 1;
        slot
    }

    /// Adds a request that completes with `id`, if it is signalled or fails.
    ///
    /// # Panics
    /// If the chain is full.
    #[inline]
    pub fn push(&mut self, id: u64, Request { action, bytes }: Request<'_>, max_inline: u8) {
        let segment = bytes.map(|bytes| bytes.0).unwrap_or_default();
        let is_inline = !matches!(action, Action::Read { .. })
            && (1..=max_inline.into()).contains(&segment.length);
        let slot = self.add(
            id,
            action,
            bytes.is_some().into(),
            if is_inline { IBV_SEND_INLINE } else { 0 },
        );
        // SAFETY: the slot is alive.
        unsafe { (*slot).segment = segment };
    }

    /// The same for bytes that need no registering, since the driver copies them as they are posted.
    ///
    /// # Panics
    /// Also if they are more than 255.
    #[inline(always)]
    pub fn push_inline<const N: usize>(
        &mut self,
        id: u64,
        action: Action<'_>,
        parts: [Span<'_>; N],
    ) {
        let len: usize = parts.iter().map(|part| part.len()).sum();
        assert!(len <= u8::MAX.into());
        let slot = self.add(id, action, 1, IBV_SEND_INLINE);
        // SAFETY: the slot is alive, and has room for them.
        unsafe {
            let bytes = (&raw mut (*slot).bytes).cast::<u8>();
            ((*slot).segment.addr, (*slot).segment.length) =
                (bytes.expose_provenance() as u64, len as u32);
            Span::gather(parts, bytes);
        }
    }

    pub fn ends_with_send(&self) -> bool {
        // SAFETY: the slot is alive.
        self.len > 0 && unsafe { (*self.slots.at(self.len - 1)).request.opcode } == IBV_WR_SEND
    }

    /// Has the last request complete even if it succeeds.
    #[inline(always)]
    pub fn signal_last(&mut self) {
        // SAFETY: the slot is alive.
        unsafe {
            (*self.slots.at(self.len.wrapping_sub(1))).request.send_flags |= IBV_SEND_SIGNALED
        };
    }

    #[inline(always)]
    pub(super) fn drain(&mut self, post: impl FnOnce(*mut SendRequest) -> c_int) -> c_int {
        if std::mem::take(&mut self.len) == 0 { 0 } else { post(self.slots.0.as_ptr().cast()) }
    }
}

#[repr(C)]
struct ReceiveSlot {
    request: RecvRequest,
    segment: Sge,
}

/// A request for each of a pair's receive buffers. Those that are spent wait to be posted in one call.
pub(crate) struct Receives {
    slots: Linked<ReceiveSlot>,
    /// The head of the list, or null.
    last_spent: *mut RecvRequest,
    spent: usize,
}

// SAFETY: the pointer is to one of its own slots.
unsafe impl Send for Receives {}

impl Receives {
    /// Each has its id, and starts as spent.
    pub fn new(buffers: impl Iterator<Item = (u64, Segment)>) -> Self {
        let slot = |(wr_id, Segment(segment))| ReceiveSlot {
            request: RecvRequest { wr_id, num_sge: 1, ..Default::default() },
            segment,
        };
        let mut this =
            Self { slots: Linked::new(buffers.map(slot)), last_spent: ptr::null_mut(), spent: 0 };
        for index in 0..this.slots.0.len() {
            let slot = this.slots.at(index);
            // SAFETY: the slot is alive.
            unsafe { (*slot).request.sg_list = &raw mut (*slot).segment };
            this.spend(index);
        }
        this
    }

    #[inline(always)]
    pub fn spent(&self) -> usize {
        self.spent
    }

    /// # Panics
    /// If there is no such buffer.
    #[inline(always)]
    pub fn spend(&mut self, index: usize) {
        let slot = self.slots.at(index);
        // SAFETY: the slot is alive.
        unsafe { (*slot).request.next = self.last_spent };
        (self.last_spent, self.spent) = (slot.cast(), self.spent + 1);
    }

    pub(super) fn drain(&mut self, post: impl FnOnce(*mut RecvRequest) -> c_int) -> c_int {
        let first = std::mem::take(&mut self.last_spent);
        self.spent = 0;
        if first.is_null() { 0 } else { post(first) }
    }
}
