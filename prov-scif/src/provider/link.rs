//! One connection, its greeting and its notes.
//!
//! The connector greets first. The acceptor answers once it has mapped the connector's window, so
//! by the time a frame can be sent, its reader needs nothing more from the sender.

use std::mem;

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use selvedge_engine::cause::{ENDED, local};
use selvedge_engine::ring::Channel;
use selvedge_engine::{Cause, CauseKind, PortId};

use super::bulk::{BulkReceiver, BulkSender};
use super::dial::Dial;
use super::loans::{Loans, RegionWindow};
use super::note::Note;
use crate::{Connection, Error, Pages, Protection, Token, Window};

/// Reads of one peer's notes before the others get their turn.
const BURST: usize = 8;
/// A peer that leaves so many bytes of notes unread is told of no more regions.
const MOST_UNSENT: usize = 64 << 10;

pub(super) enum Link {
    Dialing(Dial),
    Connected(Box<Line>),
    /// It has no connection: its connect failed, or one is being put here.
    Vacant,
}

enum Phase {
    /// The engine does not know the link yet.
    Arriving(PortId),
    /// This side has greeted, with these pages.
    Greeted(Pages),
    Up,
}

/// What a note calls for outside its link.
pub(super) enum News {
    /// With the port that it came to, if this side is the acceptor.
    Opened(Box<Channel>, Option<PortId>),
    BulkRoom,
}

pub(super) struct Line {
    pub connection: Connection,
    phase: Phase,
    inbox: Vec<u8>,
    /// Notes that the stream had no room for.
    outbox: Vec<u8>,
    pub inlet: Option<BulkReceiver>,
    pub outlet: Option<BulkSender>,
    has_asked_for_bulk: bool,
    /// The peer's window, which its mapping keeps alive.
    far: Option<crate::PeerPages>,
    loans: Loans,
    /// By key. One that has been asked for has no window until the peer answers.
    pub peer_regions: FxHashMap<u64, Option<RegionWindow>>,
}

impl Drop for Line {
    fn drop(&mut self) {
        self.loans.recall_from(self.connection.identities.own);
    }
}

/// Why a connect failed.
pub(super) fn unreached(error: &Error) -> Cause {
    let kind =
        if error.is(Errno::CONNREFUSED) { CauseKind::Absent } else { CauseKind::Unreachable };
    Cause::new(kind, error.reason())
}

pub(super) fn cause(error: Error) -> Cause {
    if error.is_disconnected() { ENDED } else { local(error) }
}

impl Line {
    fn new(connection: Connection, loans: &Loans, phase: Phase) -> Box<Self> {
        Box::new(Self {
            connection,
            phase,
            inbox: Vec::new(),
            outbox: Vec::new(),
            inlet: None,
            outlet: None,
            has_asked_for_bulk: false,
            far: None,
            loans: loans.clone(),
            peer_regions: FxHashMap::default(),
        })
    }

    pub fn accepted(connection: Connection, port: PortId, loans: &Loans) -> Box<Self> {
        Self::new(connection, loans, Phase::Arriving(port))
    }

    pub fn dialed(connection: Connection, loans: &Loans) -> Result<Box<Self>, Cause> {
        let mut line = Self::new(connection, loans, Phase::Up);
        line.phase = Phase::Greeted(line.greet()?);
        Ok(line)
    }

    pub fn is_up(&self) -> bool {
        matches!(self.phase, Phase::Up)
    }

    pub fn arriving_at(&self) -> Option<PortId> {
        if let Phase::Arriving(port) = self.phase { Some(port) } else { None }
    }

    /// Regions can do without their windows, so those go when the limit on locked memory is met.
    fn register(&self, len: usize, protection: Protection) -> Result<Window, Cause> {
        match self.connection.register(len, protection) {
            Err(error)
                if (error.is(Errno::NOMEM) || error.is(Errno::AGAIN))
                    && self.loans.recall_all() =>
            {
                self.register(len, protection)
            }
            outcome => outcome.map_err(cause),
        }
    }

    fn greet(&mut self) -> Result<Pages, Cause> {
        let window = self.register(Channel::END_SIZE, Protection::all())?;
        self.tell(Note::Greeting(window.token()));
        Ok(window.into_pages())
    }

