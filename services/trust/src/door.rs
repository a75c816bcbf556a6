//! A listener whose connections have passed their handshake.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use axum::extract::connect_info::Connected;
use axum::serve::{IncomingStream, Listener};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::{Acceptor, Stream};

/// How long a handshake may take.
const PATIENCE: Duration = Duration::from_secs(10);

/// Handshakes run side by side, so that a silent peer holds up nobody.
pub struct Door {
    listener: TcpListener,
    tls: Option<Acceptor>,
    handshakes: JoinSet<Option<(Stream, SocketAddr)>>,
}

impl Door {
    /// With `tls`, nothing else comes in.
    pub fn new(listener: TcpListener, tls: Option<Acceptor>) -> Self {
        Self { listener, tls, handshakes: JoinSet::new() }
    }

    /// The next connection. None is lost if this is dropped.
    pub async fn next(&mut self) -> Stream {
        self.accept().await.0
    }
}

impl Listener for Door {
    type Io = Stream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Stream, SocketAddr) {
        loop {
            let (socket, peer) = tokio::select! {
                accepted = Listener::accept(&mut self.listener) => accepted,
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some(passed)) => return passed,
                    _ => continue,
                },
            };
            let _ = socket.set_nodelay(true);
            let Some(tls) = self.tls.clone() else { return (socket.into(), peer) };
            self.handshakes.spawn(async move {
                let shaken = tokio::time::timeout(PATIENCE, tls.accept(socket)).await.ok()?;
                // Anybody can cause this, so it must not fill a log.
                let note = |error: &io::Error| tracing::debug!("turned {peer} away: {error}");
                Some((shaken.inspect_err(note).ok()?, peer))
            });
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}

/// What a route learns of its connection.
#[derive(Clone, Copy)]
pub struct Visitor {
    /// Whether the peer has shown a certificate of the cluster.
    pub is_member: bool,
}

impl Connected<IncomingStream<'_, Door>> for Visitor {
    fn connect_info(stream: IncomingStream<'_, Door>) -> Self {
        Self { is_member: stream.io().is_member }
    }
}
