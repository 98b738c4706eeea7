//! Plans the cases, and runs each in a process of its own.

use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use selvedge::{Discovery, EndpointType, Error, Hints, Info, Provider, Result};

use crate::cases::{self, Case};
use crate::launch::{Launcher, Order, Role};
use crate::rig::Rig;
use crate::watcher::Trigger;

/// One case on one type of endpoint.
pub struct Trial {
    name: String,
    pub(crate) info: Info,
    pub(crate) trigger: Trigger,
    pub(crate) is_brief: bool,
    case: &'static Case,
}

impl fmt::Debug for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Trial({} {})", self.endpoint_type(), self.name)
    }
}

impl Trial {
    /// The case's name, such as `readiness::quiet_after_each_read/edge`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of endpoint that it runs on.
    pub fn endpoint_type(&self) -> EndpointType {
        self.info.endpoint_type
    }
}

/// How a [`Trial`] ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// It held.
    Pass,
    /// It did not hold, crashed or hung; the text says how.
    Fail(String),
    /// The provider does not claim what it needs.
    Skip(String),
}

/// The suite, applied to one provider.
#[must_use]
pub struct Suite {
    provider: Arc<dyn Provider>,
    launcher: Launcher,
    hints: Hints,
    watchdog: Duration,
    is_brief: bool,
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Suite").field(&self.provider).field(&self.hints).finish()
    }
}

impl Suite {
    /// How long a case may take unless [`watchdog`](Self::watchdog) says otherwise.
    pub const DEFAULT_WATCHDOG: Duration = Duration::from_secs(120);

    /// Applies the suite to `provider`.
    ///
    /// A case's processes are this program, started again with `arguments`. Those must lead it back
    /// to this call, which there plays its part in the case and exits.
    pub fn new(
        provider: Arc<dyn Provider>,
        arguments: impl IntoIterator<Item = impl Into<OsString>>,
    ) -> Self {
        let launcher = Launcher::new(arguments.into_iter().map(Into::into).collect());
        let suite = Self {
            provider,
            launcher,
            hints: Hints::new(),
            watchdog: Self::DEFAULT_WATCHDOG,
            is_brief: false,
        };
        match Order::received() {
            Some(order) => suite.domain(&order.domain).brief(order.is_brief).obey(&order),
            None => suite,
        }
    }

    /// Like [`new`](Self::new), inside the test at `path`, which starts with its crate's name.
    pub fn in_test(provider: Arc<dyn Provider>, path: &str) -> Self {
        let name = path.split_once("::").map_or(path, |(_, name)| name);
        Self::new(provider, ["--exact", name, "--nocapture"])
    }

    /// Tests this domain, rather than the provider's first.
    pub fn domain(self, name: &str) -> Self {
        Self { hints: self.hints.domain(name), ..self }
    }

    /// Sets how long a case may take before it counts as hung.
    pub fn watchdog(self, watchdog: Duration) -> Self {
        Self { watchdog, ..self }
    }

    /// Gives the longest cases a quarter of their rounds and bytes, for an emulated machine.
    pub fn brief(self, is_brief: bool) -> Self {
        Self { is_brief, ..self }
    }

    /// Every case, on each type of endpoint that the domain offers and the case applies to.
    pub fn trials(&self) -> Result<Vec<Trial>> {
        let found = Discovery::among(std::slice::from_ref(&self.provider), &self.hints);
        let domain = found
            .candidates
            .first()
            .ok_or(Error::NoProvider(found.mismatches))?
            .info
            .domain
            .clone();
        let mut trials = Vec::new();
        for info in found
            .candidates
            .into_iter()
            .map(|found| found.info)
            .filter(|info| info.domain == domain)
        {
            for case in cases::all().filter(|case| case.types.contains(&info.endpoint_type)) {
                let variants: &[_] = if case.triggered {
                    &[(Trigger::Level, "/level"), (Trigger::Edge, "/edge")]
                } else {
                    &[(Trigger::Level, "")]
                };
                trials.extend(variants.iter().map(|&(trigger, suffix)| Trial {
                    name: format!("{}{suffix}", case.name()),
                    info: info.clone(),
                    trigger,
                    is_brief: self.is_brief,
                    case,
                }));
            }
        }
        Ok(trials)
    }

    /// Runs one trial.
    pub fn run(&self, trial: &Trial) -> Outcome {
        let lacking = trial.case.needs - trial.info.capabilities;
        if !lacking.is_empty() {
            return Outcome::Skip(format!("the provider does not claim {lacking}"));
        }
        match self.launcher.supervise(&Order::new(Role::Lead, trial), self.watchdog) {
            Ok(()) => Outcome::Pass,
            Err(reason) => Outcome::Fail(reason),
        }
    }

    /// Runs every trial.
    ///
    /// # Panics
    /// If the provider is unavailable or any trial fails.
    pub fn assert_passes(&self) {
        let trials = self.trials().unwrap_or_else(|error| panic!("{error}"));
        let failure = |trial: &Trial| match self.run(trial) {
            Outcome::Fail(reason) => {
                Some(format!("{} {}: {reason}", trial.endpoint_type(), trial.name))
            }
            _ => None,
        };
        let failures: Vec<_> = trials.iter().filter_map(failure).collect();
        assert!(
            failures.is_empty(),
            "{} of {} cases failed:\n{}",
            failures.len(),
            trials.len(),
            failures.join("\n")
        );
    }

    fn obey(&self, order: &Order) -> ! {
        order.prepare_process();
        let trials = self.trials().unwrap_or_else(|error| panic!("{error}"));
        let trial = trials.iter().find(|trial| *order == Order::new(order.role, trial));
        let trial = trial.expect("the provider offers here what it offered the suite");
        (trial.case.run)(&Rig::new(&self.provider, trial, order.role, &self.launcher));
        order.finish()
    }
}
