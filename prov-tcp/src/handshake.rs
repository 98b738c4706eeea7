//! What a connection says before its first frame. It does no I/O.
//!
//! Both sides greet at once, each with a fresh challenge. The dialer starts a Noise handshake over both
//! greetings, and only then does the acceptor give its verdict and its own proof, so a stranger
//! that dials learns nothing to guess the key from. With no key, each proof is one byte that says nothing.

use selvedge_core::Result;
use selvedge_core::provider::random_u64;
use selvedge_engine::cause::{ABSENT, cut_off, local, other_version};
use selvedge_engine::{Cause, CauseKind};

use crate::key::{Key, Offer, PROOF_LEN, Session};
use crate::path::{VIEW_LEN, View};
use crate::records::Records;

/// Every version starts with these and its number, so that a mismatch can be named.
const MAGIC: &[u8] = b"selvedge";
pub(crate) const VERSION: u8 = 3;
/// Then come whether a key is set, the challenge, and a view of the path.
const VIEW_AT: usize = MAGIC.len() + 2 + 16;
const GREETING_LEN: usize = VIEW_AT + VIEW_LEN + 2;

const NO_PROOF: u8 = 0;
const ADMITTED: u8 = 0;
const WRONG_KEY: u8 = 1;
/// The acceptor can wait no longer. A dialer that was only busy starts again.
pub(crate) const TOO_SLOW: u8 = 2;

pub(crate) fn denied(text: &'static str) -> Cause {
    Cause::fixed(CauseKind::Denied, text)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Dialer,
    Acceptor,
}

pub(crate) enum Progress {
    Waiting,
    Done,
    StartAgain,
}

pub(crate) struct Handshake {
    role: Role,
    key: Option<Key>,
    offer: Option<Offer>,
    session: Option<Session>,
    greeting: Vec<u8>,
    heard: Vec<u8>,
    has_proved: bool,
}

impl Handshake {
    /// Appends the greeting to `say`.
    pub fn start(role: Role, key: Option<&Key>, view: View, say: &mut Vec<u8>) -> Result<Self> {
        let challenge = [random_u64()?, random_u64()?].map(u64::to_le_bytes);
        let greeting = [
            MAGIC,
            &[VERSION, key.is_some().into()],
            challenge.as_flattened(),
            &view.ends,
            &view.port.to_le_bytes(),
        ]
        .concat();
        say.extend(&greeting);
        Ok(Self {
            role,
            key: key.cloned(),
            offer: None,
            session: None,
            greeting,
            heard: Vec::new(),
            has_proved: false,
        })
    }

    /// Whether the greeting that this side has heard is the one that `other` said.
    pub fn has_heard(&self, other: &Self) -> bool {
        self.heard.starts_with(&other.greeting)
    }

    /// What the peer's greeting says of the path.
    pub fn their_view(&self) -> Option<View> {
        let (ends, rest) = self.heard.get(VIEW_AT..)?.split_first_chunk()?;
        Some(View { ends: *ends, port: u16::from_le_bytes(*rest.first_chunk()?) })
    }

    /// The most bytes that it takes now. Those after them are frames.
    pub fn wanted(&self) -> usize {
        let proof_len = if self.key.is_some() { PROOF_LEN } else { 1 };
        GREETING_LEN + usize::from(self.role == Role::Dialer) + proof_len - self.heard.len()
    }

    /// Takes the peer's bytes, and appends any reply to `say`.
    pub fn hear(&mut self, bytes: &[u8], say: &mut Vec<u8>) -> Result<Progress, Cause> {
        self.heard.extend(bytes);
        self.check_greeting()?;
        let Some((theirs, rest)) = self.heard.split_at_checked(GREETING_LEN) else {
            return Ok(Progress::Waiting);
        };
        // A dial to a free port of this host can be given that very port, and meet itself.
        if theirs == self.greeting {
            return Err(ABSENT);
        }
        let greetings = match self.role {
            Role::Dialer => [&self.greeting, theirs].concat(),
            Role::Acceptor => [theirs, &self.greeting].concat(),
        };
        if self.role == Role::Dialer && !std::mem::replace(&mut self.has_proved, true) {
            match &self.key {
                Some(key) => {
                    let (offer, proof) = key.offer(&greetings).map_err(local)?;
                    self.offer = Some(offer);
                    say.extend(proof);
                }
                None => say.push(NO_PROOF),
            }
        }
        match (self.role, rest, &self.key) {
            (Role::Dialer, [TOO_SLOW, ..], _) => return Ok(Progress::StartAgain),
            (Role::Dialer, [WRONG_KEY, ..], _) => return Err(denied("it holds a different key")),
            _ if self.wanted() > 0 => return Ok(Progress::Waiting),
            (Role::Dialer, [ADMITTED, NO_PROOF], None) => {}
            (Role::Acceptor, [NO_PROOF], None) => say.extend([ADMITTED, NO_PROOF]),
            (_, _, None) => return Err(cut_off("a damaged handshake")),
            (Role::Dialer, rest, Some(_)) => {
                let answered =
                    self.offer.take_if(|offer| rest[0] == ADMITTED && offer.hear(&rest[1..]));
                let session = answered.and_then(Offer::into_session);
                self.session =
                    Some(session.ok_or(denied("it could not prove that it holds the key"))?);
            }
            (Role::Acceptor, offer, Some(key)) => {
                let Some((session, proof)) = key.answer(&greetings, offer) else {
                    say.push(WRONG_KEY);
                    return Err(denied("it holds a different key"));
                };
                say.push(ADMITTED);
                say.extend(proof);
                self.session = Some(session);
            }
        }
        Ok(Progress::Done)
    }

