//! A decode node's side of a handoff.

use std::sync::Arc;

use tandem_domain::{ModelKind, PerModel, SeqId};
use tandem_proto::internal::{Grant, Open};
use tandem_scheduler::Handoff;
use tandem_transfer::{Inbound, TransferError};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use crate::landing::LandingError;
use crate::shared::{Command, Shared};

#[derive(Debug, thiserror::Error)]
enum ImportError {
    #[error("{0}")]
    Mismatch(String),
    #[error(transparent)]
    Landing(#[from] LandingError),
    #[error(transparent)]
    Transfer(#[from] TransferError),
}

/// Serves one connection from a prefill node. However it ends, the request goes on.
pub async fn serve(shared: Arc<Shared>, stream: TcpStream) {
    let page_bytes = PerModel::from_fn(|m| shared.pools[m].as_ref().map(|p| p.store.page_bytes()));
    let (mut inbound, open) = match Inbound::accept(stream, page_bytes).await {
        Ok(accepted) => accepted,
        Err(error) => return tracing::warn!("turned a KV transfer away: {error}"),
    };
    let Some(ticket) = open.ticket.as_ref().filter(|ticket| ticket.node == shared.id.0) else {
        return inbound
            .refuse(format!("this is {}, not the node that took the request", shared.id))
            .await;
    };
    let seq = SeqId(ticket.seq);
    let outcome = receive(&shared, seq, &open, &mut inbound).await;
    shared.send(seq, Command::EndImport);
    if let Err(error) = outcome {
        // A sender that hangs up is routine: its request was cancelled, or the router reports it.
        let is_routine = matches!(
            error,
            ImportError::Landing(LandingError::Revoked)
                | ImportError::Transfer(TransferError::Io(_))
        );
        if !is_routine {
            tracing::warn!("a KV transfer failed, so the rest is computed here: {error}");
        }
        inbound.refuse(error.to_string()).await;
    }
}

async fn receive(
    shared: &Shared,
    seq: SeqId,
    open: &Open,
    inbound: &mut Inbound,
) -> Result<(), ImportError> {
    let revision = shared.revision(ModelKind::Target);
    if open.revision != revision {
        let theirs: String = open.revision.chars().take(64).collect();
        return Err(ImportError::Mismatch(format!("it has revision {revision}, not {theirs}")));
    }
    let (answer, reservation) = oneshot::channel();
    shared.send(seq, Command::Reserve(answer));
    let landing = tokio::select! {
        landing = reservation => landing.map_err(|_| LandingError::Revoked)?,
        error = inbound.interrupted() => return Err(error.into()),
    };
    let Handoff { computed, goal, .. } = landing.handoff;
    if open.prompt_tokens != goal.target as u64 + 1 {
        return Err(ImportError::Mismatch("its prompt has another length".into()));
    }
    let wants_draft = goal.draft > 0 && open.draft_revision == shared.revision(ModelKind::Draft);
    let draft_held = wants_draft.then_some(computed.draft as u64);
    let _open = shared.neighbours.open(&shared.id, seq, &landing);
    inbound.grant(Grant { target_held: computed.target as u64, draft_held }).await?;

    loop {
        let next = landing.revoked.run_until_cancelled(inbound.next()).await;
        match next.ok_or(LandingError::Revoked)?? {
            Some(pages) if pages.model == ModelKind::Draft && !wants_draft => {
                return Err(ImportError::Mismatch("it asked for no draft KV".into()));
            }
            Some(pages) => landing.write(pages)?,
            None => break,
        }
    }
    if !landing.is_complete() {
        return Err(ImportError::Mismatch("the transfer ended with blocks missing".into()));
    }
    Ok(inbound.confirm().await?)
}
