use std::fmt;

use crate::{Address, Cause, Mismatch};

/// How an endpoint reaches one peer. It prints as a line for each rail, and for each reason.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Path {
    /// The ways that it has or has tried, best provider first.
    pub rails: Vec<Rail>,
    /// Why each provider that would be better carries nothing.
    pub passed_over: Vec<Mismatch>,
}

/// One connection to a peer, by one provider and one interface or port.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rail {
    /// Where it leads. If the peer called, and the path has several rails, this is where it called.
    pub address: Address,
    /// Whether it carries traffic.
    pub state: RailState,
    /// The bytes of large transfers that this side has sent on it, if the path has several rails.
    pub bytes_striped: u64,
    /// The speed of those, in bytes per second, once that has been measured.
    pub speed: Option<f64>,
}

/// Whether a [`Rail`] carries traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RailState {
    /// It does.
    Active,
    /// It is connected, and takes over if the rails of a better provider fail.
    Standby,
    /// It waits for the peer's answer.
    Connecting,
    /// It has failed, and is tried again while there is traffic.
    Down(Cause),
}

impl Path {
    #[doc(hidden)]
    pub fn new(rails: Vec<Rail>, passed_over: Vec<Mismatch>) -> Self {
        Self { rails, passed_over }
    }

    /// The rails that carry traffic.
    pub fn active(&self) -> impl Iterator<Item = &Rail> {
        self.rails.iter().filter(|rail| rail.state == RailState::Active)
    }

    /// Their provider, such as `shm`.
    pub fn provider(&self) -> Option<&str> {
        self.active().next().map(|rail| rail.address.scheme())
    }
}

impl Rail {
    #[doc(hidden)]
    pub fn new(address: Address, state: RailState) -> Self {
        Self { address, state, bytes_striped: 0, speed: None }
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let passed_over = self.passed_over.iter().map(|why| format!("passed over {why}"));
        let lines: Vec<_> = self.rails.iter().map(Rail::to_string).chain(passed_over).collect();
        f.write_str(&lines.join("\n"))
    }
}

impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.address)?;
        match &self.state {
            RailState::Active => f.write_str("active"),
            RailState::Standby => f.write_str("on standby"),
            RailState::Connecting => f.write_str("connecting"),
            RailState::Down(cause) => write!(f, "down: {cause}"),
        }?;
        let striped = self.bytes_striped;
        self.speed
            .map_or(Ok(()), |speed| write!(f, ", sent {striped} bytes at {:.1} MB/s", speed / 1e6))
    }
}
