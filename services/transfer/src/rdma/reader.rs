//! The end that is written to.

use std::sync::Arc;

use tandem_domain::{Blocks, ModelKind};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Done, QueuePair, RdmaGrant, Window};

use super::Card;
use super::card::Memory;
use super::staging::Slot;
use crate::link::Link;
use crate::piece::Part;
use crate::{Landing, TransferError};

pub struct Reader {
    /// Unless the writes go straight to the pools.
    slot: Option<Arc<Slot>>,
    pieces: usize,
}

impl Reader {
    /// Lets a peer write until the landing is revoked. `tables` gets what has to follow the grant.
    pub async fn start(
        card: &Card,
        peer: &QueuePair,
        landing: &Landing,
        tables: &mut Vec<u8>,
    ) -> Result<(Self, RdmaGrant), TransferError> {
        let mut pair = card.pair()?;
        pair.connect(peer, true)?;
        let (mut grant, mut slot) =
            (RdmaGrant { pair: Some(pair.address()), ..Default::default() }, None);
        match &card.memory {
            Memory::Pools(regions) => {
                [grant.target, grant.draft] = ModelKind::ALL.map(|model| {
                    let (region, table) =
                        (regions[model].as_ref()?, &landing.handoff.blocks[model]);
                    let table = &table[..Blocks::covering(landing.handoff.goal[model]).0];
                    tables.extend(table.iter().flat_map(|block| block.0.to_le_bytes()));
                    Some(Window {
                        address: region.get_ptr() as u64,
                        key: region.rkey(),
                        pool_blocks: landing.station.store(model).shape().blocks.0 as u64,
                        table_blocks: table.len() as u32,
                        buffer_bytes: 0,
                    })
                });
            }
            Memory::Staged(staging) => {
                let taken = slot.insert(Arc::new(staging.slot().await?));
                let (address, key) = (taken.buffer(0, 0).addr() as u64, staging.region.rkey());
                let buffer_bytes = taken.buffer_bytes() as u64;
                grant.staging = Some(Window { address, key, buffer_bytes, ..Window::default() });
            }
        }
        grant.checksum = super::seal(&grant, tables);
        // In this order, so that the pair is destroyed before another transfer gets the buffers.
        landing.hold((pair, slot.clone()))?;
        Ok((Self { slot, pieces: 0 }, grant))
    }

    /// Brings a piece whose header has come into its blocks, if it is not there yet.
    pub async fn land(
        &mut self,
        link: &mut Link,
        landing: &Landing,
        part: &Part,
    ) -> Result<(), TransferError> {
        let Some(slot) = &self.slot else { return Ok(()) };
        landing.access(part, |store, blocks| {
            // SAFETY: the sender has finished with this buffer, and takes it again only after the
            // frame below. If it wrote out of turn, the checksum would catch the bytes.
            let pages = unsafe { &*slot.buffer(self.pieces, blocks.len() * store.page_bytes()) };
            Ok(store.write(part.layer, blocks, pages)?)
        })?;
        self.pieces += 1;
        link.send(Frame::Consumed(Done {})).await
    }
}
