//! Printed addresses and serialised tokens. Programs store them, so the literals here must always
//! mean what they do now.

use std::net::SocketAddr;

use proptest::prelude::*;
use proptest::sample::select;
use selvedge::scif::{self, NodeId, Port, PortAddress, Protection};
use selvedge::*;

use crate::mangle::{damage, seeded};
use crate::victim::Node;

const TOKEN: &[u8; 31] = b"\x01\x03\x08\x07\x06\x05\x04\x03\x02\x01\x00\x10\0\0\0\0\0\x01\x09\0\0\0\0\0\0\x02\x01\xdd\xcc\xbb\xaa";
const WINDOW_TOKEN: &[u8; 32] =
    b"\x01\x02\x11\x12\x13\x14\x15\x16\x17\x18\x00\x10\0\0\0\0\0\x40\x05\0\0\0\x01\0\0\0\0\0\0\0\0\0";
const ADDRESSES: [(&str, &str, &str); 9] = [
    ("shm://worker-3", "shm", "worker-3"),
    ("shm:///run/app/socket", "shm", "/run/app/socket"),
    ("tcp://192.0.2.1:7000", "tcp", "192.0.2.1:7000"),
    ("tcp://[2001:db8::1]:7000", "tcp", "[2001:db8::1]:7000"),
    ("tcp://[fe80::1%3]:7000", "tcp", "[fe80::1%3]:7000"),
    ("scif://1:2000", "scif", "1:2000"),
    ("verbs://192.0.2.1:7000", "verbs", "192.0.2.1:7000"),
    ("verbs://[2001:db8::1]:7000", "verbs", "[2001:db8::1]:7000"),
    ("verbs-ud://192.0.2.1:7000", "verbs-ud", "192.0.2.1:7000"),
];

