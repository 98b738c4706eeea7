//! The functions of a domain, of its regions and of its address vectors.

use std::ffi::{c_char, c_int};

use selvedge::Memory;

use super::object::{Handle, give};
use super::pointers::{Out, array, given, read_name, store, string, write_name, write_text};
use super::{Object, UNSUPPORTED, info};
use crate::abi::{
    AtomicAttr, AvAttr, CounterAttr, CqAttr, Datatype, Flags, Info, IoVec, MrAttr, Opaque,
    Operation, PeerIndex, RxAttr,
};
use crate::code::{Code, Result, require};
use crate::naming::{Name, Naming};
use crate::objects::{
    AtomicKind, CompletionQueue, Counter, Domain, Endpoint, Region, SharedTransmit, Update, Vector,
};

table! { fi_ops_domain {
    fn av_open(
        domain: Handle<Domain>, attr: Option<&mut AvAttr>, out: Out<'_, *const Object<Vector>>,
        context: Opaque,
    ) -> c_int {
        give(out, context, Vector::open(domain.share(), given(attr)?))
    }
    fn cq_open(
        domain: Handle<Domain>, attr: Option<&mut CqAttr>,
        out: Out<'_, *const Object<CompletionQueue>>, context: Opaque,
    ) -> c_int {
        give(out, context, CompletionQueue::open(domain.share(), given(attr)?))
    }
    fn endpoint(
        domain: Handle<Domain>, info: Option<&Info>, out: Out<'_, *const Object<Endpoint>>,
        context: Opaque,
    ) -> c_int {
        give(out, context, Endpoint::open(domain.share(), &info::read(info)?))
    }
    fn scalable_ep() -> c_int { UNSUPPORTED }
    fn cntr_open(
        domain: Handle<Domain>, attr: Option<&CounterAttr>, out: Out<'_, *const Object<Counter>>,
        context: Opaque,
    ) -> c_int {
        give(out, context, Counter::open(domain.share(), given(attr)?))
    }
    fn poll_open() -> c_int { UNSUPPORTED }
    fn stx_ctx(
        domain: Handle<Domain>, _: Opaque, out: Out<'_, *const Object<SharedTransmit>>,
        context: Opaque,
    ) -> c_int {
        give(out, context, Ok(SharedTransmit { domain: domain.share() }))
    }
    fn srx_ctx(
        domain: Handle<Domain>, attr: Option<&RxAttr>, out: Out<'_, *const Object<Endpoint>>,
        context: Opaque,
    ) -> c_int {
        let op_flags = attr.unwrap_or(&domain.info.rx).op_flags;
        give(out, context, Endpoint::open_shared_receive(domain.share(), op_flags))
    }
    fn query_atomic(
        domain: Handle<Domain>, datatype: Datatype, operation: Operation, out: Out<'_, AtomicAttr>,
        flags: Flags,
    ) -> c_int {
        let update = Update::new(AtomicKind::of(flags)?, datatype, operation)?;
        store(out, update.limits(&domain.inner.info().limits)?)
    }
}}

type NewRegion<'a> = Out<'a, *const Object<Region>>;

/// # Safety
/// The memory that `attr` names stays valid until the region is closed.
unsafe fn register(
    domain: &Handle<Domain>,
    attr: &MrAttr,
    flags: Flags,
    out: NewRegion<'_>,
) -> Result<()> {
    require(attr.iov_count == 1, Code::EINVAL, "a region is one run of memory")?;
    // SAFETY: the caller vouches for the array and the memory, to which Rust makes no reference.
    let memory = unsafe {
        array(attr.mr_iov, 1).map(|parts| Memory::from_raw(parts[0].iov_base, parts[0].iov_len))
    }?;
    give(out, attr.context, Region::register(domain.share(), memory, attr, flags))
}

table! { fi_ops_mr {
    fn reg(
        domain: Handle<Domain>, iov_base: *mut u8, iov_len: usize, access: Flags, _: u64,
        requested_key: u64, flags: Flags, out: NewRegion<'_>, context: Opaque,
    ) -> c_int {
        let (mr_iov, iov_count) = (&IoVec { iov_base, iov_len }, 1);
        let attr = MrAttr { mr_iov, iov_count, access, requested_key, context, ..MrAttr::default() };
        register(&domain, &attr, flags, out)
    }
    fn regv(
        domain: Handle<Domain>, mr_iov: *const IoVec, iov_count: usize, access: Flags, _: u64,
        requested_key: u64, flags: Flags, out: NewRegion<'_>, context: Opaque,
    ) -> c_int {
        let attr = MrAttr { mr_iov, iov_count, access, requested_key, context, ..MrAttr::default() };
        register(&domain, &attr, flags, out)
    }
    fn regattr(
        domain: Handle<Domain>, attr: Option<&MrAttr>, flags: Flags, out: NewRegion<'_>,
    ) -> c_int {
        register(&domain, given(attr)?, flags, out)
    }
}}

