//! The flags that choose a provider.

use anyhow::{Result, bail};
use selvedge::{Candidate, EndpointType, Hints};

#[derive(clap::Args)]
pub struct Selection {
    /// The provider, such as shm
    #[arg(short, long, env = selvedge::PROVIDER_SETTING.name)]
    provider: Option<String>,
    /// The domain (device or interface)
    #[arg(short, long)]
    pub domain: Option<String>,
}

impl Selection {
    /// Hints for these flags. A provider that this build lacks is an error.
    pub fn hints(&self, endpoint_type: Option<EndpointType>) -> Result<Hints> {
        let mut hints = Hints::new();
        if let Some(wanted) = self.provider.as_deref().filter(|name| !name.is_empty()) {
            let names: Vec<_> =
                selvedge::providers().iter().map(|provider| provider.name().to_owned()).collect();
            if !names.iter().any(|name| name.eq_ignore_ascii_case(wanted)) {
                bail!("unknown provider {wanted:?}; choose from {}", names.join(", "));
            }
            hints = hints.provider(wanted);
        }
        hints = self.domain.iter().fold(hints, Hints::domain);
        Ok(endpoint_type.into_iter().fold(hints, Hints::endpoint_type))
    }

    pub fn best(&self, endpoint_type: Option<EndpointType>) -> Result<Candidate> {
        Ok(selvedge::discover(&self.hints(endpoint_type)?).best()?)
    }
}
