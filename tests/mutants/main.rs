//! The suite bites: a provider that breaks one rule fails the case for that rule.

mod wrapper;

use std::sync::Arc;
use std::time::Duration;

use selvedge::{EndpointType, Shm};
use selvedge_conformance::{Outcome, Suite};
use wrapper::{Fault, mutate};

fn outcome(test: &str, fault: Fault, case: &str, watchdog: Duration) -> Outcome {
    let suite = Suite::in_test(mutate(Arc::new(Shm::new()), fault), test).watchdog(watchdog);
    let trials = suite.trials().unwrap();
    suite.run(
        trials
            .iter()
            .find(|trial| trial.name() == case && trial.endpoint_type() == EndpointType::Rdm)
            .unwrap(),
    )
}

macro_rules! mutants {
    ($($name:ident: $fault:ident fails $case:literal with $symptom:literal;)*) => {
        $(#[test]
        fn $name() {
            let watchdog = if $symptom == "hung" { Duration::from_secs(3) } else { Suite::DEFAULT_WATCHDOG };
            let outcome = outcome(concat!("mutants::", stringify!($name)), Fault::$fault, $case, watchdog);
            assert!(matches!(&outcome, Outcome::Fail(reason) if reason.contains($symptom)), "{outcome:?}");
        })*

        #[test]
        fn the_wrapper_alone_passes_those_cases() {
            for case in [$($case),*] {
                let test = "mutants::the_wrapper_alone_passes_those_cases";
                assert_eq!(outcome(test, Fault::None, case, Suite::DEFAULT_WATCHDOG), Outcome::Pass, "{case}");
            }
        }
    };
}

mutants! {
    a_spurious_wake_up: SpuriousWakeUp fails "readiness::clause1_quiet_after_each_read/edge" with "stays readable";
    a_lost_wake_up: LostWakeUp fails "readiness::clause2_no_need_to_drain/level" with "not readable";
    two_messages_swapped: SwappedMessages fails "messages::mixed_sizes_match_in_the_order_sent" with "left == right";
    a_doubled_completion: DoubledCompletion fails "readiness::clause1_quiet_after_each_read/level" with "more entries";
    a_dropped_completion: DroppedCompletion fails "messages::mixed_sizes_match_in_the_order_sent" with "hung";
    a_flipped_byte: FlippedByte fails "readiness::clause1_quiet_after_each_read/level" with "not the one sent";
    an_ignored_key: IgnoredKey fails "rma::a_wrong_key_range_or_right_is_named" with "Access(Key)";
}