/// Reads an array of names. For text the manual prescribes pointers, but MPI libraries pass what
/// `fi_getname` gave them, end to end; the first bytes tell which.
///
/// # Safety
/// `names` points to `count` names in one of these forms.
unsafe fn read_names(names: *const u8, count: usize, naming: &Naming) -> Result<Vec<Result<Name>>> {
    require(count == 0 || !names.is_null(), Code::EINVAL, "the addresses are null")?;
    // SAFETY: the caller vouches for them. The prefix is compared only up to the first difference.
    unsafe {
        let is_inline =
            || naming.prefix().bytes().enumerate().all(|(at, byte)| names.add(at).read() == byte);
        if count > 0 && naming.fixed_len().is_none() && !is_inline() {
            return Ok(array(names.cast::<*const u8>(), count)?
                .iter()
                .map(|name| read_name(*name, naming))
                .collect());
        }
        let mut next = names;
        let read_next = |_| {
            let len =
                naming.fixed_len().unwrap_or_else(|| Name::padded_len(libc::strlen(next.cast())));
            let name = read_name(next, naming);
            next = next.add(len);
            name
        };
        Ok((0..count).map(read_next).collect())
    }
}

/// Returns how many were inserted.
///
/// # Safety
/// `indices` is null or has room for each name, as has `codes` if the flags say that it is used.
unsafe fn insert(
    vector: &Vector,
    names: Vec<Result<Name>>,
    indices: *mut PeerIndex,
    flags: Flags,
    codes: *mut Code,
) -> Result<usize> {
    require(
        (flags - Flags::MORE - Flags::SYNC_ERR - Flags::AV_USER_ID).is_empty(),
        Code::EBADFLAGS,
        "an insert has an unsupported flag",
    )?;
    let mut inserted = 0;
    for (at, name) in names.into_iter().enumerate() {
        let has_id = flags.contains(Flags::AV_USER_ID) && !indices.is_null();
        // SAFETY: with that flag, the caller has put an id in each place.
        let user_id = has_id.then(|| unsafe { indices.add(at).read() });
        let index = name.and_then(|name| vector.insert(&name, user_id));
        inserted += usize::from(index.is_ok());
        // SAFETY: the caller vouches for both arrays.
        unsafe {
            if !indices.is_null() {
                indices.add(at).write(index.unwrap_or(PeerIndex::NONE));
            }
            if flags.contains(Flags::SYNC_ERR) && !codes.is_null() {
                codes.add(at).write(index.err().unwrap_or_default());
            }
        }
    }
    Ok(inserted)
}

table! { fi_ops_av {
    fn insert(
        vector: Handle<Vector>, names: *const u8, count: usize, indices: *mut PeerIndex,
        flags: Flags, codes: *mut Code,
    ) -> c_int {
        insert(&vector, read_names(names, count, &vector.domain.naming)?, indices, flags, codes)
    }
    fn insertsvc(
        vector: Handle<Vector>, node: *const c_char, service: *const c_char, index: *mut PeerIndex,
        flags: Flags, code: *mut Code,
    ) -> c_int {
        let name = vector.resolve(string(node).as_deref(), string(service).as_deref());
        insert(&vector, vec![name], index, flags, code)
    }
    fn insertsym() -> c_int { UNSUPPORTED }
    fn remove(vector: Handle<Vector>, indices: *const PeerIndex, count: usize, flags: Flags) -> c_int {
        require(flags.is_empty(), Code::EBADFLAGS, "a removal takes no flags")?;
        array(indices, count)?.iter().try_for_each(|index| vector.remove(*index))
    }
    fn lookup(vector: Handle<Vector>, index: PeerIndex, to: *mut u8, room: Option<&mut usize>) -> c_int {
        // Unlike `fi_getname`, this succeeds when the name is cut short.
        write_name(&vector.lookup(index)?, to, room)
            .or_else(|code| if code == Code::ETOOSMALL { Ok(()) } else { Err(code) })
    }
    fn straddr(
        vector: Handle<Vector>, name: *const u8, to: *mut c_char, room: Option<&mut usize>,
    ) -> *const c_char {
        let text = read_name(name, &vector.domain.naming)?.to_string();
        write_text(&text, to, std::mem::replace(given(room)?, text.len() + 1))
    }
    fn av_set() -> c_int { UNSUPPORTED }
    fn insert_auth_key() -> c_int { UNSUPPORTED }
    fn lookup_auth_key() -> c_int { UNSUPPORTED }
    fn set_user_id(vector: Handle<Vector>, index: PeerIndex, id: PeerIndex, flags: Flags) -> c_int {
        require(flags.is_empty(), Code::EBADFLAGS, "setting a user id takes no flags")?;
        vector.set_user_id(index, id)
    }
}}