/// One of each provider that needs no device. Inserting an address dials nothing.
fn nodes() -> [(&'static str, Node); 3] {
    [
        ("shm", Node::open(Shm::new(), &Hints::new())),
        ("tcp", Node::open(Tcp::new(), &Hints::new())),
        ("scif", Node::open(Scif::new(), &Hints::new().domain("software"))),
    ]
}

fn spelling(node: &Node, address: &Address) -> Result<Address> {
    let peers = node.endpoint.peers();
    let peer = peers.insert(address)?;
    peers.lookup(peer).and_then(|address| peers.remove(peer).map(|()| address))
}

#[test]
fn stored_addresses_keep_their_meaning() {
    let nodes = nodes();
    for (text, scheme, location) in ADDRESSES {
        let (address, json) = (text.parse::<Address>().unwrap(), format!("\"{text}\""));
        assert_eq!((address.scheme(), address.location()), (scheme, location));
        assert_eq!(
            (address.to_string(), serde_json::to_string(&address).unwrap()),
            (text.into(), json.clone())
        );
        assert_eq!(serde_json::from_str::<Address>(&json).unwrap(), address);
        for (own, node) in &nodes {
            assert_eq!(spelling(node, &address).ok(), (*own == scheme).then(|| address.clone()));
        }
    }
    let port = PortAddress { node: NodeId(1), port: Port(2000) };
    assert_eq!(("1:2000".parse(), port.to_string()), (Ok(port), "1:2000".into()));
}

#[test]
fn stored_tokens_keep_their_meaning() {
    let token = Token::from_bytes(TOKEN).unwrap();
    assert_eq!(
        (token.key(), token.size(), token.first_offset(), token.access(), token.device_key()),
        (
            0x0102_0304_0506_0708,
            1 << 56 | 4096,
            2 << 56 | 9,
            Access::READ | Access::WRITE,
            Some(0xaabb_ccdd)
        )
    );
    assert_eq!(token.to_bytes(), *TOKEN);
    let window = scif::Token::from_bytes(WINDOW_TOKEN).unwrap();
    assert_eq!(
        (window.raw_offset(), window.size(), window.protection(), window.to_bytes()),
        (1 << 62 | 4096, 1 << 32 | 5, Protection::WRITE, *WINDOW_TOKEN)
    );
}

#[test]
fn a_token_of_another_format_is_refused_by_name_whatever_its_length() {
    for len in [1, TOKEN.len(), WINDOW_TOKEN.len(), 100] {
        let bytes = vec![2; len];
        let errors = [
            Token::from_bytes(&bytes).unwrap_err().to_string(),
            serde_json::from_value::<Token>(bytes.clone().into()).unwrap_err().to_string(),
            scif::Token::from_bytes(&bytes).unwrap_err().to_string(),
        ];
        assert!(
            errors.iter().all(|error| error.contains("format 2; this build reads 1")),
            "{errors:?}"
        );
    }
}

fn address_text() -> impl Strategy<Value = String> {
    let damaged =
        (select(&ADDRESSES), damage()).prop_map(|((text, ..), damage)| damage.to_text(text));
    prop_oneof![4 => damaged, 1 => "(shm|tcp|scif|[a-z0-9-]{0,5})://(?s:.){0,130}", 1 => "(?s:.){0,20}"]
}

/// Whether tcp would ask a name server.
fn names_a_host(address: &Address) -> bool {
    let has_port =
        address.location().rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    address.scheme() == "tcp" && has_port && address.location().parse::<SocketAddr>().is_err()
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn any_text_is_refused_or_prints_as_it_was_written(text in address_text()) {
        let (parsed, json) = (text.parse::<Address>(), serde_json::to_string(&text).unwrap());
        prop_assert_eq!(serde_json::from_str::<Address>(&json).ok(), parsed.clone().ok());
        match parsed {
            Ok(address) => {
                prop_assert!(address.to_string() == text && text.len() <= Address::MAX_LEN);
                prop_assert_eq!(Address::new(address.scheme(), address.location()), Ok(address));
            }
            Err(error) => prop_assert!(matches!(error, Error::BadAddress { .. }), "{error}"),
        }
    }

    #[test]
    fn any_bytes_are_refused_or_make_a_token_that_survives_storing(
        (damage, noise) in (damage(), prop::option::weighted(0.3, prop::collection::vec(any::<u8>(), 24..33))),
        (offset, len) in any::<(u64, u64)>(),
    ) {
        let input = |valid: &[u8]| noise.as_ref().map_or_else(|| damage.to(valid), |noise| [&[1], &noise[..]].concat());
        if let Ok(token) = Token::from_bytes(&input(TOKEN)) {
            prop_assert_eq!(Token::from_bytes(&token.to_bytes()), Ok(token));
            prop_assert_eq!(serde_json::from_value::<Token>(serde_json::to_value(token).unwrap()).unwrap(), token);
            let end = u128::from(token.first_offset()) + u128::from(token.size());
            let is_inside = offset >= token.first_offset() && u128::from(offset) + u128::from(len) <= end;
            prop_assert_eq!(token.permits(Access::empty(), offset, len).is_ok(), is_inside);
        }
        if let Ok(token) = scif::Token::from_bytes(&input(WINDOW_TOKEN)) {
            prop_assert_eq!(scif::Token::from_bytes(&token.to_bytes()), Ok(token));
        }
        let json = damage.to(serde_json::to_string(TOKEN).unwrap());
        let by_hand = serde_json::from_slice::<Vec<u8>>(&json).ok().and_then(|bytes| Token::from_bytes(&bytes).ok());
        prop_assert_eq!(serde_json::from_slice::<Token>(&json).ok(), by_hand);
    }
}

#[test]
fn each_provider_refuses_an_address_or_gives_it_one_spelling() {
    let nodes = nodes();
    proptest!(seeded(3000), |(text in address_text())| {
        let address = text.parse().ok().filter(|address| !names_a_host(address));
        for (address, (_, node)) in address.iter().flat_map(|address| nodes.iter().map(move |node| (address, node))) {
            match spelling(node, address) {
                Ok(own) => prop_assert_eq!(spelling(node, &own), Ok(own)),
                Err(error) => prop_assert!(matches!(error, Error::BadAddress { .. }), "{error}"),
            }
        }
    });
}
