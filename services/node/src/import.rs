//! A decode node's side of a handoff.

use std::sync::Arc;

use tandem_domain::SeqId;
use tandem_security::Stream;
use tandem_transfer::{Inbound, TransferError};
use tokio::sync::oneshot;

use crate::shared::{Command, Shared};

/// Serves one connection from a prefill node. However it ends, the request goes on.
pub async fn serve(shared: Arc<Shared>, stream: Stream) {
    let mut inbound = match Inbound::accept(&shared.transfer_engine, stream).await {
        Ok(Some(inbound)) => inbound,
        Ok(None) => return,
        Err(error) => return tracing::warn!("turned a KV transfer away: {error}"),
    };
    let seq = inbound.seq();
    let outcome = receive(&shared, seq, &mut inbound).await;
    shared.send(seq, Command::EndImport);
    if let Err(error) = outcome {
        // A sender that hangs up is routine: its request was cancelled, or the router reports it.
        if !matches!(error, TransferError::Revoked | TransferError::Io(_)) {
            tracing::warn!("a KV transfer failed, so the rest is computed here: {error}");
        }
        inbound.refuse(&error).await;
    }
}

async fn receive(shared: &Shared, seq: SeqId, inbound: &mut Inbound) -> Result<(), TransferError> {
    let (answer, reservation) = oneshot::channel();
    shared.send(seq, Command::Reserve(answer));
    let recv_lease = tokio::select! {
        recv_lease = reservation => recv_lease.map_err(|_| TransferError::Revoked)?,
        error = inbound.interrupted() => return Err(error),
    };
    inbound.receive(&recv_lease).await
}
