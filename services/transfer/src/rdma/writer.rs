//! The end that writes.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use tandem_domain::PerGroup;
use tandem_kernels::Region;
use tandem_proto::internal::{Piece, RdmaGrant, Window};

use super::card::Memory;
use super::pair::{Pair, Write};
use super::staging::Slot;
use crate::TransferError;
use crate::link::{Link, PATIENCE, violation};
use crate::piece::OutgoingPiece;
use crate::pipeline::{PieceSender, Protocol, STAGED_IN_FLIGHT};

/// The oldest piece is polled for this long, which it seldom outlasts, and after that once a millisecond.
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
    /// The pieces that have been posted, and those whose writes have completed.
    posted: usize,
    completed: AtomicUsize,
}

/// A piece in flight.
pub struct Flight {
    /// How many were posted before it.
    number: usize,
    /// Since when all of those have completed.
    oldest_since: Option<Instant>,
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
    pub async fn connect(
        mut pair: Pair,
        grant: RdmaGrant,
        route: usize,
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
            Memory::Staged(staging) => Some(staging.slot(route).await?),
            Memory::Pools(_) => None,
        };
        Ok(Self { pair, slot, destination, posted: 0, completed: AtomicUsize::new(0) })
    }

    /// Starts to write a piece. There are no more in flight than the protocol's window, so its buffers are free.
    fn post(&mut self, piece: &OutgoingPiece) -> Result<(), TransferError> {
        let OutgoingPiece { part, store, blocks, .. } = piece;
        let page = store.page_bytes() as u64;
        let layer = part.layer as u64;
        let places = 0..blocks.len() as u64;
        let from = match (&self.slot, &self.pair.card.memory, store.region()) {
            (Some(slot), ..) => {
                let buffer = slot.buffer(self.posted, piece.bytes());
                // SAFETY: the slot is this writer's alone, and the buffer's last write has completed.
                store.read(part.layer, blocks, unsafe { &mut *buffer })?;
                Pages::new(slot.region().lkey(), buffer.addr() as u64, page, places.clone())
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
                let buffer =
                    window.buffer_bytes.wrapping_mul((self.posted % STAGED_IN_FLIGHT) as u64);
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
        self.pair.post(&merged(writes), [from.key, to.key])?;
        self.posted += 1;
        Ok(())
    }

    fn has_completed(&self, flight: &Flight) -> Result<bool, TransferError> {
        if flight.number >= self.completed.load(Ordering::Relaxed) {
            self.completed.fetch_add(self.pair.poll()?, Ordering::Relaxed);
        }
        Ok(flight.number < self.completed.load(Ordering::Relaxed))
    }
}

impl PieceSender for Writer {
    type Piece = OutgoingPiece;
    type Flight = Flight;

    fn protocol(&self) -> Protocol {
        match (&self.destination, &self.slot) {
            (Destination::Staged(_), _) => Protocol::RDMA_TO_STAGING,
            (Destination::Pools(_), Some(_)) => Protocol::RDMA_FROM_STAGING,
            (Destination::Pools(_), None) => Protocol::RDMA,
        }
    }

    async fn reserve(&self) -> Result<Flight, TransferError> {
        Ok(Flight { number: self.posted, oldest_since: None })
    }

    async fn start(
        &mut self,
        _: &mut Flight,
        piece: &mut OutgoingPiece,
    ) -> Result<Piece, TransferError> {
        self.post(piece)?;
        Ok(piece.header()?)
    }

    /// A peer that has revoked its receive lease says so on the link long before the writes fail, so a
    /// failure here is the fabric's.
    async fn complete(&self, flight: &mut Flight) -> Result<(), TransferError> {
        let since = *flight.oldest_since.get_or_insert_with(Instant::now);
        while !self.has_completed(flight)? {
            if since.elapsed() > PATIENCE {
                return Err(TransferError::Rdma("a write did not complete".into()));
            } else if since.elapsed() < BUSY {
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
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
