//! An `auto` endpoint among peers of every kind, on one host.

use std::sync::Arc;

use selvedge::*;

use crate::common::{Node, QUEUE_SIZE};

pub fn node_of(domain: Arc<dyn Domain>, address: Option<&str>) -> Node {
    let queue = domain.completion_queue(QUEUE_SIZE).unwrap();
    let options = address
        .map(|text| text.parse().unwrap())
        .into_iter()
        .fold(EndpointOptions::new(&queue), EndpointOptions::address);
    Node { endpoint: domain.endpoint(options).unwrap(), domain, queue }
}

fn open_among(providers: &[Arc<dyn Provider>]) -> Result<Arc<dyn Domain>> {
    Discovery::among(providers, &Hints::new()).open()
}

fn auto(auto: Auto) -> Node {
    node_of(open_among(&[Arc::new(auto)]).unwrap(), None).driven()
}

/// A long request, to which the server answers whoever sent it. Returns the client's path. Both must be driven.
pub fn exchange(client: &Node, address: &Address, server: &Node) -> Path {
    let (peer, request) = (client.endpoint.peers().insert(address).unwrap(), vec![7; 100_000]);
    client.endpoint.send(Message::new(request.clone()).to(peer).silent()).unwrap();
    client.endpoint.recv(Receive::pooled(8).from(peer)).unwrap();
    server.endpoint.recv(Receive::pooled(1 << 20)).unwrap();
    let entry = server.next().into_result().unwrap();
    assert!(entry.bytes() == request);
    server
        .endpoint
        .inject(Message::borrowed(b"done").to(server.endpoint.insert_sender(&entry).unwrap()))
        .unwrap();
    assert_eq!(client.next().into_result().unwrap().bytes(), b"done");
    client.endpoint.path(Some(peer)).unwrap().unwrap()
}

#[test]
fn auto_is_the_default_and_still_binds_a_shm_name() {
    let name = format!("shm://paths-{}", std::process::id());
    let [server, client] =
        [Some(&*name), None].map(|address| node_of(open(&Hints::new()).unwrap(), address).driven());
    assert_eq!(
        (&*server.domain.info().provider, server.endpoint.address().as_str()),
        ("auto", &*name)
    );
    // The server knows the client by the address that the client would tell it.
    let known = server.endpoint.peers().insert(client.endpoint.address()).unwrap();
    assert_eq!(exchange(&client, server.endpoint.address(), &server).provider(), Some("shm"));
    assert_eq!(server.endpoint.path(Some(known)).unwrap().unwrap().provider(), Some("shm"));
    exchange(&Node::new().driven(), server.endpoint.address(), &server);
}

#[test]
fn a_peer_of_one_provider_is_called_and_can_call() {
    for provider in ["shm", "tcp", "scif"] {
        let pair = || {
            (
                auto(Auto::new().providers("shm,scif,tcp").interfaces("lo")),
                Node::open(provider, None).unwrap().driven(),
            )
        };
        let (any, single) = pair();
        assert_eq!(exchange(&any, single.endpoint.address(), &single).provider(), Some(provider));
        let (any, single) = pair();
        assert_eq!(exchange(&single, any.endpoint.address(), &any).provider(), Some(provider));
    }
}

#[test]
fn one_receive_queue_one_region_and_one_counter_serve_every_path() {
    let server = auto(Auto::new().providers("shm,scif,tcp").interfaces("127.0.0.1,127.0.0.2"));
    let region = server.domain.register(Memory::new(1 << 20).unwrap(), Access::WRITE).unwrap();
    let counter = server.domain.counter().unwrap();
    server.domain.count_writes(&region, &counter).unwrap();
    let clients =
        ["shm", "scif,tcp", "tcp"].map(|providers| auto(Auto::new().providers(providers)));
    for (number, (client, provider)) in (1..).zip(clients.iter().zip(["shm", "scif", "tcp"])) {
        exchange(client, server.endpoint.address(), &server);
        let peer = client.endpoint.peers().insert(server.endpoint.address()).unwrap();
        let path = || client.endpoint.path(Some(peer)).unwrap().unwrap();
        // The best rail may not be the first to answer.
        while path().provider() != Some(provider) {
            std::thread::yield_now();
        }
        client
            .endpoint
            .write(Rma::new(vec![number; 300_000], region.token().at(0)).to(peer))
            .unwrap();
        client.next().into_result().unwrap();
        let mut seen = vec![0; 300_000];
        region.copy_out(0, &mut seen).unwrap();
        assert!(seen == [number; 300_000] && counter.value().unwrap() == u64::from(number));
        let left_out = path()
            .passed_over
            .iter()
            .all(|why| why.reason.contains("SELVEDGE_AUTO_PROVIDERS leaves it out"));
        assert!(left_out && path().passed_over.is_empty() == (provider == "shm"), "{}", path());
    }
}

#[test]
fn a_path_that_fails_to_connect_falls_to_the_next_and_says_why() {
    let (server, client) = (auto(Auto::new()), auto(Auto::new().providers("scif,tcp")));
    let address =
        server.endpoint.address().as_str().replace("://", "://scif=0:1999,").parse().unwrap();
    assert_eq!(exchange(&client, &address, &server).provider(), Some("tcp"));
    let peer = client.endpoint.peers().insert(&address).unwrap();
    while !client
        .endpoint
        .path(Some(peer))
        .unwrap()
        .unwrap()
        .to_string()
        .contains("passed over scif: nothing listens there")
    {
        std::thread::yield_now();
    }
}

#[test]
fn a_provider_that_is_offered_but_can_not_be_opened_is_passed_over() {
    struct Card(Error);
    impl Provider for Card {
        fn name(&self) -> &str {
            "card"
        }
        fn version(&self) -> &str {
            "1"
        }
        fn offers(&self) -> Result<Vec<Info>> {
            Ok(vec![Info::new("card", "card", "card", EndpointType::Rdm)])
        }
        fn open(&self, _: &Info, _: &DomainOptions) -> Result<Arc<dyn Domain>> {
            Err(self.0.clone())
        }
    }
    let (unusable, misspelt) =
        (Error::os("register memory", libc::ENOMEM), Error::invalid("a bad setting"));
    let before_tcp = |error| {
        open_among(&[Arc::new(Card(error)), Arc::new(Tcp::new())])
            .map(|domain| domain.info().provider.clone())
    };
    assert_eq!(
        [before_tcp(unusable.clone()), before_tcp(misspelt.clone())],
        [Ok("tcp".into()), Err(misspelt)]
    );
    assert_eq!(open_among(&[Arc::new(Card(unusable.clone()))]).err(), Some(unusable));
}

#[test]
fn lists_are_read_as_people_type_them_and_mistakes_are_named() {
    let rails = |interfaces| {
        Auto::parts(
            auto(Auto::new().providers(" TCP ,shm\r\n").interfaces(interfaces)).endpoint.address(),
        )
        .unwrap()
        .len()
            - 1
    };
    assert_eq!([rails("LO"), rails("lo, 127.0.0.1 127.0.0.2,")], [1, 2]);
    for (auto, words) in [
        (Auto::new().providers("udp"), "\"udp\"; choose from shm,"),
        (Auto::new().interfaces("eth99"), "\"eth99\", which is not up"),
    ] {
        let error = auto.offers().unwrap_err().to_string();
        assert!(error.contains(words), "{error}");
    }
}
