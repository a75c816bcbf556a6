//! Listeners whose connections have passed their handshake.

use std::io;
use std::time::Duration;

use axum::serve::Listener;
use futures_util::future::select_all;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::{Acceptor, Stream};

/// How long a handshake may take.
const PATIENCE: Duration = Duration::from_secs(10);

/// Handshakes run side by side, so that a silent peer holds up nobody.
pub struct TlsListener {
    listeners: Vec<TcpListener>,
    tls: Option<Acceptor>,
    handshakes: JoinSet<Option<Stream>>,
}

impl TlsListener {
    /// There has to be a listener. With `tls`, nothing else comes in.
    pub fn new(listeners: Vec<TcpListener>, tls: Option<Acceptor>) -> Self {
        Self { listeners, tls, handshakes: JoinSet::new() }
    }

    /// The next connection. None is lost if this is dropped.
    pub async fn next(&mut self) -> Stream {
        loop {
            let accepts = self.listeners.iter_mut().map(|one| Box::pin(Listener::accept(one)));
            let (socket, peer) = tokio::select! {
                (accepted, ..) = select_all(accepts) => accepted,
                Some(ended) = self.handshakes.join_next() => match ended {
                    Ok(Some(passed)) => return passed,
                    _ => continue,
                },
            };
            let _ = socket.set_nodelay(true);
            let Some(tls) = self.tls.clone() else { return socket.into() };
            self.handshakes.spawn(async move {
                let shaken = tokio::time::timeout(PATIENCE, tls.accept(socket)).await.ok()?;
                // Anybody can cause this, so it must not fill a log.
                let note = |error: &io::Error| tracing::debug!("turned {peer} away: {error}");
                shaken.inspect_err(note).ok()
            });
        }
    }
}
