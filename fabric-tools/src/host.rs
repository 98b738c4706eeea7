//! Hosts, as people type them.

/// Splits `host:suffix` or `[address]:suffix`. A bare IPv6 address has no suffix.
pub fn split_host(text: &str) -> (&str, Option<&str>) {
    let (host, suffix) = match text.rsplit_once(':') {
        Some((host, suffix)) if host.ends_with(']') || !host.contains(':') => (host, Some(suffix)),
        _ => (text, None),
    };
    (host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), suffix)
}

#[test]
fn only_a_colon_after_the_whole_host_starts_a_suffix() {
    assert_eq!(["a", "a:7"].map(split_host), [("a", None), ("a", Some("7"))]);
    assert_eq!(
        ["::1", "[::1]", "[::1]:7"].map(split_host),
        [("::1", None), ("::1", None), ("::1", Some("7"))]
    );
}
