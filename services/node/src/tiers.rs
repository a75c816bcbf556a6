//! Joins the scheduler's tiers to the offloader that holds their data.

use std::sync::mpsc::Sender;

use bytesize::ByteSize;
use tandem_domain::{Blocks, GroupId, NodeId};
use tandem_kernels::Ops;
use tandem_offload::{GroupPool, OffloadError, Offloader, Report, TierContents, Tiers};
use tokio::sync::oneshot;

use crate::Engine;
use crate::shared::Mail;

/// The worker's end of a node's tiers.
#[derive(Default)]
pub struct TierDriver {
    /// A node without tiers has none.
    offloader: Option<Offloader>,
    /// They are told once all blocks have been stored.
    pub waiting: Vec<oneshot::Sender<()>>,
}

impl TierDriver {
    /// Adds the `tiers` to an engine that has had no request. Their events come as `mail`.
    pub fn start<B: Ops>(
        id: &NodeId,
        tiers: Tiers,
        engine: &mut Engine<B>,
        mail: Sender<Mail>,
    ) -> Result<Self, OffloadError> {
        if tiers.host_bytes == 0 && tiers.disk.is_none() {
            return Ok(Self::default());
        }
        let pools = engine.executor.groups().map(|id, group| GroupPool {
            revision: group.revision,
            shards: engine.executor.pools(id).into(),
        });
        let report = move |report| {
            let _ = mail.send(match report {
                Report::Event(event) => Mail::Tier(event),
                Report::DeviceFailed => Mail::CheckDevice,
            });
        };
        let (offloader, contents) = Offloader::start(tiers, pools, report)?;
        for TierContents { tier, size, found } in contents {
            let primary = found.iter().filter(|block| block.group == GroupId::PRIMARY).count();
            let bytes = ByteSize(size.bytes);
            match Blocks(primary).tokens() {
                0 => tracing::info!("{id} has a {tier} tier of {bytes}"),
                tokens => tracing::info!(
                    "{id} has a {tier} tier of {bytes}, with {tokens} tokens from before"
                ),
            }
            engine.scheduler.add_tier(tier, size, found);
        }
        Ok(Self { offloader: Some(offloader), waiting: Vec::new() })
    }

    /// Starts what the scheduler has for the tiers.
    pub fn poll<B: Ops>(&mut self, engine: &mut Engine<B>) {
        if let Some(offloader) = &self.offloader {
            while let Some(action) = engine.scheduler.poll_tiers() {
                offloader.submit(action);
            }
            let groups = engine.executor.groups().ids();
            let dropped = groups.filter(|group| engine.executor.pools(*group).is_empty());
            dropped.for_each(|group| offloader.release_pool(group));
        }
    }

    /// Tells those that wait for the stores, if these have ended.
    pub fn notify<B: Ops>(&mut self, engine: &Engine<B>) {
        if !self.waiting.is_empty() && !engine.scheduler.has_unstored_blocks() {
            self.waiting.drain(..).for_each(|waiting| _ = waiting.send(()));
        }
    }
}
