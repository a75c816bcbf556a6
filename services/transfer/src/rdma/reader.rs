//! The end that is written to.

use std::sync::Arc;

use tandem_domain::Blocks;
use tandem_proto::internal::{Piece, QueuePair, RdmaGrant, Window};

use super::Card;
use super::card::Memory;
use super::pair::Pair;
use super::staging::Slot;
use crate::TransferError;
use crate::piece::Part;
use crate::piece_checker::PieceChecker;
use crate::pipeline::{PieceReceiver, Protocol};

pub struct Reader {
    /// Unless the writes go straight to the pools.
    slot: Option<Arc<Slot>>,
    pieces: usize,
    checker: PieceChecker,
}

impl Reader {
    /// Lets a peer write until the receive lease is revoked. `tables` gets what has to follow the grant.
    pub async fn accept(
        card: &Card,
        peer: &QueuePair,
        route: usize,
        checker: &PieceChecker,
        tables: &mut Vec<u8>,
    ) -> Result<(Self, RdmaGrant), TransferError> {
        let lease = &checker.lease;
        // It never writes.
        let mut pair = Pair::new(card, 1)?;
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
                let taken = slot.insert(Arc::new(staging.slot(route).await?));
                let address = taken.buffer(0, 0).addr() as u64;
                let key = taken.region().rkey();
                let buffer_bytes = taken.buffer_bytes() as u64;
                grant.staging = Some(Window { address, key, buffer_bytes, ..Window::default() });
            }
        }
        grant.checksum = super::seal(&grant, tables);
        // In this order, so that the pair is destroyed before another transfer gets the buffers.
        lease.hold((pair, slot.clone()))?;
        Ok((Self { slot, pieces: 0, checker: checker.clone() }, grant))
    }
}

impl PieceReceiver for Reader {
    type Flight = Part;

    fn protocol(&self) -> Protocol {
        if self.slot.is_some() { Protocol::RDMA_TO_STAGING } else { Protocol::RDMA }
    }

    fn start(&mut self, header: &Piece) -> Result<Part, TransferError> {
        self.checker.admit(header)
    }

    /// A header follows its pages.
    async fn complete(&self, _: &mut Part) -> Result<(), TransferError> {
        Ok(())
    }

    async fn scatter(&mut self, part: Part) -> Result<(), TransferError> {
        let Some(slot) = &self.slot else { return Ok(()) };
        self.checker.lease.access(&part, |store, blocks| {
            // SAFETY: the sender has finished with this buffer, and takes it again only once it hears that
            // the piece is consumed. If it wrote out of turn, the checksum would catch the bytes.
            let pages = unsafe { &*slot.buffer(self.pieces, blocks.len() * store.page_bytes()) };
            Ok(store.write(part.layer, blocks, pages)?)
        })?;
        self.pieces += 1;
        Ok(())
    }

    async fn verify(&self, header: &Piece) -> Result<(), TransferError> {
        self.checker.verify(header)
    }
}
