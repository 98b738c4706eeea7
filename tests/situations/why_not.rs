//! When discovery finds nothing, each provider says why.

use std::fs;

use selvedge::*;

use crate::process::{await_success, part, start};

/// Checks that nothing matches, that each provider gives one reason, and that these give theirs.
#[track_caller]
pub fn assert_reasons(hints: &Hints, of: &[&str], expected: &str) {
    let Some(Error::NoProvider(reasons)) = open(hints).err() else { panic!("something matched") };
    let all = providers();
    assert!(reasons.iter().map(|why| &why.provider).eq(all.iter().map(|provider| provider.name())));
    let is_given = |provider| {
        reasons.iter().any(|why| why.provider == provider && why.reason.contains(expected))
    };
    assert!(of.iter().copied().all(is_given), "{reasons:?}");
}

/// No provider has RMA on datagram endpoints.
pub fn impossible() -> Hints {
    Hints::new().endpoint_type(EndpointType::Dgram).capabilities(Capabilities::RMA)
}

#[test]
fn a_capability_or_a_domain_is_lacking() {
    let providers = ["shm", "scif", "tcp"];
    assert_reasons(&impossible(), &providers, &format!("it lacks {}", Capabilities::RMA));
    assert_reasons(&Hints::new().domain("absent"), &providers, r#"no domain "absent", only "#);
}

#[test]
fn a_library_is_missing() {
    if part().is_some() {
        let expected = "install libibverbs1 and ibverbs-providers";
        return assert_reasons(&impossible(), &["verbs", "verbs-ud"], expected);
    }
    // The loader stops at this file, whether or not the library is installed.
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libibverbs.so.1"), "").unwrap();
    let path = format!("LD_LIBRARY_PATH={}", folder.path().display());
    await_success(start(&["env", &path], "why_not::a_library_is_missing", "seeker"));
}
