//! The `auto` provider.

mod survey;

use std::marker::PhantomData;
use std::sync::Arc;

use selvedge_core::provider::{Arena, Chunk};
use selvedge_core::{
    Address, Capabilities, Domain, DomainOptions, EndpointType, Error, Info, Mismatch, Provider,
    Result, Setting,
};
use selvedge_engine::auto::{self, AUTO, Member, Options, Parts};
use selvedge_engine::{Transport, open_domain};

use self::survey::{INTERFACES, PROVIDERS, Survey};
use crate::{Shm, Tcp};

const LOCAL: &str = "local";
const NETWORK: &str = "network";

/// The default provider, which reaches each peer by the best of shm, verbs, SCIF and tcp.
///
/// Endpoints of its `local` domain can call any host, but only this user's processes on this host can call them. Those
/// of its `network` domain, which asking for `REMOTE_COMM` chooses, listen on every interface.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Auto {
    shm: Shm,
    tcp: Tcp,
    #[cfg(feature = "scif")]
    scif: crate::Scif,
    providers: Option<String>,
    interfaces: Option<String>,
}

impl Auto {
    /// The provider. What no method sets comes from the environment.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses only these providers, such as `"shm,tcp"`.
    pub fn providers(self, list: impl Into<String>) -> Self {
        Self { providers: Some(list.into()), ..self }
    }

    /// Has every endpoint listen on these interfaces, RDMA devices or IP addresses, such as `"eth0,eth1"`, or on `"all"`.
    pub fn interfaces(self, list: impl Into<String>) -> Self {
        Self { interfaces: Some(list.into()), ..self }
    }

    /// Uses shm with these settings.
    pub fn shm(self, shm: Shm) -> Self {
        Self { shm, ..self }
    }

    /// Uses tcp with these settings.
    pub fn tcp(self, tcp: Tcp) -> Self {
        Self { tcp, ..self }
    }

    /// Uses SCIF with these settings. A software node is used only if [`providers`](Self::providers) names `scif`.
    #[cfg(feature = "scif")]
    pub fn scif(self, scif: crate::Scif) -> Self {
        Self { scif, ..self }
    }

    /// The addresses of single providers that an `auto` address stands for, best first.
    pub fn parts(address: &Address) -> Result<Vec<Address>> {
        Ok(Parts::of(address)?.all().collect())
    }
}

/// What the devices add to a domain.
#[derive(Default)]
struct Devices {
    members: Vec<Member>,
    arenas: Vec<Box<dyn Arena>>,
    needs_thread: bool,
}

impl Auto {
    #[cfg_attr(not(any(feature = "verbs", feature = "scif")), allow(unused))]
    fn open_device(&self, info: &Info, listens: bool, devices: &mut Devices) -> Result<()> {
        let homes = if listens { vec![None] } else { Vec::new() };
        match &*info.provider {
            #[cfg(feature = "verbs")]
            "verbs" => {
                let (transport, arena) = crate::Verbs::new().parts(info)?;
                devices.members.push(Member::new(
                    transport,
                    info.ip,
                    homes,
                    self.shm.may_use_aio(),
                )?);
                // A program that stays on this host should not have its pool locked in memory.
                devices.arenas.extend(listens.then(|| Box::new(arena) as _));
            }
            #[cfg(feature = "scif")]
            "scif" => {
                let (transport, needs_thread) = self.scif.parts(info)?;
                devices.members.push(Member::new(transport, None, homes, self.shm.may_use_aio())?);
                devices.needs_thread |= needs_thread;
            }
            _ => {}
        }
        Ok(())
    }
}

/// Pages that shm can share, registered with each device as well.
struct Arenas<A>(A, Vec<Box<dyn Arena>>);

impl<A: Arena> Arena for Arenas<A> {
    fn grow(&self, len: usize) -> Result<Chunk> {
        let mut chunk = self.0.grow(len)?;
        self.1.iter().for_each(|device| device.adopt(&mut chunk));
        Ok(chunk)
    }
}

impl Provider for Auto {
    fn name(&self) -> &str {
        AUTO
    }

    fn version(&self) -> &str {
        env!("CARGO_PKG_VERSION")
    }

    fn offers(&self) -> Result<Vec<Info>> {
        let survey = Survey::take(self)?;
        let mut offers = Vec::new();
        for (domain, is_offered) in
            [(LOCAL, !survey.is_chosen), (NETWORK, survey.is_chosen || survey.reaches_out())]
        {
            for mut offer in self.shm.offers()?.into_iter().filter(|_| is_offered) {
                (offer.provider, offer.fabric, offer.domain) =
                    (AUTO.into(), AUTO.into(), domain.into());
                offer
                    .capabilities
                    .set(Capabilities::REMOTE_COMM, domain == NETWORK && survey.reaches_out());
                let limits = &mut offer.limits;
                for device in survey.devices.iter().map(|device| device.limits) {
                    (limits.max_eager, limits.max_atomic) = (
                        limits.max_eager.min(device.max_eager),
                        limits.max_atomic.min(device.max_atomic),
                    );
                }
                if offer.endpoint_type == EndpointType::Dgram {
                    limits.max_message = limits.max_eager;
                }
                // Between hosts, a program that asks for datagrams wants no connections.
                if offer.endpoint_type != EndpointType::Dgram || domain == LOCAL {
                    offers.push(offer);
                }
            }
        }
        Ok(offers)
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        let (survey, listens) = (Survey::take(self)?, info.domain == NETWORK);
        let (mut devices, mut passed_over) = (Devices::default(), survey.passed_over.clone());
        for device in &survey.devices {
            if let Err(error) = self.open_device(device, listens, &mut devices) {
                passed_over.push(Mismatch::new(
                    &device.provider,
                    format_args!("{} can't be opened: {error}", device.domain),
                ));
            }
        }
        let ((shm, pages), (tcp, patience, has_key)) =
            (self.shm.parts()?, self.tcp.parts(!listens)?);
        let (Devices { mut members, arenas, needs_thread }, look_up) = (devices, look_up_of(&tcp));
        if survey.allows_tcp {
            let ips = if listens { &survey.ips } else { &survey.loopback };
            let homes = ips
                .iter()
                .map(|ip| Address::new("tcp", std::net::SocketAddr::new(*ip, 0)).map(Some));
            members.push(Member::new(
                tcp,
                None,
                homes.collect::<Result<_, Error>>()?,
                self.shm.may_use_aio(),
            )?);
        }

        let settings = Options { passed_over, interfaces: survey.ips, patience, has_key };
        let mut options = options.clone();
        options.automatic_progress |= needs_thread;
        open_domain(
            auto::Auto::new(shm, look_up, members, settings),
            Arenas(pages, arenas),
            info,
            &options,
        )
    }

    fn settings(&self) -> &[Setting] {
        &[INTERFACES, PROVIDERS]
    }
}

/// Names the type of a transport whose own type has no name here.
fn look_up_of<T: Transport>(_: &T) -> PhantomData<fn(T)> {
    PhantomData
}
