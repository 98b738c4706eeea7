//! The verbs providers on each profile. `tests/system/cards` runs the whole conformance suite on them.

use std::ffi::OsStr;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use selvedge::*;
use selvedge_verbs_model::{Model, Profile};

const WATCHDOG: Duration = Duration::from_secs(120);

/// Runs the calling test again on each model, where this calls `body`.
fn on(models: impl IntoIterator<Item = Model>, body: impl FnOnce(&Profile)) {
    on_with(models, None, body);
}

fn on_with(
    models: impl IntoIterator<Item = Model>,
    quirk: Option<(&str, &OsStr)>,
    body: impl FnOnce(&Profile),
) {
    if let Some(profile) = Model::current() {
        return body(profile);
    }
    let (program, thread) = (std::env::current_exe().unwrap(), std::thread::current());
    for model in models {
        let mut command = Command::new("timeout");
        command.envs(quirk).arg("300").arg(&program).args([
            "--exact",
            thread.name().unwrap(),
            "--quiet",
        ]);
        assert!(model.run(&mut command, program.parent().unwrap()).unwrap().success(), "{model:?}");
    }
}

fn every_model() -> impl Iterator<Item = Model> {
    Profile::ALL.iter().map(Model::new)
}

fn model(name: &str) -> [Model; 1] {
    [Model::new(Profile::named(name).unwrap())]
}

/// The providers that have reliable endpoints on it.
fn providers(profile: &Profile) -> &'static [&'static str] {
    match profile.name {
        "efa" => &["verbs-ud"],
        "cxgb4" | "irdma-iwarp" => &["verbs"],
        _ => &["verbs", "verbs-ud"],
    }
}

struct Node {
    endpoint: Arc<dyn Endpoint>,
    queue: Arc<dyn CompletionQueue>,
    domain: Arc<dyn Domain>,
}

impl Node {
    fn open(provider: &str, device: &str) -> Self {
        Self::on(selvedge::open(&Hints::new().provider(provider).domain(device)).unwrap())
    }

    fn on(domain: Arc<dyn Domain>) -> Self {
        domain.start_progress().unwrap();
        let queue = domain.completion_queue(1024).unwrap();
        Self { endpoint: domain.endpoint(EndpointOptions::new(&queue)).unwrap(), queue, domain }
    }

    /// By the address as it prints.
    fn know(&self, other: &Self) -> PeerId {
        self.endpoint
            .peers()
            .insert(&other.endpoint.address().to_string().parse().unwrap())
            .unwrap()
    }

    #[track_caller]
    fn next(&self) -> Completion {
        self.queue.next(Some(WATCHDOG)).unwrap().expect("no entry came")
    }

