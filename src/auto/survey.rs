//! Finds what this host has for an `auto` domain, within what the user allows.

use std::net::IpAddr;

use selvedge_core::{Capabilities, EndpointType, Error, Info, Mismatch, Provider, Result, Setting};

use super::Auto;

pub(super) const INTERFACES: Setting = Setting::new(
    "SELVEDGE_AUTO_INTERFACES",
    "String",
    "Listen on these interfaces, RDMA devices or IP addresses, joined by commas, or on all (default: all if the program asks for REMOTE_COMM, or else loopback)",
);
pub(super) const PROVIDERS: Setting = Setting::new(
    "SELVEDGE_AUTO_PROVIDERS",
    "String",
    "Use only these of shm, verbs, scif and tcp, joined by commas (default: all)",
);
const KNOWN: [&str; 4] = ["shm", "verbs", "scif", "tcp"];

/// The words of a list that the program or else the variable gives, unless there are none.
fn words(chosen: &Option<String>, setting: Setting) -> Option<Vec<String>> {
    let text = chosen.clone().or_else(|| setting.text())?;
    let words = text
        .split(|letter: char| letter == ',' || letter.is_whitespace())
        .filter(|word| !word.is_empty());
    Some(words.map(str::to_owned).collect::<Vec<_>>()).filter(|words| !words.is_empty())
}

fn holds(words: &[String], wanted: &str) -> bool {
    words.iter().any(|word| word.eq_ignore_ascii_case(wanted))
}

#[derive(Default)]
pub(super) struct Survey {
    /// The offers of verbs and SCIF, best first.
    pub devices: Vec<Info>,
    pub allows_tcp: bool,
    /// Where tcp listens if the domain is on the network, and where if it is not.
    pub ips: Vec<IpAddr>,
    pub loopback: Vec<IpAddr>,
    pub passed_over: Vec<Mismatch>,
    /// Whether the user has said where to listen.
    pub is_chosen: bool,
}

impl Survey {
    pub fn take(auto: &Auto) -> Result<Self> {
        let (allowed, interfaces) =
            (words(&auto.providers, PROVIDERS), words(&auto.interfaces, INTERFACES));
        if let Some(word) = allowed
            .iter()
            .flatten()
            .find(|word| !KNOWN.iter().any(|known| known.eq_ignore_ascii_case(word)))
        {
            return Err(Error::invalid(format!(
                "{} holds {word:?}; choose from {}",
                PROVIDERS.name,
                KNOWN.join(", ")
            )));
        }
        let mut survey = Self { is_chosen: interfaces.is_some(), ..Self::default() };
        let mut offers = Vec::new();
        for name in KNOWN {
            let found = match &allowed {
                Some(allowed) if !holds(allowed, name) => {
                    Err(Error::invalid(format!("{} leaves it out", PROVIDERS.name)))
                }
                _ => offers_of(auto, name, allowed.is_some()),
            };
            match found {
                Ok(found) => offers.extend(found),
                Err(error) => survey.passed_over.push(Mismatch::new(name, error)),
            }
        }
        survey.allows_tcp = allowed.is_none_or(|allowed| holds(&allowed, "tcp"));
        let (tcp, devices): (Vec<_>, Vec<_>) =
            offers.into_iter().partition(|offer| offer.provider == "tcp");
        survey.loopback.extend(tcp.iter().filter_map(|offer| offer.ip).find(IpAddr::is_loopback));
        match interfaces.filter(|words| !holds(words, "all")) {
            Some(words) => survey.keep_named(&words, &tcp, devices)?,
            None => {
                // An interface's further addresses have domains such as eth0/2001:db8::1.
                let firsts = tcp
                    .iter()
                    .filter(|offer| !offer.domain.contains('/'))
                    .filter_map(|offer| offer.ip);
                (survey.ips, survey.devices) =
                    (firsts.filter(|ip| !ip.is_loopback()).collect(), devices);
            }
        }
        Ok(survey)
    }

    /// A device is kept if it, its IP address or the interface that has that address is named.
    fn keep_named(&mut self, words: &[String], tcp: &[Info], mut devices: Vec<Info>) -> Result<()> {
        for word in words {
            let is_it = |offer: &&Info| offer.domain.eq_ignore_ascii_case(word);
            let ip = word.parse().ok().filter(|ip: &IpAddr| {
                ip.is_loopback() || tcp.iter().chain(&devices).any(|offer| offer.ip == Some(*ip))
            });
            match (ip, tcp.iter().chain(&devices).find(is_it)) {
                (None, None) => {
                    let names: Vec<_> =
                        tcp.iter().chain(&devices).map(|offer| &*offer.domain).collect();
                    return Err(Error::invalid(format!(
                        "{} holds {word:?}, which is not up on this host; choose from {}",
                        INTERFACES.name,
                        names.join(", ")
                    )));
                }
                (ip, named) => self.ips.extend(
                    ip.or(named.and_then(|offer| offer.ip)).filter(|ip| !self.ips.contains(ip)),
                ),
            }
        }
        for left_out in
            devices.extract_if(.., |device| device.ip.is_some_and(|ip| !self.ips.contains(&ip)))
        {
            self.passed_over.push(Mismatch::new(
                &left_out.provider,
                format_args!("{} leaves it out", INTERFACES.name),
            ));
        }
        // A device's address may be a GID.
        self.ips.retain(|ip| {
            !self.allows_tcp || ip.is_loopback() || tcp.iter().any(|offer| offer.ip == Some(*ip))
        });
        self.devices = devices;
        Ok(())
    }

    /// Whether another host could call an endpoint that listens everywhere.
    pub fn reaches_out(&self) -> bool {
        self.devices.iter().any(|device| device.capabilities.contains(Capabilities::REMOTE_COMM))
            || self.allows_tcp && self.ips.iter().any(|ip| !ip.is_loopback())
    }
}

/// One offer for each of a provider's domains that may be a rail. The error says why there is none.
#[cfg_attr(not(feature = "scif"), allow(unused_variables))]
fn offers_of(auto: &Auto, provider: &str, is_named: bool) -> Result<Vec<Info>> {
    let mut offers = match provider {
        "shm" => return Ok(Vec::new()),
        "tcp" => auto.tcp.offers()?,
        #[cfg(feature = "verbs")]
        "verbs" => crate::Verbs::new().offers()?,
        // The software node reaches nobody whom shm does not.
        #[cfg(feature = "scif")]
        "scif" => {
            let offers = auto.scif.offers()?.into_iter().take(1);
            offers
                .filter(|offer| is_named || offer.capabilities.contains(Capabilities::REMOTE_COMM))
                .collect()
        }
        _ => return Err(Error::invalid("this build lacks it")),
    };
    offers.retain(|offer| offer.endpoint_type == EndpointType::Rdm);
    if offers.is_empty() { Err(Error::invalid("it found no device")) } else { Ok(offers) }
}
