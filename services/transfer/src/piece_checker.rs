//! What a receiver checks of each piece, whatever carries its pages.

use std::sync::Arc;

use tandem_domain::PerGroup;
use tandem_proto::internal::{Piece, Ticket};

use crate::TransferError;
use crate::link::violation;
use crate::piece::{Part, pages_in_piece};
use crate::recv_lease::RouteLease;

/// Checks the pieces of one route.
#[derive(Clone)]
pub struct PieceChecker {
    pub lease: Arc<RouteLease>,
    pub ticket: Ticket,
    /// For each cache group that was asked for, the leading tokens that are here already.
    pub held: PerGroup<Option<usize>>,
}

impl PieceChecker {
    /// Nothing is sized by a header before this has passed. Earlier pieces may still be in flight, so the
    /// lease checks a piece's place only when it lends the blocks.
    pub fn admit(&self, header: &Piece) -> Result<Part, TransferError> {
        if header.ticket.as_ref() != Some(&self.ticket) {
            return Err(violation("a frame that is no piece of this request"));
        }
        let part = Part::of(header);
        if self.held.get(part.group).is_none_or(Option::is_none) {
            let what = format!("it did not ask for cache group {}", part.group.0);
            return Err(TransferError::Mismatch(what));
        }
        let most_pages = pages_in_piece(self.lease.page_bytes(&part)?, true);
        if !(1..=most_pages).contains(&part.places.len()) {
            return Err(violation("an empty or oversized piece"));
        }
        Ok(part)
    }

    /// Counts a piece as arrived if the pages in its blocks have its header's checksum.
    pub fn verify(&self, header: &Piece) -> Result<(), TransferError> {
        let part = Part::of(header);
        self.lease.complete(&part, |store, blocks| {
            let checksum = store.checksum(part.layer, blocks)?;
            let is_intact = part.sealed(&self.ticket, checksum) == *header;
            is_intact.then_some(()).ok_or(TransferError::Checksum)
        })
    }
}