    #[track_caller]
    fn pass(&self, to: &Self, len: usize) {
        to.endpoint.recv(Receive::pooled(len)).unwrap();
        self.endpoint.send(Message::new(pattern(len)).to(self.know(to))).unwrap();
        self.next().into_result().unwrap();
        assert!(to.next().into_result().unwrap().bytes() == pattern(len), "{len} bytes");
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

fn reason(hints: Hints) -> String {
    discover(&hints).best().unwrap_err().to_string()
}

/// Their MTUs differ, and the lengths lie around each limit on inline data, packets and frames.
#[test]
fn messages_and_rma_cross_between_two_ports() {
    on(every_model(), |profile| {
        for provider in providers(profile) {
            let [a, b] = profile.devices.map(|device| Node::open(provider, device));
            for len in (0..260).step_by(4).chain([963, 964, 965, 4036, 4037, 8000, 8200, 1 << 20]) {
                a.pass(&b, len);
                b.pass(&a, len);
            }
            let region = b.domain.register(Memory::new(1 << 20).unwrap(), Access::all()).unwrap();
            let (far, peer) = (region.token().at(0), a.know(&b));
            for len in [8, 100_000] {
                let mut buffer = a.domain.alloc(len).unwrap();
                buffer.copy_from_slice(&pattern(len));
                a.endpoint.write(Rma::new(buffer, far).to(peer)).unwrap();
                a.next().into_result().unwrap();
                a.endpoint.read(Rma::new(vec![0; len], far).to(peer)).unwrap();
                assert!(a.next().into_result().unwrap().bytes() == pattern(len));
            }
            // Over datagrams, a slow host makes repeats.
            assert!(
                *provider == "verbs-ud" || a.endpoint.statistics().unwrap().retries == 0,
                "RDMA failed"
            );
        }
    });
}

/// Few of them are signalled, or acknowledged at once.
#[test]
fn injects_that_have_arrived_do_not_fail_when_their_peer_then_closes() {
    on(every_model(), |profile| {
        for provider in providers(profile) {
            let [a, b] = profile.devices.map(|device| Node::open(provider, device));
            a.pass(&b, 1);
            for (from, to) in [(&a, &b), (&b, &a)].repeat(5).into_iter().chain([(&a, &b)]) {
                to.endpoint.recv(Receive::pooled(8)).unwrap();
                from.endpoint.inject(Message::borrowed(&[0; 8]).to(from.know(to))).unwrap();
                to.next().into_result().unwrap();
            }
            a.endpoint.recv(Receive::pooled(8).from(a.know(&b))).unwrap();
            drop(b);
            assert_eq!(a.next().kind(), CompletionKind::Recv);
            assert!(a.queue.next(Some(Duration::ZERO)).unwrap().is_none());
            assert_eq!(a.endpoint.statistics().unwrap().messages_sent, 7);
        }
    });
}

#[test]
fn the_usual_limit_on_locked_memory_is_enough_for_64_peers() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    const USUAL: u64 = 8 << 20;
    on(every_model().map(|model| model.locked_memory(USUAL as usize)), |profile| {
        let maximum = getrlimit(Resource::Memlock).maximum;
        setrlimit(
            Resource::Memlock,
            Rlimit { current: Some(maximum.unwrap_or(USUAL).min(USUAL)), maximum },
        )
        .unwrap();
        let mut held = rustix::thread::capabilities(None).unwrap();
        held.effective.remove(rustix::thread::CapabilitySet::IPC_LOCK);
        rustix::thread::set_capabilities(None, held).unwrap();
        for provider in providers(profile) {
            // Each link has both of its ends here, so these are 64.
            let hub = Node::open(provider, profile.devices[0]);
            let others = [0; 32].map(|_| {
                let queue = hub.domain.completion_queue(8).unwrap();
                Node {
                    endpoint: hub.domain.endpoint(EndpointOptions::new(&queue)).unwrap(),
                    queue,
                    domain: hub.domain.clone(),
                }
            });
            for (other, len) in others.iter().flat_map(|other| [8, 40_000].map(|len| (other, len)))
            {
                hub.pass(other, len);
                other.pass(&hub, len);
            }
        }
    });
}

#[test]
fn what_a_card_lacks_is_named() {
    on([model("efa"), model("cxgb4")].concat(), |profile| {
        let (lacking, words) = match profile.name {
            "efa" => (
                "verbs",
                "efa_0 is an EFA device, which has no connected queue pairs; use verbs-ud",
            ),
            _ => (
                "verbs-ud",
                "cxgb4_0 is an iWARP device, which has no datagram queue pairs; use verbs",
            ),
        };
        let reason = reason(Hints::new().provider(lacking));
        assert!(reason.contains(words), "{reason}");
    });
}

#[test]
fn a_port_with_no_ipoib_is_named_by_its_gid() {
    on(model("mlx5-ib"), |profile| {
        for provider in providers(profile) {
            let node = Node::open(provider, "mlx5_1");
            let chosen: Address = format!("{provider}://[fe80::2:c903:a:2]:7000").parse().unwrap();
            let options = EndpointOptions::new(&node.queue).address(chosen.clone());
            assert_eq!(node.domain.endpoint(options).unwrap().address(), &chosen);

            let peer = node
                .endpoint
                .peers()
                .insert(&format!("{provider}://192.0.2.1:7000").parse().unwrap())
                .unwrap();
            let error =
                node.endpoint.inject(Message::borrowed(&[]).to(peer)).unwrap_err().to_string();
            assert!(error.contains("configure IPoIB on both hosts, or on neither"), "{error}");
        }
    });
}

#[test]
fn auto_takes_a_port_that_has_only_a_gid() {
    on(model("mlx5-ib"), |profile| {
        let [a, b] = profile.devices.map(|device| {
            let auto = Auto::new().providers("verbs,tcp").interfaces(device);
            Node::on(auto.open(&auto.offers().unwrap()[0], &DomainOptions::new()).unwrap())
        });
        a.pass(&b, 100_000);
        let path = a.endpoint.path(Some(a.know(&b))).unwrap().unwrap().to_string();
        assert!(path.contains("verbs://[fe80::2:c903:a:2]"), "{path}");
    });
}

#[test]
fn an_efa_address_holds_its_queue_pair() {
    on(model("efa"), |_| {
        let node = Node::open("verbs-ud", "efa_0");
        assert!(!node.domain.info().capabilities.contains(Capabilities::WELL_KNOWN_ADDRESS));
        let bind = |text: &str| {
            node.domain.endpoint(EndpointOptions::new(&node.queue).address(text.parse().unwrap()))
        };
        let first = bind("verbs-ud://[fe80::2:c903:a:1]:7000").unwrap();
        assert_eq!(first.address().as_str(), "verbs-ud://[fe80::2:c903:a:1%1]:7000");
        assert_eq!(
            bind(first.address().as_str()).err(),
            Some(Error::AddressInUse(first.address().clone()))
        );
        assert!(matches!(
            bind("verbs-ud://[fe80::2:c903:a:1%2]:7001"),
            Err(Error::BadAddress { .. })
        ));

        let vague = node
            .endpoint
            .peers()
            .insert(&"verbs-ud://[fe80::2:c903:a:1]:7000".parse().unwrap())
            .unwrap();
        assert!(matches!(
            node.endpoint.inject(Message::borrowed(&[]).to(vague)),
            Err(Error::BadAddress { .. })
        ));
    });
}

#[test]
fn an_old_kernel_gets_fork_protection_only_with_a_domain_and_never_on_the_heap() {
    let folder = tempfile::tempdir().unwrap();
    on_with(
        model("mlx5-roce"),
        Some((Model::OLD_KERNEL, folder.path().join("protected").as_ref())),
        |profile| {
            let is_protected =
                || std::fs::exists(std::env::var_os(Model::OLD_KERNEL).unwrap()).unwrap();
            assert!(discover(&Hints::new().provider("verbs")).best().is_ok() && !is_protected());
            let node = Node::open("verbs", profile.devices[0]);
            assert!(is_protected());
            // A region that a device serves can't be counted.
            let is_served = |memory| {
                let region = node.domain.register(memory, Access::all()).unwrap();
                node.domain.count_writes(&region, &node.domain.counter().unwrap()).is_err()
            };
            let on_the_heap = Memory::from_buffer(vec![0; 100_000]);
            assert_eq!([Memory::new(100_000).unwrap(), on_the_heap].map(is_served), [true, false]);
        },
    );
}

#[test]
fn an_inline_size_that_the_driver_has_lowered_is_kept_to() {
    on_with(model("mlx5-roce"), Some((Model::LOWERED_INLINE, "80".as_ref())), |profile| {
        for provider in providers(profile) {
            let [a, b] = profile.devices.map(|device| Node::open(provider, device));
            (0..220).step_by(4).for_each(|len| a.pass(&b, len));
        }
    });
}
