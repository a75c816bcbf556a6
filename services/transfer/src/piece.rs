//! The unit that is moved, checked and counted.

use std::ops::Range;
use std::sync::Arc;

use prost::Message;
use tandem_domain::{BlockId, GroupId};
use tandem_kernels::{DeviceError, KvShard, KvStore};
use tandem_proto::internal::{Piece, Ticket};

/// Small enough to be still in the cache when it is checked.
const PIECE_BYTES: usize = 512 << 10;
/// A GPU and an RDMA card each have a fixed cost for a piece, so theirs are larger.
pub const LARGE_PIECE_BYTES: usize = 4 << 20;
/// Bounds the parts of a vectored write, and the writes on a queue pair.
pub const MOST_PAGES: usize = 256;

/// The most pages in one piece.
pub fn pages_in_piece(page_bytes: usize, is_large: bool) -> usize {
    (if is_large { LARGE_PIECE_BYTES } else { PIECE_BYTES } / page_bytes).clamp(1, MOST_PAGES)
}

/// Consecutive blocks of one layer of a request.
#[derive(Clone, Debug)]
pub struct Part {
    pub group: GroupId,
    pub layer: usize,
    /// In the request's block table.
    pub places: Range<usize>,
    /// The first of the heads that its route carries.
    pub first_head: usize,
    /// With NCCL, the staging buffer that it takes at both ends.
    pub buffer: usize,
}

impl Part {
    pub fn of(piece: &Piece) -> Self {
        let group = GroupId(piece.group as usize);
        let first = piece.first_block as usize;
        let places = first..first + piece.blocks as usize;
        Self {
            group,
            layer: piece.layer as usize,
            places,
            first_head: piece.first_head as usize,
            buffer: piece.buffer as usize,
        }
    }

    /// The header for these pages, given their pool's checksum of them.
    pub fn sealed(&self, ticket: &Ticket, checksum: u32) -> Piece {
        let piece = Piece {
            ticket: Some(ticket.clone()),
            group: self.group.0 as u32,
            layer: self.layer as u32,
            first_block: self.places.start as u32,
            blocks: self.places.len() as u32,
            first_head: self.first_head as u32,
            buffer: self.buffer as u32,
            checksum,
        };
        Piece { checksum: crc32fast::hash(&piece.encode_to_vec()), ..piece }
    }
}

/// One layer of some of a request's blocks, which are ready to be sent.
#[derive(Clone, Debug)]
pub struct LayerBlocks {
    /// The cache group.
    pub group: GroupId,
    /// The layer within that group.
    pub layer: usize,
    /// The place of the first block in the request's block table.
    pub first: usize,
    /// The blocks in the sender's pool.
    pub blocks: Vec<BlockId>,
}

impl LayerBlocks {
    /// Divides the heads that `view` has of them into pieces.
    pub(crate) fn pieces(
        &self,
        view: &KvShard,
        ticket: &Ticket,
        is_large: bool,
    ) -> Vec<OutgoingPiece> {
        let step = pages_in_piece(view.store.page_bytes(), is_large);
        let piece = |(first, blocks): (usize, &[BlockId])| OutgoingPiece {
            part: Part {
                group: self.group,
                layer: self.layer,
                places: first..first + blocks.len(),
                first_head: view.first_head,
                buffer: 0,
            },
            store: Arc::clone(&view.store),
            blocks: blocks.into(),
            ticket: ticket.clone(),
        };
        (self.first..).step_by(step).zip(self.blocks.chunks(step)).map(piece).collect()
    }
}

/// A part, and where its pages lie on the sender.
pub struct OutgoingPiece {
    pub part: Part,
    pub store: Arc<dyn KvStore>,
    pub blocks: Vec<BlockId>,
    ticket: Ticket,
}

impl OutgoingPiece {
    pub fn bytes(&self) -> usize {
        self.blocks.len() * self.store.page_bytes()
    }

    /// Works out the checksum of its pages.
    pub fn header(&self) -> Result<Piece, DeviceError> {
        let checksum = self.store.checksum(self.part.layer, &self.blocks)?;
        Ok(self.part.sealed(&self.ticket, checksum))
    }
}
