//! A link's first frame.

use selvedge_core::provider::Span;
use selvedge_core::{Address, EndpointType};

use crate::wire::{Frame, FrameHeader, Incarnation, MAX_PRIVATE_DATA, SessionId, VERSION};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub endpoint_type: EndpointType,
    pub lane: u16,
    pub incarnation: Incarnation,
    /// The only holder of the acceptor's address that will do, unless it is the default.
    pub wanted: Incarnation,
    pub session: SessionId,
    pub awaits_answer: bool,
    /// The dialer's.
    pub address: Address,
    /// From a connectionless endpoint, its [alias](Self::alias).
    pub private_data: Vec<u8>,
}

impl Greeting {
    /// The frame and its body.
    pub fn to_frame(&self) -> (Frame, Vec<u8>) {
        let Self { endpoint_type, lane, incarnation, wanted, session, awaits_answer, .. } = *self;
        let address = self.address.as_str().as_bytes();
        let address_len = address.len() as u16;
        let hello = Frame::Hello {
            version: VERSION,
            endpoint_type,
            lane,
            address_len,
            incarnation,
            wanted,
            session,
            awaits_answer,
        };
        (hello, [address, &self.private_data].concat())
    }

    /// The dialer's own address, if it gave another that the acceptor is sure to understand.
    pub fn alias(&self) -> Option<Address> {
        str::from_utf8(&self.private_data).ok()?.parse().ok()
    }

    /// The error is what to tell the dialer.
    pub fn parse(header: FrameHeader, payload: Span<'_>) -> Result<Self, String> {
        if let Some(version) = Frame::greeting_version(header).filter(|theirs| *theirs != VERSION) {
            return Err(format!("it speaks protocol version {VERSION}, not {version}"));
        }
        Self::decode(header, payload).ok_or_else(|| "the greeting was malformed".to_owned())
    }

    fn decode(header: FrameHeader, payload: Span<'_>) -> Option<Self> {
        let (
            Frame::Hello {
                endpoint_type,
                lane,
                address_len,
                incarnation,
                wanted,
                session,
                awaits_answer,
                ..
            },
            _,
            body,
        ) = Frame::decode(header, payload)?
        else {
            return None;
        };
        let body = body.to_vec();
        let (address, private_data) = body.split_at_checked(address_len.into())?;
        let (address, private_data) =
            (str::from_utf8(address).ok()?.parse().ok()?, private_data.to_vec());
        Some(Self {
            endpoint_type,
            lane,
            incarnation,
            wanted,
            session,
            awaits_answer,
            address,
            private_data,
        })
        .filter(|greeting| greeting.private_data.len() <= MAX_PRIVATE_DATA)
    }
}

#[test]
fn a_greeting_survives_the_wire_and_another_version_is_named() {
    let greeting = Greeting {
        endpoint_type: EndpointType::Msg,
        lane: 3,
        incarnation: Incarnation(9),
        wanted: Incarnation(8),
        session: SessionId(7),
        awaits_answer: true,
        address: "shm://a".parse().unwrap(),
        private_data: b"key".into(),
    };
    let (frame, body) = greeting.to_frame();
    let (mut header, payload) = frame
        .encode(Default::default(), Span::EMPTY, |out| (out.header, [out.prefix, &body].concat()));
    assert_eq!(Greeting::parse(header, (&payload).into()), Ok(greeting));
    assert!(Greeting::parse(header, payload[..10].into()).unwrap_err().contains("malformed"));
    header.0[1] = 77;
    assert!(Greeting::parse(header, Span::EMPTY).unwrap_err().contains("not 77"));
}
