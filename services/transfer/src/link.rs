//! Frames on a TCP connection.

use std::io::ErrorKind;
use std::time::Duration;

use prost::Message;
use tandem_proto::internal::KvFrame;
use tandem_proto::internal::kv_frame::Frame;
use tandem_security::{Membership, Stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::ToSocketAddrs;
use tokio::time::timeout;

use crate::TransferError;

/// Opens every connection. The last byte is the protocol's version.
pub(crate) const PREAMBLE: [u8; 5] = *b"TDKV\x05";

/// How long a peer may take over something that needs no computing and no free blocks.
pub(crate) const PATIENCE: Duration = Duration::from_secs(15);

const MAX_FRAME_BYTES: usize = 4096;

/// Whether a connection that starts with this byte is a transfer. One port serves these and gRPC.
pub fn is_transfer(first_byte: u8) -> bool {
    first_byte == PREAMBLE[0]
}

pub(crate) fn violation(what: &str) -> TransferError {
    TransferError::Protocol(what.into())
}

/// A peer's text, fit for one line of a log.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(300).collect()
}

pub(crate) struct Link(pub Stream);

impl Link {
    pub fn new(stream: Stream) -> Result<Self, TransferError> {
        stream.socket().set_nodelay(true)?;
        // A wait for blocks or for a layer has no deadline, so the kernel watches for a lost peer.
        let probes =
            socket2::TcpKeepalive::new().with_time(PATIENCE / 3).with_interval(PATIENCE / 15);
        socket2::SockRef::from(stream.socket()).set_tcp_keepalive(&probes)?;
        Ok(Self(stream))
    }

    /// Connects, and says which protocol follows.
    pub async fn connect(
        membership: Option<&Membership>,
        address: impl ToSocketAddrs,
    ) -> Result<Self, TransferError> {
        let stream = tandem_security::connect(address, membership);
        let mut link = Self::new(timeout(PATIENCE / 3, stream).await??)?;
        link.write(&PREAMBLE).await.map(|()| link)
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), TransferError> {
        timeout(PATIENCE, self.0.write_all(bytes)).await??;
        Ok(timeout(PATIENCE, self.0.flush()).await??)
    }

    pub async fn read(&mut self, bytes: &mut [u8]) -> Result<(), TransferError> {
        timeout(PATIENCE, self.0.read_exact(bytes)).await??;
        Ok(())
    }

    pub async fn send(&mut self, frame: Frame) -> Result<(), TransferError> {
        let body = KvFrame { frame: Some(frame) }.encode_to_vec();
        self.write(&[&(body.len() as u32).to_le_bytes(), &body[..]].concat()).await
    }

    /// Waits for the next frame for as long as the connection lives.
    pub async fn receive(&mut self) -> Result<Frame, TransferError> {
        let len = self.0.read_u32_le().await? as usize;
        if len > MAX_FRAME_BYTES {
            return Err(violation("an oversized frame"));
        }
        let mut body = vec![0; len];
        self.read(&mut body).await?;
        match KvFrame::decode(&body[..]).ok().and_then(|decoded| decoded.frame) {
            Some(Frame::Refusal(reason)) => Err(TransferError::Refused(printable(&reason))),
            Some(frame) => Ok(frame),
            None => Err(violation("an unreadable frame")),
        }
    }

    /// Tells the peer why the transfer ends here, if it is still there to hear it.
    pub async fn refuse(&mut self, reason: String) {
        let _ = self.send(Frame::Refusal(reason)).await;
        let _ = self.0.shutdown().await;
        // Closing with bytes unread would reset the connection, and could lose the reason.
        let mut unread = (&mut self.0).take(1 << 20);
        let _ = timeout(PATIENCE / 15, tokio::io::copy(&mut unread, &mut tokio::io::sink())).await;
    }

    /// As `interrupted`, with the peer's reason if it gives one. If this is dropped, the link is
    /// still whole unless the peer had begun to speak.
    pub async fn last_word(&mut self) -> TransferError {
        match self.interrupted().await {
            spoke @ TransferError::Protocol(_) => self.receive().await.err().unwrap_or(spoke),
            error => error,
        }
    }

    /// Completes when the peer hangs up or speaks, at a time when it should do neither.
    pub async fn interrupted(&mut self) -> TransferError {
        match self.0.peek().await {
            Ok(None) => std::io::Error::from(ErrorKind::UnexpectedEof).into(),
            Ok(Some(_)) => violation("a frame out of turn"),
            Err(error) => error.into(),
        }
    }
}
