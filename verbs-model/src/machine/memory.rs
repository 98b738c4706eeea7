//! A process's memory, as its cards and its kernel reach it.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::rc::Rc;

use crate::call::{Errno, Pointer};

const PAGE: usize = 4096;

pub(super) struct Process {
    pub pid: libc::pid_t,
    /// The bytes that it may still lock.
    lockable: Cell<usize>,
}

/// Locked memory, which is given back when this is dropped.
pub(super) struct Locked(Rc<Process>, usize);

impl Drop for Locked {
    fn drop(&mut self) {
        self.0.lockable.update(|bytes| bytes + self.1);
    }
}

type Transfer = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    u64,
    *const libc::iovec,
    u64,
    u64,
) -> isize;

impl Process {
    pub fn new(pid: libc::pid_t, lockable: usize) -> Rc<Self> {
        Rc::new(Self { pid, lockable: lockable.into() })
    }

    /// Locks the pages that hold these bytes.
    pub fn lock(self: &Rc<Self>, start: Pointer, len: usize) -> Result<Locked, Errno> {
        let bytes = (start % PAGE + len).next_multiple_of(PAGE);
        self.lockable.set(self.lockable.get().checked_sub(bytes).ok_or(libc::ENOMEM)?);
        Ok(Locked(self.clone(), bytes))
    }

    /// # Safety
    /// `transfer` may use `len` bytes at `here`.
    unsafe fn transfer(
        &self,
        transfer: Transfer,
        here: *mut u8,
        there: Pointer,
        len: usize,
    ) -> Result<(), Errno> {
        let [here, there] = [here, there as *mut u8]
            .map(|start| libc::iovec { iov_base: start.cast(), iov_len: len });
        // SAFETY: the caller's promise.
        let moved = unsafe { transfer(self.pid, &here, 1, &there, 1, 0) };
        if moved == len as isize { Ok(()) } else { Err(libc::EFAULT) }
    }

    pub fn read_bytes(&self, at: Pointer, len: usize) -> Result<Vec<u8>, Errno> {
        let mut bytes = vec![0; len];
        // SAFETY: they are writable.
        unsafe { self.transfer(libc::process_vm_readv, bytes.as_mut_ptr(), at, len) }
            .map(|()| bytes)
    }

    pub fn write<T: ?Sized>(&self, at: Pointer, value: &T) -> Result<(), Errno> {
        let here = std::ptr::from_ref(value).cast_mut().cast();
        // SAFETY: the value is only read.
        unsafe { self.transfer(libc::process_vm_writev, here, at, size_of_val(value)) }
    }

    pub fn read<T: Plain>(&self, at: Pointer) -> Result<T, Errno> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the value has that room, and any bytes make one.
        unsafe {
            self.transfer(libc::process_vm_readv, value.as_mut_ptr().cast(), at, size_of::<T>())?;
            Ok(value.assume_init())
        }
    }
}

/// # Safety
/// Any bytes are a value of it.
pub(super) unsafe trait Plain {}

macro_rules! plain {
    ($($type:ident)*) => {$(
        // SAFETY: it holds only numbers and raw pointers.
        unsafe impl Plain for crate::abi::$type {}
    )*};
}

plain!(AhAttr ConnParam QpAttr QpInitAttr RecvRequest SendRequest Sge);

// SAFETY: it is a number.
unsafe impl Plain for u64 {}
