use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use selvedge::EndpointType;

use super::*;

fn naming(provider: &str, ip: Option<&str>, format: AddressFormat) -> Option<Naming> {
    let mut offer = Info::new(provider, "", "", EndpointType::Rdm);
    offer.ip = ip.map(|ip| ip.parse().unwrap());
    Naming::new(&offer, format)
}

fn socket(text: &str) -> Name {
    Name::Socket(text.parse().unwrap())
}

#[test]
fn names_survive_their_c_form_and_short_ones_are_refused() {
    for (name, len) in [
        (socket("192.0.2.1:7"), 16),
        (socket("[fe80::1%3]:7"), 28),
        (Name::Text("shm://a".into()), 64),
    ] {
        let bytes = name.to_bytes();
        assert_eq!(Name::from_text(&name.to_string()).as_ref(), Some(&name));
        assert_eq!((Name::parse(&bytes), bytes.len()), (Some(name), len));
        assert_eq!(Name::parse(&bytes[..5]), None);
    }
    assert_eq!(Name::from_text("fi_sockaddr_in://192.0.2.1:7"), Some(socket("192.0.2.1:7")));
}

#[test]
fn a_domain_takes_only_addresses_that_it_could_have_or_reach() {
    let tcp = naming("tcp", Some("192.0.2.1"), AddressFormat::SOCKADDR).unwrap();
    assert_eq!(tcp.source(&socket("0.0.0.0:7")).unwrap().as_str(), "tcp://0.0.0.0:7");
    assert_eq!(tcp.source(&socket("0.0.0.0:0")).unwrap().as_str(), "tcp://192.0.2.1:0");
    let verbs = naming("verbs", Some("192.0.2.1"), AddressFormat::SOCKADDR).unwrap();
    assert_eq!(verbs.source(&socket("0.0.0.0:7")).unwrap().as_str(), "verbs://192.0.2.1:7");
    assert_eq!(tcp.source(&socket("192.0.2.2:7")), None);
    assert!(tcp.destination(&socket("192.0.2.2:7")).is_some());
    for foreign in [socket("127.0.0.1:7"), socket("[2001:db8::1]:7"), Name::Text("shm://a".into())]
    {
        assert_eq!(tcp.destination(&foreign), None);
    }
}

#[test]
fn a_provider_with_no_ip_address_offers_only_text() {
    assert!(naming("scif", None, AddressFormat::SOCKADDR).is_none());
    let scif = naming("scif", None, AddressFormat::FORMAT_UNSPEC).unwrap();
    assert_eq!(scif.format(), AddressFormat::ADDR_STR);
    assert_eq!(scif.address(&socket("127.0.0.1:7")), Err(Code::EINVAL));
}

#[test]
fn stored_names_keep_their_meaning() {
    let text = [&b"scif://1:2000"[..], &[0; 51]].concat();
    let family = |family: i32| (family as u16).to_ne_bytes();
    let v4 = [&family(libc::AF_INET)[..], &[0x1b, 0x58, 192, 0, 2, 1], &[0; 8]].concat();
    let v6 = [&family(libc::AF_INET6)[..], &[0x1b, 0x58], &[0; 19], &[1], &[0; 4]].concat();
    for (bytes, printed) in [
        (text, "scif://1:2000"),
        (v4, "fi_sockaddr_in://192.0.2.1:7000"),
        (v6, "fi_sockaddr_in6://[::1]:7000"),
    ] {
        let name = Name::parse(&bytes).unwrap();
        assert_eq!((name.to_string(), name.to_bytes()), (printed.to_owned(), bytes));
    }
}

fn c_name() -> impl Strategy<Value = Vec<u8>> {
    let family = prop::sample::select(&[libc::AF_INET, libc::AF_INET6, libc::AF_UNIX]);
    let socket = (family, prop::collection::vec(prop_oneof![Just(0), any::<u8>()], 0..30))
        .prop_map(|(family, rest)| [&(family as u16).to_ne_bytes(), &rest[..]].concat());
    let text = r"(fi_)?(tcp|scif|sockaddr_in6?|.{0,3})://(192\.0\.2\.1|0\.0\.0\.0|\[::1?(%3)?\]|.{0,130}):[0-9]{0,6}.?";
    prop_oneof![socket, text.prop_map(String::into_bytes)]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_bytes_are_refused_or_name_one_address(bytes in c_name(), is_text in any::<bool>()) {
        let Some(name) = Name::parse(&bytes) else { return Ok(()) };
        let format = if is_text { AddressFormat::ADDR_STR } else { AddressFormat::FORMAT_UNSPEC };
        // None of these domains asks the kernel about an address.
        for (provider, ip) in [("tcp", Some("192.0.2.1")), ("tcp", Some("::1")), ("scif", None)] {
            let naming = naming(provider, ip, format).unwrap();
            for address in [naming.source(&name), naming.destination(&name)].into_iter().flatten() {
                prop_assert_eq!(address.scheme(), provider);
            }
            if let Some(address) = naming.translate(&name) {
                let own = naming.name(&address);
                prop_assert_eq!(Name::from_text(&own.to_string()), Name::parse(&own.to_bytes()));
                prop_assert_eq!(naming.translate(&Name::parse(&own.to_bytes()).unwrap()), Some(address));
            }
        }
    }
}
