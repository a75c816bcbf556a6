//! A prefill node's side of a handoff.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tandem_domain::{ModelKind, PerModel, TokenId};
use tandem_proto::internal::{Open, Ticket};
use tandem_scheduler::{Handoff, Ledger, Output};
use tandem_transfer::{Outbound, TransferError};

use crate::landing::{Landing, LandingError};
use crate::shared::{Command, Event, Lease, Shared};

/// Bounds a device copy, for which the decode node may have to wait if it revokes the reservation.
const BLOCKS_AT_ONCE: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("the node is stopping")]
    Stopped,
    #[error(transparent)]
    Transfer(#[from] TransferError),
    #[error(transparent)]
    Landing(#[from] LandingError),
}

/// Computes `prompt` and streams its KV to the decode node at `address`.
///
/// This future holds the lease and does all the reading, so however it is dropped, no block is
/// read after its release.
pub async fn export(
    shared: &Arc<Shared>,
    prompt: Vec<TokenId>,
    address: &str,
    ticket: Ticket,
) -> Result<(), ExportError> {
    let mut peer = DefaultHasher::new();
    ticket.node.hash(&mut peer);
    let prompt_tokens = prompt.len();
    let open = Open {
        ticket: Some(ticket.clone()),
        revision: shared.revision(ModelKind::Target).into(),
        draft_revision: shared.revision(ModelKind::Draft).into(),
        prompt_tokens: prompt_tokens as u64,
    };
    let mut lease = shared.start(|events| Command::Export { prompt, peer: peer.finish(), events });
    let Some(Event::Output(Output::Ask)) = lease.events.recv().await else {
        return Err(ExportError::Stopped);
    };
    let (mut outbound, grant) = Outbound::open(address, open).await?;
    let held = PerModel {
        target: grant.target_held as usize,
        draft: grant.draft_held.unwrap_or(0) as usize,
    };
    // If the decode node has all the target's KV, its own draft catches up sooner than ours would.
    if held.target < prompt_tokens - 1 {
        shared.send(lease.seq, Command::Grant { with_draft: grant.draft_held.is_some() });
        let Event::Output(Output::Exporting(handoff)) = next(&mut lease, &outbound).await? else {
            return Err(ExportError::Stopped);
        };
        let own = shared.pools.target.as_ref().map(|pool| &*pool.store);
        let near =
            shared.neighbours.find(&ticket).filter(|to| own.is_some_and(|own| to.reaches(own)));
        let sent =
            stream(shared, &mut lease, (&mut outbound, near.as_deref()), &handoff, held).await;
        if let Err(
            ExportError::Transfer(TransferError::Device(_))
            | ExportError::Landing(LandingError::Device(_)),
        ) = sent
        {
            shared.send(lease.seq, Command::CheckDevice);
        }
        sent?;
    }
    drop(lease);
    Ok(outbound.finish().await?)
}

async fn next(lease: &mut Lease, outbound: &Outbound) -> Result<Event, ExportError> {
    tokio::select! {
        event = lease.events.recv() => event.ok_or(ExportError::Stopped),
        error = outbound.interrupted() => Err(error.into()),
    }
}

/// Sends what was cached here, then each layer as it is computed, until the decode node has all.
/// If that node's landing is at hand, pages go straight there.
async fn stream(
    shared: &Shared,
    lease: &mut Lease,
    (outbound, landing): (&mut Outbound, Option<&Landing>),
    handoff: &Handoff,
    held: PerModel<usize>,
) -> Result<(), ExportError> {
    let layers = shared.layers();
    let mut ledger = Ledger::new(layers, held, handoff.goal);
    let mut cached = ModelKind::ALL.into_iter().flat_map(|model| {
        (0..layers[model]).map(move |layer| Event::Stored {
            model,
            layer,
            tokens: handoff.computed[model],
        })
    });
    while !ModelKind::ALL.into_iter().all(|model| ledger.is_complete(model)) {
        let event = match cached.next() {
            Some(event) => event,
            None => next(lease, outbound).await?,
        };
        if let Event::Stored { model, layer, tokens } = event
            && let Some(pool) = &shared.pools[model]
        {
            let (table, places) = (&handoff.blocks[model], ledger.take_ready(model, layer, tokens));
            for first in places.clone().step_by(BLOCKS_AT_ONCE) {
                let (store, places) = (&*pool.store, first..places.end.min(first + BLOCKS_AT_ONCE));
                let bytes = match landing {
                    Some(landing) => landing.copy((model, layer), store, table, places)?,
                    None => outbound.send((model, layer), store, table, places).await?,
                };
                shared.kv_bytes.fetch_add(bytes, Ordering::Relaxed);
                tokio::task::yield_now().await;
            }
        }
    }
    Ok(())
}
