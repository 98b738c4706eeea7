//! The open objects that `fi_getinfo` speaks of. Pointers in hints are looked up here and never followed, since
//! programs keep an `fi_info` long after what it points to is closed.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Domain, Fabric, PassiveEndpoint, Shared};
use crate::abi::{EpType, Opaque};
use crate::calls::Object;
use crate::code::{Code, Result, require};
use crate::discovery::Description;

/// Each object with what tells it from others. Holding one to ask it would make its closing fail.
struct Register<T, K>(Mutex<Vec<(Weak<Object<T>>, K)>>);

static FABRICS: Register<Fabric, String> = Register::new();
/// With their fabrics' names.
static DOMAINS: Register<Domain, (String, EpType)> = Register::new();
static LISTENERS: Register<PassiveEndpoint, ()> = Register::new();

impl<T, K: Clone + PartialEq> Register<T, K> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    fn add(&self, object: &Shared<T>, key: K) {
        let mut all = self.0.lock();
        all.retain(|(other, _)| other.strong_count() > 0);
        all.push((Arc::downgrade(object), key));
    }

    fn find(&self, test: impl Fn(Opaque, &K) -> bool) -> Option<(Weak<Object<T>>, K)> {
        let all = self.0.lock();
        all.iter()
            .find(|(object, key)| object.strong_count() > 0 && test(object.as_ptr().addr(), key))
            .cloned()
    }

    fn at(&self, fid: Opaque) -> Option<(Weak<Object<T>>, K)> {
        self.find(|other, _| other == fid)
    }

    /// The oldest with this key, or null.
    fn first(&self, key: &K) -> Opaque {
        self.find(|_, other| other == key)
            .map_or(0, |(object, _)| object.as_ptr().expose_provenance())
    }
}

pub fn add_fabric(fabric: Shared<Fabric>) {
    FABRICS.add(&fabric, fabric.name.clone());
}

pub fn add_domain(domain: Shared<Domain>) {
    DOMAINS.add(&domain, (domain.fabric.name.clone(), domain.info.ep.r#type));
}

pub fn add_listener(listener: Shared<PassiveEndpoint>) {
    LISTENERS.add(&listener, ());
}

pub fn listener_at(handle: Opaque) -> Option<Shared<PassiveEndpoint>> {
    LISTENERS.at(handle)?.0.upgrade()
}

/// Narrows the hints to the objects that they point to. A name beside the pointer stands in for one that is closed.
pub fn follow(mut hints: Description) -> Result<Description> {
    let of_fabric = FABRICS.at(hints.fabric.fabric).map(|(_, name)| name);
    let of_domain = DOMAINS.at(hints.domain.domain).map(|(_, (name, _))| name);
    for (fid, found, name) in [
        (&mut hints.fabric.fabric, of_fabric, &mut hints.fabric_name),
        (&mut hints.domain.domain, of_domain, &mut hints.domain_name),
    ] {
        require(
            *fid == 0 || found.is_some() || name.is_some(),
            Code::ENODATA,
            "the hints point to no open object of ours",
        )?;
        match found {
            Some(found) => *name = Some(found),
            None => *fid = 0,
        }
    }
    if let Some(listener) = listener_at(hints.handle) {
        hints.source = Some(listener.name()?);
    }
    Ok(hints)
}

/// Makes an offer point to its fabric and its domain, if they are open.
pub fn point_out(offer: &mut Description) {
    let name = offer.fabric_name.clone().unwrap_or_default();
    if offer.fabric.fabric == 0 {
        offer.fabric.fabric = FABRICS.first(&name);
    }
    if offer.domain.domain == 0 {
        offer.domain.domain = DOMAINS.first(&(name, offer.ep.r#type));
    }
}
