//! The end that is written to.

use std::sync::Arc;

use tandem_domain::Blocks;
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{Done, QueuePair, RdmaGrant, Window};

use super::Card;
use super::card::Memory;
use super::staging::Slot;
use crate::TransferError;
use crate::link::Link;
use crate::piece::Part;
use crate::recv_lease::RouteLease;

pub struct Reader {
    /// Unless the writes go straight to the pools.
    slot: Option<Arc<Slot>>,
    pieces: usize,
}

impl Reader {
    /// Lets a peer write until the receive lease is revoked. `tables` gets what has to follow the grant.
    pub async fn start(
        card: &Card,
        peer: &QueuePair,
        lease: &RouteLease,
        tables: &mut Vec<u8>,
    ) -> Result<(Self, RdmaGrant), TransferError> {
        let mut pair = card.pair()?;
        pair.connect(peer, true)?;
        let mut grant = RdmaGrant { pair: Some(pair.address()), ..Default::default() };
        let mut slot = None;
        match &card.memory {
            Memory::Pools(regions) => {
                for (group, region) in regions.iter() {
                    let store = lease.views[group].as_ref().map(|view| &view.store);
                    let Some((store, pages)) =
                        store.and_then(|store| Some((store, store.region()?)))
                    else {
                        grant.pools.push(Window::default());
                        continue;
                    };
                    let table = &lease.handoff.blocks[group];
                    let table = &table[..Blocks::covering(lease.handoff.goal[group]).0];
                    tables.extend(table.iter().flat_map(|block| block.0.to_le_bytes()));
                    grant.pools.push(Window {
                        address: pages.address as u64,
                        page_pitch: pages.page_pitch as u64,
                        key: region.rkey(),
                        pool_blocks: store.shape().blocks.0 as u64,
                        table_blocks: table.len() as u32,
                        buffer_bytes: 0,
                    });
                }
            }
            Memory::Staged(staging) => {
                let taken = slot.insert(Arc::new(staging.slot().await?));
                let address = taken.buffer(0, 0).addr() as u64;
                let key = staging.region.rkey();
                let buffer_bytes = taken.buffer_bytes() as u64;
                grant.staging = Some(Window { address, key, buffer_bytes, ..Window::default() });
            }
        }
        grant.checksum = super::seal(&grant, tables);
        // In this order, so that the pair is destroyed before another transfer gets the buffers.
        lease.hold((pair, slot.clone()))?;
        Ok((Self { slot, pieces: 0 }, grant))
    }

    /// Brings a piece whose header has come into its blocks, if it is not there yet.
    pub async fn land(
        &mut self,
        link: &mut Link,
        lease: &RouteLease,
        part: &Part,
    ) -> Result<(), TransferError> {
        let Some(slot) = &self.slot else { return Ok(()) };
        lease.access(part, |store, blocks| {
            // SAFETY: the sender has finished with this buffer, and takes it again only after the
            // frame below. If it wrote out of turn, the checksum would catch the bytes.
            let pages = unsafe { &*slot.buffer(self.pieces, blocks.len() * store.page_bytes()) };
            Ok(store.write(part.layer, blocks, pages)?)
        })?;
        self.pieces += 1;
        link.send(Frame::Consumed(Done {})).await
    }
}
