//! A Rust object behind the header that C knows, and how C's pointers lead back to it.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::ptr;
use std::sync::Arc;

use super::atomics::{fi_ops_atomic, fi_ops_collective};
use super::domain::{fi_ops_av, fi_ops_domain, fi_ops_mr};
use super::endpoint::{fi_ops_cm, fi_ops_ep};
use super::fid::fi_ops;
use super::messages::{fi_ops_msg, fi_ops_tagged};
use super::pointers::{Out, store};
use super::provider::fi_ops_fabric;
use super::queues::{fi_ops_cntr, fi_ops_cq, fi_ops_eq};
use super::rma::fi_ops_rma;
use crate::abi::{Class, Fid, Opaque};
use crate::code::{Code, Result, require};
use crate::objects::*;

/// The most words that follow the `fid` in a header, which is in an endpoint's.
const WORDS: usize = 7;

/// A kind of object that C can hold.
pub trait Kind: Sized {
    const CLASS: Class;

    fn words(&self) -> Vec<usize>;
}

/// Lists each kind with its C struct, and that struct's members after the `fid`.
macro_rules! kinds {
    ($($kind:ident: $class:ident, $c_name:ident($this:tt) { $($member:ident: $word:expr),* };)*) => {
        $(impl Kind for $kind {
            const CLASS: Class = Class::$class;

            fn words(&self) -> Vec<usize> {
                let $this = self;
                vec![$($word),*]
            }
        })*

        #[cfg(all(test, feature = "header-tests"))]
        pub const HEADERS: &[(&str, &[&str])] = &[$((stringify!($c_name), &[$(stringify!($member)),*])),*];
    };
}

kinds! {
    Fabric: CLASS_FABRIC, fid_fabric(_) { ops: fi_ops_fabric::address() };
    Domain: CLASS_DOMAIN, fid_domain(_) { ops: fi_ops_domain::address(), mr: fi_ops_mr::address() };
    Vector: CLASS_AV, fid_av(_) { ops: fi_ops_av::address() };
    Region: CLASS_MR, fid_mr(region) { mem_desc: 0, key: region.key as usize };
    EventQueue: CLASS_EQ, fid_eq(_) { ops: fi_ops_eq::address() };
    CompletionQueue: CLASS_CQ, fid_cq(_) { ops: fi_ops_cq::address() };
    Counter: CLASS_CNTR, fid_cntr(_) { ops: fi_ops_cntr::address() };
    Request: CLASS_CONNREQ, fid(_) {};
    SharedTransmit: CLASS_STX_CTX, fid_stx(_) { ops: 0 };
    PassiveEndpoint: CLASS_PEP, fid_pep(_) { ops: fi_ops_ep::address(), cm: fi_ops_cm::address() };
    Endpoint: CLASS_EP, fid_ep(_) {
        ops: fi_ops_ep::address(), cm: fi_ops_cm::address(), msg: fi_ops_msg::address(),
        rma: fi_ops_rma::address(), tagged: fi_ops_tagged::address(),
        atomic: fi_ops_atomic::address(), collective: fi_ops_collective::address()
    };
}

#[cfg(all(test, feature = "header-tests"))]
pub const TABLES: &[(&str, &[&str])] = &[
    fi_ops::MEMBERS,
    fi_ops_fabric::MEMBERS,
    fi_ops_domain::MEMBERS,
    fi_ops_mr::MEMBERS,
    fi_ops_av::MEMBERS,
    fi_ops_eq::MEMBERS,
    fi_ops_cq::MEMBERS,
    fi_ops_cntr::MEMBERS,
    fi_ops_ep::MEMBERS,
    fi_ops_cm::MEMBERS,
    fi_ops_msg::MEMBERS,
    fi_ops_tagged::MEMBERS,
    fi_ops_rma::MEMBERS,
    fi_ops_atomic::MEMBERS,
    fi_ops_collective::MEMBERS,
];

