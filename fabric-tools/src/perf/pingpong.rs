//! Round trips: the client sends, and the server answers with as many bytes.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use selvedge::{Buffer, Completion, CompletionKind, Message};

use super::control::Role;
use super::pattern;
use super::session::{Lap, Session};

struct Player<'a> {
    session: &'a mut Session,
    size: usize,
    injects: bool,
    /// Each buffer is here while no operation has it.
    outgoing: Option<Buffer>,
    incoming: Option<Buffer>,
    entries: Vec<Completion>,
}

pub fn run(session: &mut Session, size: usize, count: u64) -> Result<Lap> {
    let (outgoing, incoming) = (Some(session.buffer(size)?), Some(session.buffer(size)?));
    let injects = size <= session.domain.info().limits.max_inject;
    session.exchange(&())?;
    let mut player = Player { session, size, injects, outgoing, incoming, entries: Vec::new() };
    let (start, mut lost) = (Instant::now(), 0);
    if player.session.control.role == Role::Client {
        for round in 0..count {
            player.send(round)?;
            // Here the clock is read while the message is on its way.
            player.session.stopwatch.tick(round);
            lost += u64::from(!player.await_answer(round)?);
        }
        player.session.stopwatch.tick(count);
    } else {
        player.answer(count)?;
    }
    let elapsed = start.elapsed();
    player.reclaim_outgoing()?;
    Ok(Lap { elapsed, lost })
}

impl Player<'_> {
    /// Returns false if the datagram was lost.
    fn await_answer(&mut self, round: u64) -> Result<bool> {
        loop {
            match self.receive()? {
                Some(answered) if answered == round => return Ok(true),
                Some(answered) => {
                    ensure!(self.session.is_lossy, "answer {answered} came in place of {round}")
                }
                None => {
                    ensure!(!self.session.control.has_news()?, "the other side has gone");
                    return Ok(false);
                }
            }
        }
    }

    fn answer(&mut self, count: u64) -> Result<()> {
        loop {
            match self.receive()? {
                Some(round) => {
                    self.send(round)?;
                    if round + 1 == count {
                        return Ok(());
                    }
                }
                None if self.session.control.has_news()? => return Ok(()),
                None => {}
            }
        }
    }

    #[inline]
    fn send(&mut self, round: u64) -> Result<()> {
        let mut buffer = self.reclaim_outgoing()?;
        if self.session.check {
            pattern::fill(&mut buffer, round);
        }
        if self.injects {
            self.session
                .endpoint
                .inject(self.session.route.message(Message::borrowed(&buffer)).data(round))?;
            self.outgoing = Some(buffer);
        } else {
            self.session
                .endpoint
                .send(self.session.route.message(Message::new(buffer)).data(round))?;
        }
        Ok(())
    }

    #[inline]
    fn reclaim_outgoing(&mut self) -> Result<Buffer> {
        loop {
            if let Some(buffer) = self.outgoing.take() {
                return Ok(buffer);
            }
            self.collect()?;
        }
    }

    /// The round of the next message, or `None` if no datagram came.
    #[inline]
    fn receive(&mut self) -> Result<Option<u64>> {
        if let Some(buffer) = self.incoming.take() {
            self.session.endpoint.recv(self.session.route.receive(buffer))?;
        }
        loop {
            match self.collect()? {
                Collected::Nothing => return Ok(None),
                Collected::Message(round) => return Ok(Some(round)),
                Collected::Other => {}
            }
        }
    }

    #[inline]
    fn collect(&mut self) -> Result<Collected> {
        if !self.session.wait(&mut self.entries)? {
            return Ok(Collected::Nothing);
        }
        let mut collected = Collected::Other;
        for entry in &mut self.entries {
            entry.error().cloned().map_or(Ok(()), Err)?;
            if entry.kind() == CompletionKind::Send {
                self.outgoing = entry.take_buffer();
                continue;
            }
            let round = entry.data().context("a message lost its remote CQ data")?;
            if self.session.check {
                pattern::verify(entry.bytes(), self.size, round)?;
            }
            (self.incoming, collected) = (entry.take_buffer(), Collected::Message(round));
        }
        self.entries.clear();
        Ok(collected)
    }
}

enum Collected {
    Nothing,
    Message(u64),
    Other,
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use clap::Parser;

    use super::super::control::Control;
    use super::*;

    fn session(role: Role, stream: TcpStream) -> Session {
        let crate::Command::Pingpong(args) =
            Parser::parse_from(["", "pingpong", "-p", "shm", "-e", "dgram", "-c"])
        else {
            unreachable!()
        };
        let candidate = args.selection.best(Some(args.endpoint_type)).unwrap();
        Session::open(&args, &candidate, Control::new(role, stream).unwrap()).unwrap()
    }

    #[test]
    fn a_lost_datagram_is_counted_and_the_run_goes_on() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let server = std::thread::spawn(move || {
            let mut server = session(Role::Server, listener.accept().unwrap().0);
            // This receive swallows the first datagram without a trace.
            server.endpoint.recv(server.route.receive(Buffer::zeroed(8)).silent()).unwrap();
            run(&mut server, 8, 5).and_then(|_| server.tidy()).unwrap();
        });
        let mut client = session(Role::Client, stream);
        let lap = run(&mut client, 8, 5).unwrap();
        client.tidy().unwrap();
        server.join().unwrap();
        assert!((1..5).contains(&lap.lost), "{} were lost", lap.lost);
    }
}
