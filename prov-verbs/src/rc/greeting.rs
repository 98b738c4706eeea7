//! What the two sides tell each other through the connection manager.

use selvedge_engine::cause::other_version;
use selvedge_engine::{Cause, CauseKind};

use super::beacon::Place;
use crate::fabric::REFUSED;

/// Leads all private data. Its last byte is the version's digit.
const GREETING: [u8; 4] = *b"slv3";
const FOREIGN: Cause =
    Cause::fixed(CauseKind::Incompatible, "it does not speak the verbs provider's protocol");
const FULL: Cause = Cause::fixed(
    CauseKind::Rejected,
    "it can take no more peers; its locked memory may be used up",
);

/// The private data of a refusal. It lets a peer of another version name the mismatch.
pub(super) const REFUSAL: &[u8] = &GREETING;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    /// The frames that its sender may have unread.
    pub window: u8,
    /// Its sender's depth of RDMA reads.
    pub reads: u8,
    /// Zeroes, except on iWARP.
    pub beacon: Place,
}

impl Greeting {
    pub fn to_bytes(self) -> Vec<u8> {
        [
            &GREETING[..],
            &[self.window, self.reads],
            &self.beacon.address.to_le_bytes(),
            &self.beacon.key.to_le_bytes(),
        ]
        .concat()
    }

    pub fn read(data: &[u8]) -> Result<Self, Cause> {
        let whole = || {
            let (&[window @ 1..=u8::MAX, reads], rest) =
                data.strip_prefix(&GREETING)?.split_first_chunk()?
            else {
                return None;
            };
            let (address, rest) = rest.split_first_chunk()?;
            Some(Self {
                window,
                reads,
                beacon: Place {
                    address: u64::from_le_bytes(*address),
                    key: u32::from_le_bytes(*rest.first_chunk()?),
                },
            })
        };
        whole().ok_or_else(|| mismatch(data).unwrap_or(FOREIGN))
    }
}

fn mismatch(data: &[u8]) -> Option<Cause> {
    let [name @ .., ours] = GREETING;
    let theirs = data.strip_prefix(&name)?.first().filter(|digit| **digit != ours)?;
    Some(other_version("verbs", theirs.checked_sub(b'0')?, ours - b'0'))
}

/// Why a listener refused, given the private data that came with that.
pub(super) fn read_refusal(data: &[u8]) -> Cause {
    if data.starts_with(REFUSAL) { FULL } else { mismatch(data).unwrap_or(REFUSED) }
}

#[test]
fn only_a_whole_greeting_with_a_window_is_taken() {
    // The connection manager pads private data with zeroes.
    let valid = [
        Greeting { window: 8, reads: 16, beacon: Place { address: 4096, key: 7 } }.to_bytes(),
        vec![0; 2],
    ]
    .concat();
    for (at, byte) in (0..valid.len()).flat_map(|at| (0..=u8::MAX).map(move |byte| (at, byte))) {
        let mut data = valid.clone();
        data[at] = byte;
        for len in 0..=data.len() {
            let is_valid = len >= 18 && data.starts_with(&GREETING) && data[4] > 0;
            let read =
                Greeting::read(&data[..len]).map(Greeting::to_bytes).map_err(|cause| cause.kind());
            let whole = data[..18].to_vec();
            assert_eq!(read, is_valid.then_some(whole).ok_or(CauseKind::Incompatible));
        }
    }
}

#[test]
fn a_refusal_tells_a_full_listener_from_another_version_and_from_none() {
    let kinds = [REFUSAL, b"slv9\0", &[0; 8]].map(|data| read_refusal(data).kind());
    assert_eq!(kinds, [CauseKind::Rejected, CauseKind::Incompatible, CauseKind::Absent]);
}
