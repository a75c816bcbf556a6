//! A prefill node's side of a handoff.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tandem_domain::{ModelKind, PerModel, TokenId, Work};
use tandem_proto::internal::{self, Ticket};
use tandem_scheduler::{Busy, Handoff, Output, TransferProgress};
use tandem_telemetry::{Kind, Span};
use tandem_transfer::{Outbound, TransferError};

use crate::shared::{Command, Event, Lease, Shared};
use crate::timelines::Timeline;
use crate::wire;

#[derive(Debug, thiserror::Error)]
pub enum ExportError {
    #[error("the node is stopping")]
    Stopped,
    #[error(transparent)]
    Transfer(#[from] TransferError),
}

/// Admits a prompt whose KV the node that gave the `ticket` needs.
pub fn admit(
    shared: &Arc<Shared>,
    prompt: Vec<TokenId>,
    asked: &internal::Handling,
    ticket: &Ticket,
    span: &Span,
) -> Result<Lease, Busy> {
    let mut peer = DefaultHasher::new();
    let handling = wire::handling(asked);
    ticket.node.hash(&mut peer);
    let work = Work::prompt(prompt.len(), handling.cached);
    let peer = peer.finish();
    let timeline = Timeline::begin(span, &shared.id);
    shared.start(work, asked, |events| Command::Export { prompt, handling, peer, timeline, events })
}

/// Streams the prompt's KV to the decode node at `address`, as it is computed.
///
/// This future holds the lease and does all the reading, so however it is dropped, no block is
/// read after its release.
pub async fn export(
    admitted: Lease,
    prompt_tokens: usize,
    address: String,
    ticket: Ticket,
    parent: Span,
) -> Result<(), ExportError> {
    let shared = &Arc::clone(&admitted.shared);
    let mut lease = admitted;
    let Some(Event::Output(Output::Ask)) = lease.events.recv().await else {
        return Err(ExportError::Stopped);
    };
    let mut outbound =
        Outbound::open(&shared.transfer_engine, &address, ticket, prompt_tokens).await?;
    let (held, with_draft) = outbound.held();
    let span = parent.child("transfer", Kind::Server);
    span.text("tandem.node", &shared.id.0)
        .text("tandem.transport", &outbound.transport().to_string());
    span.number("tandem.tokens", (prompt_tokens - 1).saturating_sub(held.target) as u64);
    // If the decode node has all the target's KV, its own draft catches up sooner than ours would.
    if held.target < prompt_tokens - 1 {
        shared.send(lease.seq, Command::Grant { with_draft });
        let Event::Output(Output::Exporting(handoff)) = next(&mut lease, &mut outbound).await?
        else {
            return Err(ExportError::Stopped);
        };
        let sent = stream(shared, &mut lease, &mut outbound, &handoff, held).await;
        if let Err(ExportError::Transfer(TransferError::Device(_))) = sent {
            shared.send(lease.seq, Command::CheckDevice);
        }
        let seconds =
            sent.inspect_err(|error| span.fail("transfer", error.to_string()))?.as_secs_f64();
        shared.publisher.lock().note_transfer(prompt_tokens - 1 - held.target, seconds);
    }
    drop(lease);
    Ok(outbound.finish().await?)
}

async fn next(lease: &mut Lease, outbound: &mut Outbound) -> Result<Event, ExportError> {
    tokio::select! {
        event = lease.events.recv() => event.ok_or(ExportError::Stopped),
        error = outbound.interrupted() => Err(error.into()),
    }
}

/// Sends what was cached here, then each layer as it is computed, until the decode node has all, or all
/// that there will be of the draft's. Returns the time that sending took.
async fn stream(
    shared: &Shared,
    lease: &mut Lease,
    outbound: &mut Outbound,
    handoff: &Handoff,
    held: PerModel<usize>,
) -> Result<Duration, ExportError> {
    let layers = shared.transfer_engine.layers();
    let mut sending = Duration::ZERO;
    let mut progress = TransferProgress::new(layers, held, handoff.goal);
    let mut cached = ModelKind::ALL.into_iter().flat_map(|model| {
        (0..layers[model]).map(move |layer| Event::Stored {
            model,
            layer,
            tokens: handoff.computed[model],
        })
    });
    while !ModelKind::ALL.into_iter().all(|model| progress.is_complete(model)) {
        let event = match cached.next() {
            Some(event) => event,
            None => next(lease, outbound).await?,
        };
        match event {
            Event::Stored { model, layer, tokens } => {
                let places = progress.take_ready(model, layer, tokens);
                let start = Instant::now();
                outbound.send(model, layer, &handoff.blocks[model], places).await?;
                sending += start.elapsed();
            }
            Event::Output(Output::Exported(_)) => break,
            _ => {}
        }
    }
    Ok(sending)
}
