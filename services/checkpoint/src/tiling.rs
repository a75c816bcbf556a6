//! The order in which Qwen3.5's GGUF files have the delta rule's value heads.
//!
//! Transformers groups value heads by their key head. These files tile them instead: the first value head of
//! every key head, then the second of each, and so on.

use std::ops::Range;

use tandem_kernels::DeltaHeads;

/// One dimension of a tensor, which ends in tiled value heads.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub heads: DeltaHeads,
    /// The indices before the value heads, which are where they belong.
    pub first: usize,
    /// The indices that each value head has.
    pub each: usize,
}

impl Tiling {
    fn stored_index(self, index: usize) -> usize {
        let Some(among_values) = index.checked_sub(self.first) else { return index };
        let head = among_values / self.each;
        let group = self.heads.group();
        let tiled_head = head % group * self.heads.key + head / group;
        self.first + tiled_head * self.each + among_values % self.each
    }

    /// Where some `indices` of the grouped order are stored, piece by piece.
    pub fn stored(self, indices: Range<usize>) -> Vec<Range<usize>> {
        let stored = Vec::from_iter(indices.map(|index| self.stored_index(index)));
        let pieces = stored.chunk_by(|index, next| index + 1 == *next);
        pieces.map(|piece| piece[0]..piece[0] + piece.len()).collect()
    }

    /// For each stored index, the one that it has in the grouped order.
    pub fn order(self) -> Vec<u32> {
        let mut order = vec![0; self.first + self.heads.value * self.each];
        (0..order.len()).for_each(|index| order[self.stored_index(index)] = index as u32);
        order
    }
}

/// Which dimension of a tensor is tiled.
#[derive(Clone, Copy)]
pub enum Tiled {
    Rows(Tiling),
    /// Those of a matrix, or the values of a vector.
    Columns(Tiling),
    /// Columns of which a quantized block spans several heads. They stay where they are, and the GEMM
    /// gathers its inputs in their order.
    Inputs(Tiling),
}
