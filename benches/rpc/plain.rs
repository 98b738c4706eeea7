//! The service on tokio's sockets, with length framing.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

use super::{MAX_LEN, Result};

type Frame = (u64, Vec<u8>);
type Reader = BufReader<Box<dyn AsyncRead + Send + Unpin>>;
type Waiting = Arc<Mutex<HashMap<u64, oneshot::Sender<Vec<u8>>>>>;

/// Starts a task that writes frames, and flushes whenever it has no more.
fn framed(
    (reader, writer): (
        impl AsyncRead + Send + Unpin + 'static,
        impl AsyncWrite + Send + Unpin + 'static,
    ),
) -> (Reader, mpsc::Sender<Frame>) {
    let (sender, mut frames) = mpsc::channel::<Frame>(64);
    tokio::spawn(async move {
        let mut writer = BufWriter::with_capacity(128 << 10, writer);
        while let Some((id, body)) = frames.recv().await {
            writer.write_u64(id).await?;
            writer.write_u32(body.len() as u32).await?;
            writer.write_all(&body).await?;
            if frames.is_empty() {
                writer.flush().await?;
            }
        }
        std::io::Result::Ok(())
    });
    (BufReader::new(Box::new(reader)), sender)
}

async fn read_frame(reader: &mut Reader) -> Result<Frame> {
    let (id, len) = (reader.read_u64().await?, reader.read_u32().await? as usize);
    if len > MAX_LEN {
        return Err("the frame is too long".into());
    }
    let mut body = vec![0; len];
    reader.read_exact(&mut body).await?;
    Ok((id, body))
}

async fn answer((mut reader, replies): (Reader, mpsc::Sender<Frame>)) {
    while let Ok(frame) = read_frame(&mut reader).await {
        let replies = replies.clone();
        tokio::spawn(async move { replies.send(frame).await.ok() });
    }
}

/// An address that starts with `@` is an abstract Unix socket.
pub async fn serve(address: &str) -> Result<()> {
    if let Some(name) = address.strip_prefix('@') {
        let listener = UnixListener::bind(format!("\0{name}"))?;
        println!("{address}");
        loop {
            tokio::spawn(answer(framed(listener.accept().await?.0.into_split())));
        }
    }
    let listener = TcpListener::bind(address).await?;
    println!("{}", listener.local_addr()?);
    loop {
        let stream = listener.accept().await?.0;
        stream.set_nodelay(true)?;
        tokio::spawn(answer(framed(stream.into_split())));
    }
}

pub struct Client {
    address: String,
    link: tokio::sync::Mutex<Option<(mpsc::Sender<Frame>, Waiting)>>,
    calls: AtomicU64,
}

impl Client {
    pub fn new(address: &str) -> Arc<Self> {
        Arc::new(Self { address: address.into(), link: None.into(), calls: 0.into() })
    }

    async fn link(self: &Arc<Self>) -> Result<(mpsc::Sender<Frame>, Waiting)> {
        let mut link = self.link.lock().await;
        if let Some(link) = &*link {
            return Ok(link.clone());
        }
        let (mut reader, sender) = match self.address.strip_prefix('@') {
            Some(name) => framed(UnixStream::connect(format!("\0{name}")).await?.into_split()),
            None => {
                let stream = TcpStream::connect(&self.address).await?;
                stream.set_nodelay(true)?;
                framed(stream.into_split())
            }
        };
        let (client, waiting) = (self.clone(), Waiting::default());
        let fresh = link.insert((sender, waiting.clone())).clone();
        tokio::spawn(async move {
            while let Ok((id, body)) = read_frame(&mut reader).await {
                waiting.lock().unwrap().remove(&id).map(|caller| caller.send(body));
            }
            *client.link.lock().await = None;
            waiting.lock().unwrap().clear();
        });
        Ok(fresh)
    }

    pub async fn call(self: &Arc<Self>, request: &[u8], limit: Duration) -> Result<Vec<u8>> {
        let id = self.calls.fetch_add(1, Ordering::Relaxed);
        let ((sender, waiting), (caller, reply)) = (self.link().await?, oneshot::channel());
        waiting.lock().unwrap().insert(id, caller);
        let exchange = async {
            sender.send((id, request.to_vec())).await?;
            Ok(reply.await?)
        };
        let outcome = tokio::time::timeout(limit, exchange).await;
        waiting.lock().unwrap().remove(&id);
        outcome?
    }
}
