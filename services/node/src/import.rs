//! Receives a prefill node's or a peer's KV into the blocks that the node core grants it.

use std::sync::Arc;

use tandem_core::Input;
use tandem_security::Stream;
use tandem_transfer::{Inbound, RecvLease, TransferError};
use tokio::sync::oneshot;

use crate::shared::Shared;

/// Serves one connection from such a node. However it ends, the request goes on.
pub async fn serve(shared: Arc<Shared>, stream: Stream) {
    let mut inbound = match Inbound::accept(&shared.transfer_engine, stream).await {
        Ok(Some(inbound)) => inbound,
        Ok(None) => return,
        Err(error) => return tracing::warn!("turned a KV transfer away: {error}"),
    };
    let seq = inbound.seq();
    let Some(granted) = shared.open_import(seq, inbound.tokens()) else {
        return inbound.refuse(&TransferError::Revoked).await;
    };
    let outcome = receive(granted, &mut inbound).await;
    shared.handle(seq, Input::SenderCached(inbound.cached_tokens()));
    shared.handle(seq, Input::HandoffEnded);
    if let Err(error) = outcome {
        // A sender that hangs up is routine: its request was cancelled, or the router reports it.
        if !matches!(error, TransferError::Revoked | TransferError::Io(_)) {
            tracing::warn!("a KV transfer failed, so the rest is computed here: {error}");
        }
        inbound.refuse(&error).await;
    }
}

async fn receive(
    granted: oneshot::Receiver<Arc<RecvLease>>,
    inbound: &mut Inbound,
) -> Result<(), TransferError> {
    let recv_lease = tokio::select! {
        recv_lease = granted => recv_lease.map_err(|_| TransferError::Revoked)?,
        error = inbound.interrupted() => return Err(error),
    };
    inbound.receive(&recv_lease).await
}
