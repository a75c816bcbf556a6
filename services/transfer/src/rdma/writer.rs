//! The end that writes.

use std::time::{Duration, Instant};

use tandem_domain::{BlockId, PerGroup};
use tandem_kernels::{KvStore, Region};
use tandem_proto::internal::kv_frame::Frame;
use tandem_proto::internal::{RdmaGrant, Window};
use tokio::time::timeout;

use super::card::Memory;
use super::pair::{Pair, Write};
use super::staging::{BUFFERS, Slot};
use crate::TransferError;
use crate::link::{Link, PATIENCE, violation};
use crate::piece::Part;

/// A write is polled for this long, which a piece seldom outlasts, and after that once a millisecond.
const BUSY: Duration = Duration::from_micros(500);

/// Bounds the block tables that a peer can have this node allocate.
const MOST_POOLS: usize = 16;

enum Destination {
    /// Each pool, with the request's blocks in it.
    Pools(PerGroup<(Window, Vec<u32>)>),
    Staged(Window),
}

pub struct Writer {
    /// First, so that it is destroyed before another transfer gets the buffers.
    pair: Pair,
    /// Unless the card reads the pools.
    slot: Option<Slot>,
    destination: Destination,
    /// Pieces written to a receiver that stages them, and those that it has consumed.
    staged: usize,
    consumed: usize,
}

/// One end of a piece: the key of its memory, and where each page starts.
struct Pages {
    key: u32,
    addresses: Vec<u64>,
}

impl Pages {
    /// The pages with these `numbers`, which lie `pitch` bytes apart from `start` on.
    fn new(key: u32, start: u64, pitch: u64, numbers: impl Iterator<Item = u64>) -> Self {
        let addresses = numbers.map(|number| start.wrapping_add(number.wrapping_mul(pitch)));
        Self { key, addresses: addresses.collect() }
    }
}

/// Joins writes that are adjacent at both ends.
fn merged(writes: impl Iterator<Item = Write>) -> Vec<Write> {
    writes.fold(Vec::new(), |mut all, next| {
        match all.last_mut() {
            Some(Write { from, to, len })
                if [*from, *to].map(|at| at.wrapping_add((*len).into()))
                    == [next.from, next.to] =>
            {
                *len += next.len;
            }
            _ => all.push(next),
        }
        all
    })
}

impl Writer {
    /// Connects, and reads the block tables that follow the grant, each of at most `longest` blocks.
    pub async fn start(
        mut pair: Pair,
        grant: RdmaGrant,
        link: &mut Link,
        longest: usize,
    ) -> Result<Self, TransferError> {
        if grant.pools.len() > MOST_POOLS {
            return Err(violation("more pools than any node has"));
        }
        let mut tables = Vec::new();
        for window in &grant.pools {
            if window.table_blocks as usize > longest {
                return Err(violation("a block table longer than the prompt"));
            }
            tables.resize(tables.len() + window.table_blocks as usize * size_of::<u32>(), 0);
        }
        link.read(&mut tables).await?;
        if super::seal(&grant, &tables) != grant.checksum {
            return Err(TransferError::Checksum);
        }
        let mut ids = tables.as_chunks().0.iter().copied().map(u32::from_le_bytes);
        let with_table =
            |window: &Window| (*window, ids.by_ref().take(window.table_blocks as usize).collect());
        let pools = grant.pools.iter().map(with_table).collect();
        let destination = grant.staging.map_or(Destination::Pools(pools), Destination::Staged);
        pair.connect(&grant.pair.unwrap_or_default(), false)?;
        let slot = match &pair.card.memory {
            Memory::Staged(staging) => Some(staging.slot().await?),
            Memory::Pools(_) => None,
        };
        Ok(Self { pair, slot, destination, staged: 0, consumed: 0 })
    }

