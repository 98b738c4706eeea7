//! A fabric: one device, and the selvedge domains that are opened on it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use selvedge::{Candidate, Domain, EndpointType};

use super::{Request, Shared};
use crate::abi::{EpType, Opaque, Version};
use crate::code::{Code, Result, require};
use crate::discovery::{self, Description, device_name, domain_name, endpoint_type};
use crate::naming::Naming;

static OPEN_DOMAINS: Mutex<Vec<Weak<dyn Domain>>> = Mutex::new(Vec::new());

/// Ends the threads of domains that the program never closed, before their code is unmapped.
pub fn stop_all_threads() {
    // In a forked child the lock may have an owner that no longer exists, but no threads either.
    let domains =
        OPEN_DOMAINS.try_lock_for(Duration::from_secs(1)).map(|mut all| std::mem::take(&mut *all));
    for domain in domains.iter().flatten().filter_map(Weak::upgrade) {
        let _ = domain.stop_progress();
    }
}

pub(super) fn open(candidate: &Candidate) -> Result<Arc<dyn Domain>> {
    let domain = candidate.open()?;
    let mut all = OPEN_DOMAINS.lock();
    all.retain(|other| other.strong_count() > 0);
    all.push(Arc::downgrade(&domain));
    Ok(domain)
}

pub struct Fabric {
    pub name: String,
    pub version: Version,
    /// One for each endpoint type; never empty.
    candidates: Vec<Candidate>,
    home: Mutex<Option<Arc<dyn Domain>>>,
    /// By the handle that the program has. Handles are looked up here and never followed, since
    /// programs keep an `fi_info` long after its request is answered.
    requests: Mutex<HashMap<Opaque, Shared<Request>>>,
}

impl Fabric {
    pub fn open(name: String, version: Version) -> Result<Self> {
        let mut candidates = discovery::candidates();
        candidates.retain(|candidate| device_name(&candidate.info) == name);
        require(!candidates.is_empty(), Code::ENODATA, "there is no fabric of that name")?;
        Ok(Self { name, version, candidates, home: Mutex::default(), requests: Mutex::default() })
    }

    /// The offer that an `fi_info` describes, and how its addresses are written.
    pub fn offer(&self, info: &Description) -> Result<(&Candidate, Naming)> {
        let is_here = info.domain_name.as_ref().is_none_or(|name| {
            *name == self.name || *name == domain_name(&self.candidates[0].info)
        });
        require(is_here, Code::EINVAL, "the fi_info describes a domain of another fabric")?;
        let wanted = info.ep.r#type;
        let fits = |candidate: &&Candidate| {
            wanted == EpType::EP_UNSPEC
                || endpoint_type(wanted) == Some(candidate.info.endpoint_type)
        };
        let candidate = self
            .candidates
            .iter()
            .find(fits)
            .ok_or_else(|| Code::EINVAL.because("no such endpoint type"))?;
        let naming = Naming::new(&candidate.info, info.format);
        Ok((candidate, naming.ok_or_else(|| Code::EINVAL.because("no such address format"))?))
    }

    /// The domain of event queues, listeners and connected endpoints. In libfabric the first two
    /// belong to the fabric, and any of its domains may accept a request.
    pub fn home(&self) -> Result<Arc<dyn Domain>> {
        let mut home = self.home.lock();
        if let Some(domain) = &*home {
            return Ok(domain.clone());
        }
        let connected = self
            .candidates
            .iter()
            .find(|candidate| candidate.info.endpoint_type == EndpointType::Msg);
        Ok(home.insert(open(connected.unwrap_or(&self.candidates[0]))?).clone())
    }

    pub fn domain(&self, candidate: &Candidate) -> Result<Arc<dyn Domain>> {
        if candidate.info.endpoint_type == EndpointType::Msg {
            self.home()
        } else {
            open(candidate)
        }
    }

    pub fn keep_request(&self, request: &Shared<Request>) {
        let mut requests = self.requests.lock();
        requests.retain(|_, other| other.is_open());
        requests.insert(request.fid(), request.clone());
    }

    pub fn request(&self, handle: Opaque) -> Option<Shared<Request>> {
        self.requests.lock().get(&handle).filter(|request| request.is_open()).cloned()
    }
}
