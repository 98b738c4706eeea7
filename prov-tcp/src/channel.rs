//! Whole messages on a blocking stream, behind a link's handshake and encryption. It is for the command's control port.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use crate::handshake::{Handshake, Progress, Role};
use crate::path::View;
use crate::records::{LEAD, MAX_PLAIN, Records};
use crate::{Settings, Tcp};

const MAX_MESSAGE: usize = 1 << 20;

/// It never reads ahead, so its stream is readable whenever a message waits.
#[allow(missing_debug_implementations, reason = "it holds keys")]
pub struct Channel {
    /// For its address, its options and its readiness.
    pub stream: TcpStream,
    incoming: Option<Records>,
    outgoing: Option<Records>,
}

impl Channel {
    /// Shakes hands, with the key that `tcp` has. Past `patience`, the error is `WouldBlock`.
    pub fn open(
        tcp: &Tcp,
        mut stream: TcpStream,
        is_dialer: bool,
        patience: Duration,
    ) -> io::Result<Self> {
        let (key, mut say) = (Settings::of(tcp, None).map_err(io::Error::other)?.key, Vec::new());
        let role = if is_dialer { Role::Dialer } else { Role::Acceptor };
        let mut handshake = Handshake::start(role, key.as_ref(), View::default(), &mut say)
            .map_err(io::Error::other)?;
        let (mut progress, deadline) = (Ok(Progress::Waiting), Instant::now() + patience);
        loop {
            let said = stream.write_all(&std::mem::take(&mut say));
            match progress.map_err(|cause| io::Error::other(format!("{cause}")))? {
                Progress::Waiting => {}
                Progress::Done => break said?,
                Progress::StartAgain => {
                    return Err(io::Error::other("it is an endpoint, not the command"));
                }
            }
            let left =
                deadline.checked_duration_since(Instant::now()).ok_or(ErrorKind::WouldBlock)?;
            stream.set_read_timeout(Some(left))?;
            let mut heard = vec![0; handshake.wanted()];
            progress = match stream.read(&mut heard)? {
                0 => return Err(ErrorKind::UnexpectedEof.into()),
                count => handshake.hear(&heard[..count], &mut say),
            };
        }
        stream.set_read_timeout(None)?;
        let [incoming, outgoing] = handshake.records();
        Ok(Self { stream, incoming, outgoing })
    }

    /// A record that is not full ends a message.
    pub fn send(&mut self, message: &[u8]) -> io::Result<()> {
        let mut wire = Vec::new();
        for part in message
            .chunks(MAX_PLAIN)
            .chain(message.len().is_multiple_of(MAX_PLAIN).then_some(&[][..]))
        {
            match &mut self.outgoing {
                Some(records) => records.encrypt(part, &mut wire),
                None => wire.extend((part.len() as u16).to_le_bytes().iter().chain(part)),
            }
        }
        self.stream.write_all(&wire)
    }

    /// Takes a message of up to 1 MiB.
    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        let (mut message, mut lead) = (Vec::new(), [0; LEAD]);
        while message.len() <= MAX_MESSAGE {
            self.stream.read_exact(&mut lead)?;
            let mut part = vec![0; u16::from_le_bytes(lead).into()];
            self.stream.read_exact(&mut part)?;
            if let Some(records) = &mut self.incoming {
                let len = records.decrypt(&part.clone(), &mut part)?;
                part.truncate(len);
            }
            message.extend(&part);
            if part.len() < MAX_PLAIN {
                return Ok(message);
            }
        }
        Err(io::Error::other("its message is longer than 1 MiB"))
    }
}

#[test]
fn a_listener_that_dismisses_a_keyed_caller_gets_no_channel() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut said = Vec::new();
    Handshake::start(Role::Acceptor, Some(&crate::Key::new(b"wrong")), View::default(), &mut said)
        .unwrap();
    said.extend([crate::handshake::TOO_SLOW; 1 + crate::key::PROOF_LEN]);
    let (mut far, _) = listener.accept().unwrap();
    far.write_all(&said).unwrap();
    let refusal =
        Channel::open(&Tcp::new().key("right"), stream, true, Duration::from_secs(120)).err();
    assert!(refusal.unwrap().to_string().contains("not the command"));
}
