use std::fmt;
use std::sync::Arc;

use crate::{Capabilities, Domain, DomainOptions, EndpointType, Error, Info, Result, Setting};

/// A kind of fabric, such as shared memory.
pub trait Provider: Send + Sync {
    /// Its name, such as `shm`.
    fn name(&self) -> &str;

    /// Its version, such as `0.1.0`.
    fn version(&self) -> &str;

    /// What it offers on this machine, best first. The error says why it is unavailable.
    fn offers(&self) -> Result<Vec<Info>>;

    /// Opens the domain of one of its offers.
    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>>;

    /// The environment variables that it reads.
    fn settings(&self) -> &[Setting] {
        &[]
    }
}

/// What a program needs from a provider. Whatever is left unsaid matches anything.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Hints {
    provider: Option<String>,
    domain: Option<String>,
    endpoint_type: Option<EndpointType>,
    capabilities: Capabilities,
}

impl Hints {
    /// Hints that match every offer.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only this provider.
    pub fn provider(self, name: impl Into<String>) -> Self {
        Self { provider: Some(name.into()), ..self }
    }

    /// The provider that was named, if any.
    pub fn provider_name(&self) -> Option<&str> {
        self.provider.as_deref()
    }

    /// Only this domain.
    pub fn domain(self, name: impl Into<String>) -> Self {
        Self { domain: Some(name.into()), ..self }
    }

    /// Only this type of endpoint.
    pub fn endpoint_type(self, endpoint_type: EndpointType) -> Self {
        Self { endpoint_type: Some(endpoint_type), ..self }
    }

    /// Only offers with all of these.
    pub fn capabilities(self, capabilities: Capabilities) -> Self {
        Self { capabilities, ..self }
    }

    fn admits(&self, provider: &dyn Provider) -> bool {
        self.provider_name().is_none_or(|wanted| wanted.eq_ignore_ascii_case(provider.name()))
    }

    /// The provider's matching offers, or why it has none.
    fn select(&self, provider: &dyn Provider) -> Result<Vec<Info>, String> {
        let mut offers = provider.offers().map_err(|error| error.to_string())?;
        if offers.is_empty() {
            return Err("it found no device".to_owned());
        }
        if let Some(wanted) = &self.domain {
            let mut domains: Vec<_> = offers.iter().map(|offer| offer.domain.clone()).collect();
            domains.dedup();
            // Linux lets two interfaces' names differ only in their letter case.
            let is_exact = domains.contains(wanted);
            offers.retain(|offer| {
                offer.domain == *wanted || !is_exact && offer.domain.eq_ignore_ascii_case(wanted)
            });
            if offers.is_empty() {
                return Err(format!("it has no domain {wanted:?}, only {}", domains.join(", ")));
            }
        }
        if let Some(wanted) = self.endpoint_type {
            offers.retain(|offer| offer.endpoint_type == wanted);
            if offers.is_empty() {
                return Err(format!("it has no {wanted} endpoints"));
            }
        }
        let lacking = self.capabilities - offers[0].capabilities;
        offers.retain(|offer| offer.capabilities.contains(self.capabilities));
        if offers.is_empty() {
            return Err(format!("it lacks {lacking}"));
        }
        Ok(offers)
    }
}

/// An offer that matched, ready to open.
#[derive(Clone)]
#[non_exhaustive]
pub struct Candidate {
    /// The offer.
    pub info: Info,
    /// Who makes it.
    pub provider: Arc<dyn Provider>,
}

impl Candidate {
    /// Opens the domain with default options.
    pub fn open(&self) -> Result<Arc<dyn Domain>> {
        self.open_with(&DomainOptions::new())
    }

    /// Opens the domain.
    pub fn open_with(&self, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        self.provider.open(&self.info, options)
    }
}

impl fmt::Debug for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.info.fmt(f)
    }
}

/// Why one provider has nothing that matches.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{provider}: {reason}")]
#[non_exhaustive]
pub struct Mismatch {
    /// The provider's name.
    pub provider: String,
    /// Its reason.
    pub reason: String,
}

impl Mismatch {
    #[doc(hidden)]
    pub fn new(provider: &str, reason: impl fmt::Display) -> Self {
        Self { provider: provider.into(), reason: reason.to_string() }
    }
    pub(crate) fn join(all: &[Self]) -> String {
        all.iter().map(Self::to_string).collect::<Vec<_>>().join("; ")
    }
}

/// The answer to some [`Hints`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Discovery {
    /// The offers that match, best first.
    pub candidates: Vec<Candidate>,
    /// A reason for each provider with none. If the hints name a provider, only for that one.
    pub mismatches: Vec<Mismatch>,
}

impl Discovery {
    /// Asks each provider, in order of preference.
    pub fn among(providers: &[Arc<dyn Provider>], hints: &Hints) -> Self {
        let mut found = Self::default();
        if let Some(wanted) = hints.provider_name()
            && !providers.iter().any(|provider| hints.admits(provider.as_ref()))
        {
            let names: Vec<_> = providers.iter().map(|provider| provider.name()).collect();
            let reason =
                format!("no provider has that name; this build has [{}]", names.join(", "));
            found.mismatches.push(Mismatch { provider: wanted.into(), reason });
        }
        for provider in providers.iter().filter(|provider| hints.admits(provider.as_ref())) {
            match hints.select(provider.as_ref()) {
                Ok(offers) => found.candidates.extend(
                    offers.into_iter().map(|info| Candidate { info, provider: provider.clone() }),
                ),
                Err(reason) => {
                    found.mismatches.push(Mismatch { provider: provider.name().into(), reason });
                }
            }
        }
        found
    }

    /// Opens the best candidate that can be opened. A provider that fails is passed over, unless it was given a bad
    /// setting. If none opens, the error is that of the best.
    pub fn open(self) -> Result<Arc<dyn Domain>> {
        let mut first_error = None;
        for offers in self.candidates.chunk_by(|one, next| one.info.provider == next.info.provider)
        {
            match offers[0].open() {
                Err(error) if !matches!(error, Error::Invalid(_)) => {
                    _ = first_error.get_or_insert(error)
                }
                opened => return opened,
            }
        }
        Err(first_error.unwrap_or(Error::NoProvider(self.mismatches)))
    }

    /// The best candidate, or an [`Error::NoProvider`] with every reason.
    pub fn best(self) -> Result<Candidate> {
        self.candidates.into_iter().next().ok_or(Error::NoProvider(self.mismatches))
    }
}
