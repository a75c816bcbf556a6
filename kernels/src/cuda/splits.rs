//! Split-K: into how many parts a GEMM's sums are divided.
//!
//! This fixes the order of every sum, so it depends on nothing but the whole tensor's format and shape.

use super::limits::TILE_OUTPUTS;
use super::packing::chunks;
use crate::{Format, Portion, Weight};

/// The splits of a weight that has more than one.
pub const MOST_SPLITS: usize = 4;

/// A tile's sum is one chain of instructions, so a weight with few tiles and long rows is split to
/// keep the memory busy.
pub fn splits(weight: Weight) -> usize {
    let outputs = match weight.portion {
        // These two write 16 bits, so their output cannot hold a sum between splits.
        _ if weight.is_gated => return 1,
        Portion::Leaf => return 1,
        Portion::Whole => weight.outputs,
        Portion::Outputs { of, .. } => of,
    };
    let tiles = outputs.div_ceil(TILE_OUTPUTS);
    let chunks = chunks(weight.format, weight.inputs);
    let is_split = match weight.format {
        Format::Plain(_) => tiles <= 128 && chunks >= 32 && chunks.is_multiple_of(MOST_SPLITS),
        // A chunk has twice the inputs in fewer bytes, and takes more instructions.
        Format::Quantized(_) => tiles <= 512 && chunks >= 16,
    };
    if is_split { MOST_SPLITS } else { 1 }
}
