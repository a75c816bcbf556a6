//! What a gRPC client needs to lose nothing when a server closes its connection in good order.
//!
//! Such a server finishes the calls that it has taken, names the last of them in a GOAWAY frame, and
//! closes its socket. gRPC's own libraries then send the other calls again; tonic does not.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Instant, sleep};
use tonic::Status;

/// How long a call is sent again for.
const RESEND_LIMIT: Duration = Duration::from_secs(10);

/// A socket that discards what is written after its peer has closed it.
///
/// h2 gives a connection up at the first failed write, and drops what it has yet to read: the ends of
/// answers, and the GOAWAY frame. With this wrapper it reads on, and learns of the close from the read.
pub(crate) struct ReadUntilClosed<T>(pub T);

fn discard_if_closed<T>(written: Poll<io::Result<T>>, discarded: T) -> Poll<io::Result<T>> {
    use ErrorKind::{BrokenPipe, ConnectionReset};
    written.map(|outcome| match outcome {
        Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => Ok(discarded),
        other => other,
    })
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadUntilClosed<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadUntilClosed<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        discard_if_closed(Pin::new(&mut self.0).poll_write(context, bytes), bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let bytes = slices.iter().map(|slice| slice.len()).sum();
        discard_if_closed(Pin::new(&mut self.0).poll_write_vectored(context, slices), bytes)
    }

    fn is_write_vectored(&self) -> bool {
        self.0.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        discard_if_closed(Pin::new(&mut self.0).poll_flush(context), ())
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

/// Whether a call never left the client, or came after the last that a GOAWAY frame names.
fn was_not_taken(status: &Status) -> bool {
    let is_graceful = |error: &h2::Error| {
        error.is_go_away() && error.is_remote() && error.reason() == Some(h2::Reason::NO_ERROR)
    };
    std::iter::successors(std::error::Error::source(status), |error| error.source()).any(|error| {
        error.downcast_ref().is_some_and(hyper::Error::is_canceled)
            || error.downcast_ref().is_some_and(is_graceful)
    })
}

/// Makes a call, and makes it again while it meets closing connections and so reaches no server.
pub async fn resend_until_taken<T, F>(mut call: impl FnMut() -> F) -> Result<T, Status>
where
    F: Future<Output = Result<T, Status>>,
{
    let deadline = Instant::now() + RESEND_LIMIT;
    let mut pause = Duration::ZERO;
    loop {
        match call().await {
            Err(status) if was_not_taken(&status) && Instant::now() < deadline => {}
            outcome => return outcome,
        }
        sleep(pause).await;
        pause += Duration::from_millis(1);
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixStream;

    use super::*;

    #[tokio::test]
    async fn what_a_peer_sent_before_it_closed_is_read_after_a_write_that_came_too_late() {
        let (mut client, mut server) = UnixStream::pair().unwrap();
        server.write_all(b"GOAWAY").await.unwrap();
        drop(server);
        assert_eq!(client.write(b"late").await.unwrap_err().kind(), ErrorKind::BrokenPipe);

        let mut client = ReadUntilClosed(client);
        client.write_all(b"late").await.unwrap();
        assert_eq!(client.write_vectored(&[IoSlice::new(b"late"); 2]).await.unwrap(), 8);
        let mut received = String::new();
        client.read_to_string(&mut received).await.unwrap();
        assert_eq!(received, "GOAWAY");
    }
}
