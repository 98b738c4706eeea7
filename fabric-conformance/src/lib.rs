//! The conformance suite for selvedge providers.
//!
//! One line in a test file applies it:
//!
//! ```
//! # fn my_provider() -> std::sync::Arc<dyn selvedge::Provider> { unreachable!() }
//! selvedge_conformance::conformance!(mine, my_provider());
//! ```
//!
//! Each case runs in a process of its own, under a watchdog, with its peer in another. A case is
//! skipped only for a capability that the provider does not claim. Any release may add cases.

mod cases;
mod launch;
mod node;
mod rig;
mod suite;
mod watcher;

pub use suite::{Outcome, Suite, Trial};

/// Defines a test, called `$name`, that runs the whole suite on an `Arc<dyn Provider>`.
#[macro_export]
macro_rules! conformance {
    ($name:ident, $provider:expr) => {
        #[test]
        fn $name() {
            $crate::Suite::in_test($provider, concat!(module_path!(), "::", stringify!($name)))
                .assert_passes();
        }
    };
}