#[repr(C)]
pub struct Object<T> {
    /// C writes to these: a program to its context, and libfabric to a fabric's version.
    fid: UnsafeCell<Fid>,
    words: UnsafeCell<[usize; WORDS]>,
    body: T,
}

// SAFETY: Rust never writes the header after it is made.
unsafe impl<T: Sync> Sync for Object<T> {}

impl<T: Kind> Object<T> {
    pub fn new(body: T, context: Opaque) -> Shared<T> {
        let (fid, mut words) =
            (Fid { fclass: T::CLASS.0 as usize, context, ops: fi_ops::address() }, [0; WORDS]);
        words.iter_mut().zip(body.words()).for_each(|(slot, word)| *slot = word);
        Arc::new(Self { fid: fid.into(), words: words.into(), body })
    }

    /// The pointer that C knows it by.
    pub fn fid(&self) -> Opaque {
        ptr::from_ref(self).expose_provenance()
    }

    pub fn context(&self) -> Opaque {
        // SAFETY: a program may not change an object while it is in a call on it.
        unsafe { (*self.fid.get()).context }
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.body
    }
}

/// Gives C a new object, which it owns until it closes it.
pub fn give<T: Kind>(
    out: Out<'_, *const Object<T>>,
    context: Opaque,
    body: Result<T>,
) -> Result<()> {
    give_and_share(out, context, body).map(drop)
}

pub fn give_and_share<T: Kind>(
    out: Out<'_, *const Object<T>>,
    context: Opaque,
    body: Result<T>,
) -> Result<Shared<T>> {
    require(out.is_some(), Code::EINVAL, "there is nowhere to put the new object")?;
    let object = Object::new(body?, context);
    store(out, Arc::into_raw(object.clone())).map(|()| object)
}

/// An open object, as the first argument of one of its own functions. Only C and [`AnyFid`] make one.
#[repr(transparent)]
pub struct Handle<T>(*const Object<T>);

impl<T> Deref for Handle<T> {
    type Target = Object<T>;

    #[inline(always)]
    fn deref(&self) -> &Object<T> {
        // SAFETY: it came from `give`, or is an open request that its fabric keeps, and a program may
        // not close an object during a call on it.
        unsafe { &*self.0 }
    }
}

impl<T> Handle<T> {
    pub fn share(&self) -> Shared<T> {
        // SAFETY: it came from `Arc::into_raw`, and C's share is still there. No request gets here.
        unsafe {
            Arc::increment_strong_count(self.0);
            Arc::from_raw(self.0)
        }
    }

    /// Drops C's share, unless another object still needs this one.
    ///
    /// # Safety
    /// C does not use the object again if this succeeds.
    pub unsafe fn release(self) -> Result<()> {
        const CALLER_AND_THIS: usize = 2;
        require(
            Arc::strong_count(&self.share()) == CALLER_AND_THIS,
            Code::EBUSY,
            "another object still uses this one",
        )?;
        // SAFETY: this is the share that `give` made, and the caller gives it up.
        drop(unsafe { Arc::from_raw(self.0) });
        Ok(())
    }
}

/// Null, or an open object of any kind and any provider.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct AnyFid(*const Fid);

impl AnyFid {
    /// The object, if it is one of ours and of this kind.
    pub fn get<T: Kind>(self) -> Option<Handle<T>> {
        // SAFETY: every provider's objects start with a `fid`, of which these fields never change.
        let (class, ops) =
            (!self.0.is_null()).then(|| unsafe { ((*self.0).fclass, (*self.0).ops) })?;
        (class == T::CLASS.0 as usize && ops == fi_ops::address()).then_some(Handle(self.0.cast()))
    }

    pub fn expect<T: Kind>(self) -> Result<Handle<T>> {
        self.get()
            .ok_or_else(|| Code::EINVAL.because("the call does not apply to that kind of object"))
    }
}
