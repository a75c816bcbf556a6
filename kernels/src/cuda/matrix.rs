//! A packed weight, and the order of its sums.

use std::sync::Arc;

use super::driver::Memory;
use super::launch::Kernel;
use super::packing::Tiles;
use super::tiling::{Size, Variant};
use super::variants::Variants;
use crate::{HostMatrix, Portion, Weight};

/// A packed weight.
pub struct Matrix {
    pub(super) inputs: usize,
    pub(super) is_gated: bool,
    pub(super) portion: Portion,
    pub(super) pieces: Vec<Piece>,
}

/// The rows of a weight in the order of its packed outputs. Each gate comes just before what it gates.
pub(super) fn gated_rows<'a>(gate: HostMatrix<'a>, up: HostMatrix<'a>) -> Vec<&'a [u8]> {
    assert!(gate.is_like(&up));
    gate.rows().zip(up.rows()).flat_map(|(gate, up)| [gate, up]).collect()
}

/// A run of outputs that are stored alike.
pub(super) struct Piece {
    /// Doubled if the weight is gated.
    pub(super) outputs: usize,
    /// How many all ranks have of these outputs.
    pub(super) whole_outputs: usize,
    /// That under which it is tuned.
    pub(super) shape: Weight,
    pub(super) tiles: Tiles,
    pub(super) splits: usize,
    /// The input that each weight of a row belongs to, with the kernel that applies this order.
    pub(super) order: Option<(Arc<Memory>, Arc<Kernel>)>,
    /// What looks up a token, if the weight is quantized.
    pub(super) embedding: Option<Arc<Kernel>>,
    /// Each allowed variant of the GEMM, with its kernel.
    pub(super) gemms: Variants<(Variant, Arc<Kernel>)>,
}

impl Matrix {
    pub(super) fn outputs(&self) -> usize {
        self.pieces.iter().map(|piece| piece.outputs).sum()
    }
}

impl Piece {
    /// The size of its GEMM with so many rows.
    pub(super) fn size(&self, rows: usize) -> Size {
        Size { rows, outputs: self.outputs, chunks: self.tiles.chunks, splits: self.splits }
    }
}