    /// Starts to write a part from these blocks. `complete` has to follow.
    pub async fn post(
        &mut self,
        link: &mut Link,
        part: &Part,
        store: &dyn KvStore,
        blocks: &[BlockId],
    ) -> Result<(), TransferError> {
        while self.staged - self.consumed == BUFFERS {
            timeout(PATIENCE, self.hear(link)).await??;
        }
        let page = store.page_bytes() as u64;
        let layer = part.layer as u64;
        let places = 0..blocks.len() as u64;
        let from = match (&self.slot, &self.pair.card.memory, store.region()) {
            (Some(slot), ..) => {
                let buffer = slot.buffer(0, blocks.len() * store.page_bytes());
                // SAFETY: the slot is this writer's alone, and its last write has completed.
                store.read(part.layer, blocks, unsafe { &mut *buffer })?;
                Pages::new(slot.staging.region.lkey(), buffer.addr() as u64, page, places.clone())
            }
            (None, Memory::Pools(regions), Some(Region { address, page_pitch, .. })) => {
                let first = layer * store.shape().blocks.0 as u64;
                let numbers = blocks.iter().map(|block| first + u64::from(block.0));
                Pages::new(regions[part.group].lkey(), address as u64, page_pitch as u64, numbers)
            }
            _ => unreachable!("a writer has a slot unless the card reaches its pools"),
        };
        let to = match &self.destination {
            Destination::Staged(window) => {
                let buffer = window.buffer_bytes.wrapping_mul((self.staged % BUFFERS) as u64);
                self.staged += 1;
                Pages::new(window.key, window.address.wrapping_add(buffer), page, places)
            }
            Destination::Pools(pools) => {
                let found = pools
                    .get(part.group)
                    .and_then(|(window, table)| Some((window, table.get(part.places.clone())?)));
                let (window, table) = found.ok_or_else(|| violation("too short a block table"))?;
                let first = layer.wrapping_mul(window.pool_blocks);
                let numbers = table.iter().map(|block| first.wrapping_add((*block).into()));
                Pages::new(window.key, window.address, window.page_pitch, numbers)
            }
        };
        // The peer's card refuses an address outside what it has registered.
        let addresses = from.addresses.into_iter().zip(to.addresses);
        let writes = addresses.map(|(from, to)| Write { from, to, len: page as u32 });
        self.pair.post(&merged(writes), [from.key, to.key])
    }

    /// Waits until the writes have reached the peer. A peer that has revoked its receive lease says so on
    /// the link long before they fail, so a failure here is the fabric's.
    pub async fn complete(&mut self, link: &mut Link) -> Result<(), TransferError> {
        let start = Instant::now();
        while !self.pair.is_done()? {
            if start.elapsed() > PATIENCE {
                return Err(TransferError::Rdma("a write did not complete".into()));
            } else if start.elapsed() < BUSY {
                tokio::task::yield_now().await;
            } else if timeout(Duration::from_millis(1), link.0.peek()).await.is_ok() {
                timeout(PATIENCE, self.hear(link)).await??;
            }
        }
        Ok(())
    }

    /// Waits until the peer has consumed all that was staged, so that it has nothing more to say.
    pub async fn settle(&mut self, link: &mut Link) -> Result<(), TransferError> {
        while self.consumed < self.staged {
            timeout(PATIENCE, self.hear(link)).await??;
        }
        Ok(())
    }

    async fn hear(&mut self, link: &mut Link) -> Result<(), TransferError> {
        match link.receive().await? {
            Frame::Consumed(_) if self.consumed < self.staged => self.consumed += 1,
            _ => return Err(violation("a frame out of turn")),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_writes_that_are_adjacent_at_both_ends_are_merged() {
        let pages = [(0, 50), (10, 60), (20, 70), (30, 90), (60, 100), (70, 110)];
        let writes = merged(pages.into_iter().map(|(from, to)| Write { from, to, len: 10 }));
        let joined: Vec<_> = writes.iter().map(|write| (write.from, write.to, write.len)).collect();
        assert_eq!(joined, [(0, 50, 30), (30, 90, 10), (60, 100, 20)]);
    }
}
