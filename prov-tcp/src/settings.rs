//! What a domain is opened with: the program's choices, or else the environment's.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use rustix::io::Errno;
use selvedge_core::provider::OsContext;
use selvedge_core::{Error, Result, Setting};

use crate::Tcp;
use crate::key::Key;

const KEY: Setting = Setting::new(
    "SELVEDGE_TCP_KEY",
    "String",
    "Encrypt all traffic, and admit only peers that hold this key (default: none)",
);
const TIMEOUT: Setting = Setting::new(
    "SELVEDGE_TCP_TIMEOUT_MS",
    "Integer",
    "How long a peer's host may be silent, and a caller may take over its handshake (default: 20000)",
);
const ANSWER_TIMEOUT: Setting = Setting::new(
    "SELVEDGE_TCP_ANSWER_TIMEOUT_MS",
    "Integer",
    "How long a new link waits for a peer whose host is up but which makes no progress (default: 600000)",
);
const INSECURE: Setting = Setting::new(
    "SELVEDGE_TCP_INSECURE",
    "Boolean",
    "Listen beyond loopback with no key, open to anyone (default: no)",
);
const PORTS: Setting = Setting::new(
    "SELVEDGE_TCP_PORTS",
    "String",
    "The range that fresh ports come from, such as 7000-7099 (default: any)",
);
pub(crate) const ALL: [Setting; 5] = [KEY, INSECURE, PORTS, TIMEOUT, ANSWER_TIMEOUT];

#[derive(Clone)]
pub(crate) struct Settings {
    /// Where fresh addresses are made.
    pub ip: IpAddr,
    pub ports: Option<RangeInclusive<u16>>,
    pub key: Option<Key>,
    pub is_insecure: bool,
    pub timeout: Duration,
    pub answer_timeout: Duration,
    /// Whether a listener on loopback takes only this user's processes.
    pub is_private: bool,
}

fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
}

fn checked(ports: Option<RangeInclusive<u16>>) -> Result<RangeInclusive<u16>> {
    ports.filter(|ports| *ports.start() > 0 && !ports.is_empty()).ok_or_else(|| {
        Error::invalid(
            "SELVEDGE_TCP_PORTS must be a rising range of ports from 1 to 65535, such as 7000-7099",
        )
    })
}

impl Settings {
    pub fn of(tcp: &Tcp, ip: Option<IpAddr>) -> Result<Self> {
        let ports =
            tcp.ports.clone().map(Some).or_else(|| PORTS.text().map(|text| parse_ports(&text)));
        Ok(Self {
            ip: ip.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            ports: ports.map(checked).transpose()?,
            key: tcp.key.clone().or(KEY.value().map(|text| Key::new(&text.into_vec()))),
            is_insecure: tcp.is_insecure || INSECURE.flag()? == Some(true),
            timeout: TIMEOUT.timeout(tcp.timeout, 20_000)?,
            answer_timeout: ANSWER_TIMEOUT.timeout(tcp.answer_timeout, 600_000)?,
            is_private: false,
        })
    }

    pub fn check_listener(&self, ip: IpAddr) -> Result<()> {
        if self.key.is_some() || self.is_insecure || ip.to_canonical().is_loopback() {
            return Ok(());
        }
        Err(Errno::ACCESS).os(format_args!(
            "listen on {ip} with no key (set SELVEDGE_TCP_KEY to the same long random text on every host, or SELVEDGE_TCP_INSECURE=1 to let anyone in)"
        ))
    }
}

#[test]
fn a_range_of_ports_is_read_as_people_write_it() {
    let read = |text| checked(parse_ports(text)).ok();
    assert_eq!(
        ["7000-7099", " 7000 - 7099\r\n", "7000:7099"].map(read),
        [(); 3].map(|()| Some(7000..=7099))
    );
    assert_eq!(read("7000"), Some(7000..=7000));
    assert_eq!(["9-8", "0-9", "1-65536", "7000-", "all"].map(read), [const { None }; 5]);
}
