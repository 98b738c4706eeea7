//! A whole provider, on Unix packet sockets, and the conformance suite run on it.
//!
//! It only moves frames. Matching, large messages, flow control, RMA, atomics, connections and the
//! exact wait fd all come from the engine.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitCode;
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use selvedge::{Address, Capabilities, Domain, DomainOptions, Error, Info, Provider, Result};
use selvedge_conformance::{Outcome, Suite};
use selvedge_core::provider::{HeapArena, OsContext, Uninherited, random_u64};
use selvedge_engine::{
    Cause, FrameHeader, LinkId, Outgoing, PortId, Rest, Shape, Sink, Transport, cause,
};
use slab::Slab;

const NAME: &str = "packets";
const MAX_PAYLOAD: usize = 32 << 10;
const SHAPE: Shape = Shape::new(MAX_PAYLOAD).max_eager(8 << 10).confirms();
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

struct Packets;

impl Provider for Packets {
    fn name(&self) -> &str {
        NAME
    }

    fn version(&self) -> &str {
        "1"
    }

    fn offers(&self) -> Result<Vec<Info>> {
        Ok(SHAPE.offers(NAME, NAME, NAME, Capabilities::LOCAL_COMM))
    }

    fn open(&self, info: &Info, options: &DomainOptions) -> Result<Arc<dyn Domain>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).os("make an epoll fd")?;
        let transport = Sockets { epoll, sockets: Slab::new(), unreachable: Vec::new() };
        selvedge_engine::open_domain(transport, HeapArena, info, options)
    }
}

struct Socket {
    /// A forked child's copy would hide this process's death from its peers.
    fd: Uninherited<OwnedFd>,
    listens: bool,
}

/// Ports and links are both numbered by their place in `sockets`.
struct Sockets {
    epoll: OwnedFd,
    sockets: Slab<Socket>,
    unreachable: Vec<(LinkId, Cause)>,
}

fn place(address: &Address) -> Result<SocketAddrUnix> {
    let name = SocketAddrUnix::new_abstract_name(address.as_str().as_bytes());
    let found = name.ok().filter(|_| address.scheme() == NAME);
    found.ok_or_else(|| Error::bad_address(address.as_str(), "write it as packets://short-name"))
}

fn new_socket() -> Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).os("make a socket")
}

impl Sockets {
    fn add(&mut self, fd: OwnedFd, listens: bool) -> Result<usize> {
        let data = EventData::new_u64(self.sockets.vacant_key() as u64);
        let edges = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, &fd, data, edges).os("watch a socket")?;
        Ok(self.sockets.insert(Socket { fd: Uninherited::new(fd), listens }))
    }

    fn accept_all(&mut self, port: PortId, sink: &mut impl Sink) {
        while let Ok(fd) = net::accept_with(&self.sockets[port.0].fd, FLAGS)
            && let Ok(index) = self.add(fd, false)
        {
            sink.accepted(LinkId(index), port);
        }
    }

    fn read_all(&self, link: LinkId, sink: &mut impl Sink) {
        let mut room = [MaybeUninit::uninit(); FrameHeader::LEN + MAX_PAYLOAD];
        loop {
            let packet = match net::recv(&self.sockets[link.0].fd, &mut room, RecvFlags::empty()) {
                Err(Errno::AGAIN) => return,
                // Reported once, ahead of the packets that the peer sent before it closed.
                Err(Errno::CONNRESET) => continue,
                received => received.map_or(&[][..], |((packet, _), _)| packet),
            };
            match FrameHeader::split_off(packet.into()) {
                Some((header, payload)) => sink.frame(link, header, payload),
                None => return sink.down(link, cause::ENDED),
            }
        }
    }
}

impl Transport for Sockets {
    fn shape(&self) -> Shape {
        SHAPE
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    fn resolve(&self, address: &Address) -> Result<Address> {
        place(address).map(|_| address.clone())
    }

    fn anonymous(&mut self) -> Result<Address> {
        Address::new(NAME, random_u64()?)
    }

    fn bind(&mut self, address: Option<&Address>) -> Result<(PortId, Address)> {
        let (address, fd) = (address.cloned().map_or_else(|| self.anonymous(), Ok)?, new_socket()?);
        match net::bind(&fd, &place(&address)?).and_then(|()| net::listen(&fd, i32::MAX)) {
            Err(Errno::ADDRINUSE) => return Err(Error::AddressInUse(address)),
            bound => bound.os("bind a socket")?,
        }
        Ok((PortId(self.add(fd, true)?), address))
    }

    fn unbind(&mut self, port: PortId) {
        self.close(LinkId(port.0));
    }

    fn connect(&mut self, _from: Option<PortId>, address: &Address) -> Result<LinkId> {
        let fd = new_socket()?;
        let failure = net::connect(&fd, &place(address)?).err();
        let link = LinkId(self.add(fd, false)?);
        self.unreachable.extend(failure.map(|errno| (link, errno.to_string().into())));
        Ok(link)
    }

    fn close(&mut self, link: LinkId) {
        let _ = epoll::delete(&self.epoll, self.sockets.remove(link.0).fd);
        self.unreachable.retain(|(other, _)| *other != link);
    }

    fn send(&mut self, link: LinkId, frame: Outgoing<'_>) -> bool {
        let (header, body) = (frame.header.to_bytes(), frame.body.to_vec());
        let parts = [&header, frame.prefix, &body].map(IoSlice::new);
        // A full socket and a dead peer each make an edge later.
        net::sendmsg(&self.sockets[link.0].fd, &parts, &mut Default::default(), SendFlags::NOSIGNAL)
            .is_ok()
    }

    fn poll(&mut self, sink: &mut impl Sink) -> bool {
        self.unreachable.drain(..).for_each(|(link, cause)| sink.down(link, cause));
        let mut space = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Default::default()))
        else {
            return false;
        };
        for index in events.iter().map(|event| event.data.u64() as usize) {
            if self.sockets[index].listens {
                self.accept_all(PortId(index), sink);
            } else {
                sink.writable(LinkId(index));
                self.read_all(LinkId(index), sink);
            }
        }
        !events.is_empty()
    }

    fn arm(&mut self) -> Rest {
        if self.unreachable.is_empty() { Rest::Until(None) } else { Rest::Busy }
    }
}

/// In a test, `selvedge_conformance::conformance!(packets, Arc::new(Packets));` does all of this.
fn main() -> Result<ExitCode> {
    let suite = Suite::new(Arc::new(Packets), [""; 0]);
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for trial in suite.trials()? {
        match suite.run(&trial) {
            Outcome::Pass => passed += 1,
            Outcome::Skip(_) => skipped += 1,
            other => {
                failed += 1;
                eprintln!("{} {}: {other:?}", trial.endpoint_type(), trial.name());
            }
        }
    }
    println!("{passed} cases passed, {failed} failed, {skipped} skipped");
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
