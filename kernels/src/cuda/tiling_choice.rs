//! Which variant of a GEMM should be fastest.

use super::tiling::{SLAB_BYTES, Size, Tiling, Variant};

/// The index of that variant on a GPU with this many multiprocessors.
pub fn choose(
    variants: impl Iterator<Item = Variant> + Clone,
    size: Size,
    multiprocessors: usize,
) -> usize {
    let variants = variants.enumerate();
    // With so few rows, reading the weight is all that takes time.
    let is_skinny_fit = |variant: &Variant| {
        matches!(variant.tiling, Tiling::Skinny { .. } | Tiling::Quantized { .. })
            && variant.tiling.rows() >= size.rows
    };
    let skinny = variants.clone().find(|(_, variant)| is_skinny_fit(variant));
    let cheapest = || variants.min_by_key(|(_, variant)| cycles(*variant, size, multiprocessors));
    skinny.or_else(cheapest).expect("a weight has variants").0
}

/// An estimate for the busiest multiprocessor. A cycle does 1,024 multiply-adds with `mma` and twice
/// as many with `wgmma`, and brings 32 bytes from the L2 cache, or 48 with TMA.
fn cycles(variant: Variant, size: Size, multiprocessors: usize) -> usize {
    const ROUND_TRIP: usize = 600;
    let tiling = variant.tiling;
    let sums = tiling.outputs() * tiling.rows();
    let slab_bytes = (tiling.outputs() + tiling.rows()) * SLAB_BYTES;
    let (multiply, fetch) = match tiling {
        Tiling::Wgmma { .. } => (sums / 64, slab_bytes / 48),
        _ => (sums / 32, slab_bytes / 32),
    };
    let slab = multiply.max(fetch) + multiply.min(fetch) / 4;
    let blocks_per_place = variant.blocks_per_place(size);
    // Trips of a block's sums to memory and back.
    let trips = match tiling {
        Tiling::Tiled { .. } if blocks_per_place > 1 => 3,
        Tiling::Tiled { .. } => size.splits,
        Tiling::Wgmma { tiles, row_tiles, .. } if tiles * row_tiles > 16 => size.splits,
        _ => 1,
    };
    let block = size.slabs / blocks_per_place * slab + trips * (ROUND_TRIP + sums / 4);
    (tiling.places(size) * blocks_per_place).div_ceil(multiprocessors) * block
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Format;

    #[test]
    fn the_choice_gives_half_the_multiprocessors_or_more_work_at_an_8b_models_shapes() {
        let weights = [(6144, 128, 2), (4096, 128, 2), (28_672, 128, 1), (4096, 448, 4)];
        for (capability, multiprocessors) in [(80, 108), (90, 132)] {
            let variants = Variant::all(Format::BF16, capability);
            for (outputs, slabs, splits) in weights {
                for rows in [1, 8, 32, 64, 128, 256, 512, 2048] {
                    let size = Size { rows, outputs, slabs, splits };
                    let variant = variants[choose(variants.iter().copied(), size, multiprocessors)];
                    let blocks = variant.tiling.places(size) * variant.blocks_per_place(size);
                    assert!(2 * blocks >= multiprocessors, "{size:?}: {}", variant.name());
                    let is_skinny = matches!(variant.tiling, Tiling::Skinny { .. });
                    assert_eq!(is_skinny, rows <= 32, "{size:?}");
                }
            }
        }
    }
}
