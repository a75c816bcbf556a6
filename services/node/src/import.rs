//! A decode node's side of a handoff.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::Mutex;
use tandem_domain::{ModelKind, PerModel, SeqId};
use tandem_proto::internal::{Grant, Open};
use tandem_scheduler::{Handoff, Ledger};
use tandem_transfer::{Inbound, Pages, TransferError};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::shared::{Command, Shared};

#[derive(Debug, thiserror::Error)]
enum ImportError {
    #[error("the request is no longer waiting for KV")]
    Revoked,
    #[error("{0}")]
    Mismatch(String),
    #[error(transparent)]
    Misplaced(#[from] tandem_scheduler::Misplaced),
    #[error(transparent)]
    Transfer(#[from] TransferError),
}

/// The right to write a reservation's blocks, which the worker can take back at any moment
/// without the sender's help.
pub struct Landing {
    handoff: Handoff,
    /// What has been written, in tokens and bytes. Writes happen under this lock.
    written: Mutex<(Ledger, u64)>,
    revoked: CancellationToken,
}

impl Landing {
    pub fn new(handoff: Handoff, layers: PerModel<usize>) -> Self {
        let ledger = Ledger::new(layers, handoff.computed, handoff.goal);
        Self { handoff, written: Mutex::new((ledger, 0)), revoked: CancellationToken::new() }
    }

    /// Once this returns, nothing more is written. Gives the leading tokens that are complete in
    /// every layer, and the bytes that arrived.
    pub fn revoke(&self) -> (PerModel<usize>, u64) {
        let written = self.written.lock();
        self.revoked.cancel();
        (written.0.tokens(), written.1)
    }

    fn write(&self, shared: &Shared, pages: Pages<'_>) -> Result<(), ImportError> {
        let Pages { model, layer, places, bytes } = pages;
        let mut written = self.written.lock();
        let pool = shared.pools[model].as_ref().filter(|_| !self.revoked.is_cancelled());
        let store = &pool.ok_or(ImportError::Revoked)?.store;
        written.0.accept(model, layer, places.clone())?;
        for (block, page) in
            self.handoff.blocks[model][places].iter().zip(bytes.chunks(store.page_bytes()))
        {
            store.write_page(layer, *block, page);
        }
        written.1 += bytes.len() as u64;
        shared.kv_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Ok(())
    }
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
        if !matches!(error, ImportError::Revoked | ImportError::Transfer(TransferError::Io(_))) {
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
        landing = reservation => landing.map_err(|_| ImportError::Revoked)?,
        error = inbound.interrupted() => return Err(error.into()),
    };
    let Handoff { computed, goal, .. } = landing.handoff;
    if open.prompt_tokens != goal.target as u64 + 1 {
        return Err(ImportError::Mismatch("its prompt has another length".into()));
    }
    let wants_draft = goal.draft > 0 && open.draft_revision == shared.revision(ModelKind::Draft);
    let draft_held = wants_draft.then_some(computed.draft as u64);
    inbound.grant(Grant { target_held: computed.target as u64, draft_held }).await?;

    loop {
        let next = landing.revoked.run_until_cancelled(inbound.next()).await;
        match next.ok_or(ImportError::Revoked)?? {
            Some(pages) if pages.model == ModelKind::Draft && !wants_draft => {
                return Err(ImportError::Mismatch("it asked for no draft KV".into()));
            }
            Some(pages) => landing.write(shared, pages)?,
            None => break,
        }
    }
    if !landing.written.lock().0.is_complete(ModelKind::Target) {
        return Err(ImportError::Mismatch("the transfer ended with blocks missing".into()));
    }
    Ok(inbound.confirm().await?)
}
