//! Carries out an export's actions on a connection to the node that receives it.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use tandem_core::{ExportAction, Input};
use tandem_domain::GroupId;
use tandem_proto::internal::Ticket;
use tandem_telemetry::{Kind, Span};
use tandem_transfer::{LayerBlocks, Outbound, TransferError};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::shared::{Lease, Mail};

/// An admitted export. Its future holds the lease and does all the reading, so however that is dropped,
/// no block is read after its release.
pub struct Export {
    pub lease: Lease,
    pub actions: UnboundedReceiver<ExportAction>,
    /// The receiver, and the request there.
    pub address: String,
    pub ticket: Ticket,
}

impl Export {
    /// Streams the prompt's KV as it is computed.
    pub async fn run(self, parent: Span) -> Result<(), TransferError> {
        let Self { lease, mut actions, address, ticket } = self;
        let shared = Arc::clone(&lease.shared);
        // An offer that has nothing to send finishes without connecting.
        let Some(ExportAction::Connect { tokens }) = actions.recv().await else { return Ok(()) };
        let mut outbound =
            Outbound::open(&shared.transfer_engine, &address, ticket, tokens + 1).await?;
        let held = outbound.held();
        let missing = tokens.saturating_sub(held[GroupId::PRIMARY].unwrap_or(0));
        let span = parent.child("transfer", Kind::Server);
        span.text("tandem.node", &shared.id.0);
        span.text("tandem.transport", &outbound.transport().to_string());
        span.number("tandem.tokens", missing as u64);
        shared.handle(lease.seq, Input::Granted(held));

        let mut cached = 0;
        let sent = outbound.send(layers(&mut actions, &mut cached)).await;
        if let Err(TransferError::Device(_)) = sent {
            shared.send(Mail::CheckDevice);
        }
        let time = sent.inspect_err(|error| span.fail("transfer", error.to_string()))?;
        shared.handle(lease.seq, Input::Sent(time));
        drop(lease);
        outbound.finish(cached).await
    }
}

/// The blocks to send, until the core says that there are no more, and how many tokens it had `cached`.
fn layers<'a>(
    actions: &'a mut UnboundedReceiver<ExportAction>,
    cached: &'a mut usize,
) -> BoxStream<'a, LayerBlocks> {
    let mut next = |action| match action {
        Some(ExportAction::Send { group, layer, first, blocks }) => {
            Some(LayerBlocks { group, layer, first, blocks })
        }
        Some(ExportAction::Finish { cached: tokens }) => {
            *cached = tokens;
            None
        }
        _ => None,
    };
    stream::poll_fn(move |context| actions.poll_recv(context).map(&mut next)).fuse().boxed()
}
