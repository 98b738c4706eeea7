//! C's pointers and lengths, as Rust values.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;
use std::{ptr, slice};

use selvedge::Buffer;

use selvedge_engine::auto;

use crate::abi::IoVec;
use crate::code::{Code, Result, require};
use crate::discovery::IOV_LIMIT;
use crate::naming::{Name, Naming, PACKED_LEN};

/// Where a result goes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[inline(always)]
pub fn given<T>(argument: Option<T>) -> Result<T> {
    argument.ok_or_else(|| Code::EINVAL.because("a required pointer is null"))
}

pub fn store<T>(out: Out<'_, T>, value: T) -> Result<()> {
    given(out)?.write(value);
    Ok(())
}

/// # Safety
/// `start` is null, or points to `len` values that stay as they are for `'a`.
#[inline(always)]
pub unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    require(
        !start.is_null() && len <= isize::MAX as usize / size_of::<T>(),
        Code::EINVAL,
        "an array is null or too long",
    )?;
    // SAFETY: the caller vouches for it.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Copies as much of `bytes` as fits, and returns how much that was.
///
/// # Safety
/// `to` is null, or points to `room` writable bytes.
pub unsafe fn copy_out(bytes: &[u8], to: *mut u8, room: usize) -> usize {
    let len = if to.is_null() { 0 } else { bytes.len().min(room) };
    // SAFETY: the caller vouches for `to`, and `len` is 0 if that is null.
    unsafe { ptr::copy(bytes.as_ptr(), to, len) };
    len
}

/// Writes as much of a name as fits, and replaces `room` by its whole length.
///
/// # Safety
/// As for [`copy_out`].
pub unsafe fn write_name(name: &Name, to: *mut u8, room: Option<&mut usize>) -> Result<()> {
    let (bytes, room) = (name.to_bytes(), given(room)?);
    // SAFETY: the caller vouches for it.
    let copied = unsafe { copy_out(&bytes, to, std::mem::replace(room, bytes.len())) };
    if copied == bytes.len() { Ok(()) } else { Err(Code::ETOOSMALL) }
}

/// Reads a name whose length is not given.
///
/// # Safety
/// `name` is null, or points to an address in the format of `naming`.
pub unsafe fn read_name(name: *const u8, naming: &Naming) -> Result<Name> {
    given(ptr::NonNull::new(name.cast_mut()))?;
    // SAFETY: the caller vouches for it. A socket address starts with its family.
    let bytes = unsafe {
        match naming.fixed_len() {
            Some(len) if Name::socket_len(name.cast::<u16>().read_unaligned()) == Some(len) => {
                array(name, len)?
            }
            Some(PACKED_LEN) if name.read() == auto::Parts::MARK[0] => array(name, PACKED_LEN)?,
            Some(_) => &[],
            None => CStr::from_ptr(name.cast()).to_bytes(),
        }
    };
    parse_name(bytes)
}

pub fn parse_name(bytes: &[u8]) -> Result<Name> {
    Name::parse(bytes)
        .ok_or_else(|| Code::EINVAL.because("an address is not in the domain's format"))
}

/// Returns `text` as a C string: in the caller's buffer if there is one, or else in one that lasts
/// until this thread's next call.
///
/// # Safety
/// As for [`copy_out`].
pub unsafe fn write_text(text: &str, to: *mut c_char, room: usize) -> Result<*const c_char> {
    thread_local!(static LAST: RefCell<CString> = RefCell::default());
    if to.is_null() || room == 0 {
        let text = CString::new(text).unwrap_or_default();
        let start = text.as_ptr();
        return LAST.try_with(|last| last.replace(text)).map(|_| start).map_err(|_| Code::EOTHER);
    }
    // SAFETY: the caller vouches for `room` bytes, of which the last is kept for the terminator.
    unsafe { to.add(copy_out(text.as_bytes(), to.cast(), room - 1)).write(0) };
    Ok(to)
}

/// The caller's memory for one operation.
#[derive(Clone, Copy)]
pub enum Parts<'a> {
    One(Part),
    Many(Several<'a>),
}

/// Its field is private, so that only the checked and unsafe constructors make one.
#[derive(Clone, Copy)]
pub struct Part(IoVec);

#[derive(Clone, Copy)]
pub struct Several<'a>(&'a [IoVec]);

#[inline(always)]
fn check(part: &IoVec) -> Result<()> {
    const LONGEST: usize = isize::MAX as usize / IOV_LIMIT;
    let is_valid = part.iov_len == 0 || !part.iov_base.is_null() && part.iov_len <= LONGEST;
    require(is_valid, Code::EINVAL, "a buffer is null or too long")
}

impl<'a> Parts<'a> {
    /// # Safety
    /// The bytes stay valid until the operation has ended, or for an inject, until it returns.
    #[inline(always)]
    pub unsafe fn one(iov_base: *mut u8, iov_len: usize) -> Result<Self> {
        let part = IoVec { iov_base, iov_len };
        check(&part).map(|()| Self::One(Part(part)))
    }

    /// A receive's buffer. A null one has no room, whatever its length: fabtests posts such, for empty messages.
    ///
    /// # Safety
    /// As for [`one`](Self::one).
    #[inline(always)]
    pub unsafe fn room(start: *mut u8, len: usize) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::one(start, if start.is_null() { 0 } else { len }) }
    }

    /// # Safety
    /// As for [`array`], and each part as for [`one`](Self::one).
    #[inline(always)]
    pub unsafe fn many(parts: *const IoVec, count: usize) -> Result<Self> {
        require(count <= IOV_LIMIT, Code::EINVAL, "there are more buffers than iov_limit")?;
        // SAFETY: the caller vouches for it.
        let parts = unsafe { array(parts, count) }?;
        parts.iter().try_for_each(check)?;
        Ok(match parts {
            [] => Self::One(Part(IoVec::default())),
            [part] => Self::One(Part(*part)),
            _ => Self::Many(Several(parts)),
        })
    }

    pub fn len(self) -> usize {
        match self {
            Self::One(Part(part)) => part.iov_len,
            Self::Many(Several(parts)) => parts.iter().map(|part| part.iov_len).sum(),
        }
    }

    /// The bytes to send, if they are in one run.
    #[inline(always)]
    pub fn contiguous(self) -> Option<&'a [u8]> {
        let Self::One(Part(part)) = self else { return None };
        // SAFETY: the constructor's caller vouched for them, and may not change what it is sending.
        unsafe { array(part.iov_base, part.iov_len) }.ok()
    }

    #[inline(always)]
    pub fn buffer(self) -> Buffer {
        // SAFETY: the constructor's caller vouched for them for as long as an operation holds them.
        let raw = |part: &IoVec| unsafe { Buffer::from_raw(part.iov_base, part.iov_len) };
        match self {
            Self::One(Part(part)) => raw(&part),
            Self::Many(Several(parts)) => Buffer::chain(parts.iter().map(raw)),
        }
    }
}
