//! The unit that is moved, checked and counted.

use std::ops::Range;

use prost::Message;
use tandem_domain::GroupId;
use tandem_proto::internal::{Piece, Ticket};

/// Small enough to be still in the cache when it is checked.
const PIECE_BYTES: usize = 512 << 10;
/// A GPU and an RDMA card each pay a round trip for a piece, so theirs are larger.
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
}

impl Part {
    pub fn of(piece: &Piece) -> Self {
        let group = GroupId(piece.group as usize);
        let first = piece.first_block as usize;
        let places = first..first + piece.blocks as usize;
        Self { group, layer: piece.layer as usize, places, first_head: piece.first_head as usize }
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
            checksum,
        };
        Piece { checksum: crc32fast::hash(&piece.encode_to_vec()), ..piece }
    }
}
