//! Discovery over the providers that this build includes.

use std::sync::Arc;

use selvedge_core::{Discovery, Domain, Hints, Provider, Result, Setting};

/// The variable that chooses a provider for hints that name none.
pub const PROVIDER_SETTING: Setting = Setting::new(
    "SELVEDGE_PROVIDER",
    "String",
    "The provider to use where the program names none (default: the first that matches)",
);

/// The providers in this build, in order of preference. Cargo features choose them.
pub fn providers() -> Vec<Arc<dyn Provider>> {
    vec![
        #[cfg(feature = "auto")]
        Arc::new(crate::Auto::new()),
        #[cfg(feature = "shm")]
        Arc::new(selvedge_shm::Shm::new()),
        #[cfg(feature = "verbs")]
        Arc::new(selvedge_verbs::Verbs::new()),
        #[cfg(feature = "verbs")]
        Arc::new(selvedge_verbs::VerbsUd::new()),
        #[cfg(feature = "scif")]
        Arc::new(selvedge_scif::Scif::new()),
        #[cfg(feature = "tcp")]
        Arc::new(selvedge_tcp::Tcp::new()),
    ]
}

/// Every offer that matches, and a reason for each provider that has none.
pub fn discover(hints: &Hints) -> Discovery {
    match PROVIDER_SETTING.text() {
        Some(name) if hints.provider_name().is_none() => {
            Discovery::among(&providers(), &hints.clone().provider(name))
        }
        _ => Discovery::among(&providers(), hints),
    }
}

/// Opens the domain of the best offer that matches. A provider that can't be opened is passed over.
///
/// ```
/// let error = selvedge::open(&selvedge::Hints::new().provider("udp")).unwrap_err().to_string();
/// assert!(error.starts_with("no provider matches: udp: no provider has that name; this build has"));
/// assert!(selvedge::providers().iter().all(|provider| error.contains(provider.name())));
/// ```
pub fn open(hints: &Hints) -> Result<Arc<dyn Domain>> {
    discover(hints).open()
}
