//! A TCP connection, with or without TLS.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;

/// What is written may wait until it is flushed.
pub struct Stream {
    kind: Kind,
    /// Whether the peer has shown a certificate of the cluster.
    pub(crate) is_member: bool,
    /// What [`Self::read_ahead`] has taken from the socket.
    ahead: Vec<u8>,
}

enum Kind {
    Plain(TcpStream),
    Tls(Box<TlsStream<TcpStream>>),
}

trait Io: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

impl From<TcpStream> for Stream {
    fn from(socket: TcpStream) -> Self {
        Self { kind: Kind::Plain(socket), is_member: false, ahead: Vec::new() }
    }
}

impl Stream {
    pub(crate) fn tls(stream: impl Into<TlsStream<TcpStream>>, is_member: bool) -> Self {
        Self { kind: Kind::Tls(Box::new(stream.into())), is_member, ahead: Vec::new() }
    }

    /// For its addresses and options.
    pub fn socket(&self) -> &TcpStream {
        match &self.kind {
            Kind::Plain(socket) => socket,
            Kind::Tls(stream) => stream.get_ref().0,
        }
    }

    /// The socket, if it may be read and written directly.
    pub fn plain(&self) -> Option<&TcpStream> {
        matches!(self.kind, Kind::Plain(_)).then(|| self.socket())
    }

    /// Waits for the next byte and leaves it unread. `None` is the end.
    pub async fn peek(&mut self) -> io::Result<Option<u8>> {
        match &mut self.kind {
            Kind::Plain(socket) => {
                let mut byte = [0];
                Ok((socket.peek(&mut byte).await? > 0).then_some(byte[0]))
            }
            Kind::Tls(stream) => Ok(stream.fill_buf().await?.first().copied()),
        }
    }

    /// Waits until `len` bytes have come. They are still to be read, but not through [`Self::plain`].
    pub async fn read_ahead(&mut self, len: usize) -> io::Result<()> {
        let mut bytes = vec![0; len];
        self.read_exact(&mut bytes).await?;
        self.ahead = bytes;
        Ok(())
    }

    fn io(self: Pin<&mut Self>) -> Pin<&mut dyn Io> {
        Pin::new(match &mut self.get_mut().kind {
            Kind::Plain(socket) => socket as &mut dyn Io,
            Kind::Tls(stream) => stream,
        })
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            return self.io().poll_read(context, buffer);
        }
        let len = self.ahead.len().min(buffer.remaining());
        buffer.put_slice(self.ahead.drain(..len).as_slice());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.io().poll_write(context, bytes)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.io().poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.io().poll_shutdown(context)
    }
}

impl tonic::transport::server::Connected for Stream {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}