    /// Returns whether some of the note is left for [`send_notes`](Self::send_notes).
    pub fn tell(&mut self, note: Note) -> bool {
        // Any other note wakes the peer as well as a bell does.
        if note != Note::Bell || self.outbox.is_empty() {
            note.append_to(&mut self.outbox);
        }
        self.send_notes()
    }

    /// Returns whether any are left.
    pub fn send_notes(&mut self) -> bool {
        // A dead connection is found by reading it.
        let sent = self.connection.try_send(&self.outbox).unwrap_or(self.outbox.len());
        self.outbox.drain(..sent);
        self.has_unsent_notes()
    }

    pub fn has_unsent_notes(&self) -> bool {
        !self.outbox.is_empty()
    }

    /// Whether a large frame can go now. If not, [`News::BulkRoom`] follows.
    pub fn has_bulk_room(&mut self) -> bool {
        if !mem::replace(&mut self.has_asked_for_bulk, true) {
            self.tell(Note::WantBulk);
        }
        self.outlet.as_ref().is_some_and(BulkSender::has_slot)
    }

    /// Acts on notes, and returns whether more may wait. The error says why the link is over.
    pub fn read_notes(&mut self, mut report: impl FnMut(News)) -> Result<bool, Cause> {
        let mut room = [0; 4096];
        for _ in 0..BURST {
            let count = self.connection.try_recv(&mut room).map_err(cause)?;
            if count == 0 {
                return Ok(false);
            }
            self.inbox.extend(&room[..count]);
            while let Some((note, len)) = Note::read(&self.inbox).inspect_err(|_| self.refuse())? {
                self.inbox.drain(..len);
                self.obey(note)?.into_iter().for_each(&mut report);
            }
        }
        Ok(true)
    }

    fn refuse(&mut self) {
        if self.arriving_at().is_some() {
            Note::append_refusal_to(&mut self.outbox);
            self.send_notes();
        }
    }

    fn obey(&mut self, note: Note) -> Result<Option<News>, Cause> {
        match (note, &self.phase, &mut self.outlet) {
            (Note::Greeting(token), Phase::Arriving(_) | Phase::Greeted(_), _) => {
                self.open(token).map(Some)
            }
            (Note::Bell, Phase::Up, _) => Ok(None),
            (Note::WantBulk, Phase::Up, _) if self.inlet.is_none() => {
                let window = self.register(BulkReceiver::SIZE, Protection::WRITE)?;
                self.tell(Note::Bulk(window.token()));
                self.inlet = Some(BulkReceiver(window.into_pages()));
                Ok(None)
            }
            (Note::WantRegion { key }, Phase::Up, _) => {
                if self.outbox.len() < MOST_UNSENT
                    && let Some(place) = self.loans.lend(key, &self.connection)
                {
                    self.tell(Note::Region { key, place });
                }
                Ok(None)
            }
            (Note::Region { key, place }, Phase::Up, _) => {
                self.peer_regions.entry(key).and_modify(|known| *known = Some(place));
                Ok(None)
            }
            (Note::Bulk(token), Phase::Up, outlet @ None) => {
                *outlet = Some(BulkSender::new(token));
                Ok(Some(News::BulkRoom))
            }
            (Note::Freed, _, Some(outlet)) => match outlet.free_slot() {
                true => Ok(Some(News::BulkRoom)),
                false => Err(OUT_OF_TURN.into()),
            },
            _ => Err(OUT_OF_TURN.into()),
        }
    }

    fn open(&mut self, token: Token) -> Result<News, Cause> {
        let (far, port) = (
            self.connection.map(token.at(0), Channel::END_SIZE).map_err(cause)?,
            self.arriving_at(),
        );
        let near = match &self.phase {
            Phase::Greeted(near) => near.0.clone(),
            _ => self.greet()?.0,
        };
        let channel = Channel::between(near, far.0.clone()).map_err(|error| error.to_string())?;
        (self.phase, self.far) = (Phase::Up, Some(far));
        Ok(News::Opened(Box::new(channel), port))
    }
}

const OUT_OF_TURN: &str = "it was cut off, having sent a note out of turn";

impl Link {
    pub fn line(&mut self) -> Option<&mut Line> {
        if let Self::Connected(line) = self { Some(line) } else { None }
    }
}
