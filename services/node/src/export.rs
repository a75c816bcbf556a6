//! Carries out an export's actions on a connection to its decode node.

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
    pub prompt_tokens: usize,
    /// The decode node, and the request there.
    pub address: String,
    pub ticket: Ticket,
}

impl Export {
    /// Streams the prompt's KV as it is computed.
    pub async fn run(self, parent: Span) -> Result<(), TransferError> {
        let Self { lease, mut actions, prompt_tokens, address, ticket } = self;
        let shared = Arc::clone(&lease.shared);
        let Some(ExportAction::Connect) = actions.recv().await else {
            unreachable!("an export connects first, and its channel lasts as long as its lease");
        };
        let mut outbound =
            Outbound::open(&shared.transfer_engine, &address, ticket, prompt_tokens).await?;
        let held = outbound.held();
        let missing = (prompt_tokens - 1).saturating_sub(held[GroupId::PRIMARY].unwrap_or(0));
        let span = parent.child("transfer", Kind::Server);
        span.text("tandem.node", &shared.id.0);
        span.text("tandem.transport", &outbound.transport().to_string());
        span.number("tandem.tokens", missing as u64);
        shared.handle(lease.seq, Input::Granted(held));

        let sent = outbound.send(layers(&mut actions)).await;
        if let Err(TransferError::Device(_)) = sent {
            shared.send(Mail::CheckDevice);
        }
        let time = sent.inspect_err(|error| span.fail("transfer", error.to_string()))?;
        shared.handle(lease.seq, Input::Sent(time));
        drop(lease);
        outbound.finish().await
    }
}

/// The blocks to send, until the core says that there are no more.
fn layers(actions: &mut UnboundedReceiver<ExportAction>) -> BoxStream<'_, LayerBlocks> {
    let next = |action| match action {
        Some(ExportAction::Send { group, layer, first, blocks }) => {
            Some(LayerBlocks { group, layer, first, blocks })
        }
        _ => None,
    };
    stream::poll_fn(move |context| actions.poll_recv(context).map(next)).fuse().boxed()
}
