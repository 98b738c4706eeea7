//! One of the transports that lead to other hosts.

use std::net::IpAddr;
use std::time::Instant;

use selvedge_core::{Address, Result};

use super::address::closeness;
use super::news::News;
use crate::transport::lookout::Lookout;
use crate::transport::{LinkId, Rest, Shape, Transport};

/// A link in its member's own numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct MemberLink {
    pub member: usize,
    pub link: LinkId,
}

/// Which of a transport's ways of reporting to use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Look {
    Flushed,
    Poll,
    Tick,
    Service,
}

/// Adds what a trait object lacks.
pub(super) trait AnyTransport: Transport {
    fn look(&mut self, look: Look, news: &mut News<'_>) -> bool;
    fn boxed_sibling(&self) -> Result<Box<dyn AnyTransport>>;
}

impl<T: Transport> AnyTransport for T {
    fn look(&mut self, look: Look, news: &mut News<'_>) -> bool {
        match look {
            Look::Flushed => self.report_flushed(news),
            Look::Poll => {}
            Look::Tick => self.tick(news),
            Look::Service => self.service(news),
        }
        look != Look::Flushed && self.poll(news)
    }

    fn boxed_sibling(&self) -> Result<Box<dyn AnyTransport>> {
        Ok(Box::new(self.sibling()?))
    }
}

pub struct Member {
    pub(super) transport: Box<dyn AnyTransport>,
    pub(super) shape: Shape,
    /// The name that it gives for an endpoint which it does not listen for.
    pub(super) anonymous: Address,
    pub(super) ip: Option<IpAddr>,
    /// Where it listens for a fresh endpoint. `None` leaves that to the transport.
    pub(super) homes: Vec<Option<Address>>,
    lookout: Lookout,
    may_use_aio: bool,
}

impl Member {
    /// `ip` is that of its device, if it can use no other.
    pub fn new(
        transport: impl Transport,
        ip: Option<IpAddr>,
        homes: Vec<Option<Address>>,
        may_use_aio: bool,
    ) -> Result<Self> {
        Self::of(Box::new(transport), ip, homes, may_use_aio)
    }

    fn of(
        mut transport: Box<dyn AnyTransport>,
        ip: Option<IpAddr>,
        homes: Vec<Option<Address>>,
        may_use_aio: bool,
    ) -> Result<Self> {
        let (shape, anonymous) = (transport.shape(), transport.anonymous()?);
        Ok(Self {
            transport,
            shape,
            anonymous,
            ip,
            homes,
            lookout: Lookout::new(may_use_aio),
            may_use_aio,
        })
    }

    pub(super) fn sibling(&self) -> Result<Self> {
        Self::of(self.transport.boxed_sibling()?, self.ip, self.homes.clone(), self.may_use_aio)
    }

    /// Returns whether there was any news. A tick that would surely find none makes no system call.
    #[inline]
    pub(super) fn look(&mut self, look: Look, news: &mut News<'_>) -> bool {
        let is_restful =
            |rest| matches!(rest, Rest::Until(at) if at.is_none_or(|at| Instant::now() < at));
        if look == Look::Tick && self.lookout.sees_nothing() && is_restful(self.transport.arm()) {
            return false;
        }
        let has_news = self.transport.look(look, news) || news.has_any;
        if has_news {
            self.lookout.end_lull();
        } else if look == Look::Tick {
            self.lookout.found_nothing(self.transport.fd());
        }
        has_news
    }

    pub(super) fn arm(&mut self) -> Rest {
        self.lookout.end_lull();
        self.transport.arm()
    }

    pub(super) fn provider(&self) -> &str {
        self.anonymous.scheme()
    }
}

/// The member that is best placed to reach, or to bind, a single provider's address.
pub(super) fn member_for(members: &[Member], address: &Address) -> Option<usize> {
    let able =
        members.iter().enumerate().filter(|(_, member)| member.provider() == address.scheme());
    able.rev().max_by_key(|(_, member)| closeness(member.ip, address)).map(|(index, _)| index)
}
