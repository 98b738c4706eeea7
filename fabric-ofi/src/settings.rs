//! The plug-in's environment variables, and its log.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::sync::{LazyLock, OnceLock};
use std::{env, fmt, io};

use selvedge::Setting;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The only domain to offer.
pub fn chosen_domain() -> Option<String> {
    variable("SELVEDGE_FI_DOMAIN")
}

/// The provider whose place to take, for a program that knows providers only by name.
pub fn alias() -> Option<&'static CStr> {
    static ALIAS: OnceLock<Option<CString>> = OnceLock::new();
    ALIAS
        .get_or_init(|| {
            CString::new(variable("SELVEDGE_FI_NAME")?.trim().to_ascii_lowercase()).ok()
        })
        .as_deref()
}

/// Whether the user said what is to lie beneath, and so vouches that it reaches every peer.
pub fn is_chosen() -> bool {
    variable(selvedge::PROVIDER_SETTING.name).or_else(chosen_domain).is_some()
}

/// Whether shm addresses are paths, which no socket address can hold.
pub fn shm_uses_paths() -> bool {
    variable("SELVEDGE_SHM_DIR").is_some()
}

pub fn prints_statistics() -> bool {
    const STATS: Setting = Setting::new("SELVEDGE_FI_STATS", "Boolean", "Print message counts");
    STATS.flag().inspect_err(|error| print(error)) == Ok(Some(true))
}

/// One write, so that the lines of an MPI job's ranks stay whole.
pub fn print(line: impl fmt::Display) {
    let _ = io::stderr().write_all(format!("selvedge: {line}\n").as_bytes());
}

/// Gives the reason that an error code can't. libfabric's own log is out of a plug-in's reach
/// when the library was loaded `RTLD_LOCAL`.
pub fn log(line: impl fmt::Display) {
    static IS_ON: LazyLock<bool> = LazyLock::new(|| variable("FI_LOG_LEVEL").is_some());
    if *IS_ON {
        print(line);
    }
}