    /// With a key, the streams in and out of a handshake that is done.
    pub fn records(&self) -> [Option<Records>; 2] {
        [(); 2].map(|()| self.session.clone().map(Records::new))
    }

    /// Checks as much of the greeting as has come, so that a stranger is turned away at once.
    fn check_greeting(&self) -> Result<(), Cause> {
        let has_key = self.greeting[MAGIC.len() + 1];
        match self.heard.strip_prefix(MAGIC) {
            None if MAGIC.starts_with(&self.heard) => Ok(()),
            None => Err(Cause::fixed(CauseKind::Incompatible, "it is not a selvedge endpoint")),
            Some([version, ..]) if *version != VERSION => {
                Err(other_version("tcp", *version, VERSION))
            }
            Some([_, 0, ..]) if has_key != 0 => Err(denied("it has no key, and this side has one")),
            Some([_, 1..=u8::MAX, ..]) if has_key == 0 => {
                Err(denied("it asks for a key; set SELVEDGE_TCP_KEY"))
            }
            Some(_) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// All that the two sides say.
    const SAID: usize = 2 * (GREETING_LEN + PROOF_LEN) + 1;

    /// Passes bytes in pieces of the lengths in `cuts`, each through `tamper` with its number.
    /// Returns which sides finish.
    fn converse(has_key: bool, cuts: &[usize], tamper: impl Fn(usize, u8) -> u8) -> [bool; 2] {
        let (key, mut said) = (has_key.then(|| Key::new(b"key")), [Vec::new(), Vec::new()]);
        let mut sides = [Role::Dialer, Role::Acceptor].map(|role| {
            Some(
                Handshake::start(role, key.as_ref(), View::default(), &mut said[role as usize])
                    .unwrap(),
            )
        });
        let (mut done, mut numbers) = ([false; 2], 0..);
        for (side, cut) in [0, 1].repeat(SAID).into_iter().zip(cuts.iter().cycle()) {
            let Some(handshake) = &mut sides[side] else { continue };
            let len = handshake.wanted().min(said[1 - side].len()).min(*cut);
            let piece = said[1 - side].drain(..len).zip(&mut numbers);
            let piece: Vec<_> = piece.map(|(byte, number)| tamper(number, byte)).collect();
            match handshake.hear(&piece, &mut said[side]) {
                Ok(Progress::Waiting) => assert!(handshake.wanted() > 0, "it waits for nothing"),
                ended => (done[side], sides[side]) = (matches!(ended, Ok(Progress::Done)), None),
            }
        }
        done
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_handshake_ends_in_any_pieces_but_with_a_key_not_with_any_byte_changed(
            (has_key, cuts) in (any::<bool>(), prop::collection::vec(1..70usize, 1..8)),
            (place, change) in (0..SAID, 1..=u8::MAX),
            noise in prop::collection::vec(any::<u8>(), SAID),
        ) {
            prop_assert_eq!(converse(has_key, &cuts, |_, byte| byte), [true; 2]);
            let changed = |number, byte| if number == place { byte ^ change } else { byte };
            let garbled = |number: usize, byte| if number > place { noise[number] } else { changed(number, byte) };
            // The dialer is the last to finish, and can only if the acceptor has.
            let is_fooled = converse(has_key, &cuts, changed)[0] || converse(has_key, &cuts, garbled)[0];
            prop_assert!(!(has_key && is_fooled));
        }
    }
}
