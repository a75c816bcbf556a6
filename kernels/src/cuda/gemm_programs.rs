//! The programs that read a packed weight: their threads, shared memory and constants.

use super::limits::{HOPPER_SHARED_BYTES, LINE_BYTES, MAX_SHARED_BYTES, PIECE_BYTES, TILE_OUTPUTS};
use super::packing::{chunk_bytes, chunk_row_bytes};
use super::program::Program;
use super::quantized;
use super::role::Role;
use super::tiling::{Mma, Tiled, Tiling, Wgmma};
use crate::Format;

/// From so many rows on, a block's warps have work enough without summing its splits side by side.
const SERIAL_SPLIT_ROWS: usize = 64;

/// With fewer, no copy would be in flight while a block starts the next.
const LEAST_STAGES: usize = 3;

/// The dense GEMM for a weight whose sums have so many splits. Only those for few rows are compiled for that number.
pub fn dense(tiling: Tiling, format: Format, splits: usize) -> Program {
    let program = match tiling {
        Tiling::Mma(mma) if mma.rows < SERIAL_SPLIT_ROWS => {
            let name = format!("{}_k{splits}", tiling.shape());
            with_mma_pipeline("gemm_mma", &name, mma, format, splits)
        }
        Tiling::Mma(mma) => with_mma_pipeline("gemm_mma", &tiling.shape(), mma, format, 1),
        Tiling::Tiled(tiled) => self::tiled(tiled, format),
        Tiling::Wgmma(wgmma) => self::wgmma(wgmma, format),
    };
    program.with_role(Role::Gemm { format, rows: tiling.rows() })
}

pub fn grouped(mma: Mma, format: Format) -> Program {
    with_mma_pipeline("gemm_grouped", &Tiling::Mma(mma).shape(), mma, format, 1)
        .with_role(Role::GroupedGemm { format, rows: mma.rows })
}

/// The kernel that looks up tokens in a quantized weight.
pub fn embedding(format: Format) -> Program {
    for_format("embed_quantized", "rows", format, [128, 0], &[])
}

/// The bytes that a block reads for one chunk: those of its weights, and those of its rows.
fn block_chunk_bytes(tiling: Tiling, format: Format) -> usize {
    tiling.outputs() / TILE_OUTPUTS * chunk_bytes(format) + tiling.rows() * chunk_row_bytes(format)
}

fn with_mma_pipeline(stem: &str, name: &str, mma: Mma, format: Format, ways: usize) -> Program {
    let all_chunk_bytes = ways * block_chunk_bytes(Tiling::Mma(mma), format);
    let step = mma.step.min(MAX_SHARED_BYTES / LEAST_STAGES / all_chunk_bytes).max(1);
    let stage_bytes = step * all_chunk_bytes;
    let stages = mma.stages.min(MAX_SHARED_BYTES / stage_bytes);
    let defines = [
        ("WARPS_ACROSS", mma.across),
        ("TILES", mma.tiles),
        ("ROWS", mma.rows),
        ("STEP", step),
        ("STAGES", stages),
        ("WAYS", ways),
        ("SERIAL_SPLITS", (mma.rows >= SERIAL_SPLIT_ROWS).into()),
    ];
    for_format(stem, name, format, [32 * mma.across * ways, stages * stage_bytes], &defines)
        .with_stages(stages, stage_bytes)
}

fn tiled(tiled: Tiled, format: Format) -> Program {
    let Tiled { across, down, tiles, row_tiles, stages } = tiled;
    let tiling = Tiling::Tiled(tiled);
    let slab_bytes = (tiling.outputs() + tiling.rows()) * LINE_BYTES / 2;
    let defines = [
        ("WARPS_ACROSS", across),
        ("WARPS_DOWN", down),
        ("TILES", tiles),
        ("ROW_TILES", row_tiles),
        ("STAGES", stages),
    ];
    let block = [32 * across * down, stages * slab_bytes];
    for_format("gemm_tiled", &tiling.shape(), format, block, &defines)
        .with_stages(stages, slab_bytes)
}

fn wgmma(wgmma: Wgmma, format: Format) -> Program {
    let mbarrier_bytes = 2 * size_of::<u64>();
    let stage_bytes = block_chunk_bytes(Tiling::Wgmma(wgmma), format) + mbarrier_bytes;
    let stages = wgmma.stages.min(HOPPER_SHARED_BYTES / stage_bytes);
    // Several consumers take registers from a whole warpgroup of producers. One has enough as it is.
    let (producer_threads, consumer_registers, producer_registers) = match wgmma.warpgroups {
        1 => (32, 0, 0),
        2 => (128, 232, 40),
        _ => (128, 160, 32),
    };
    let threads = 128 * wgmma.warpgroups + producer_threads;
    let defines = [
        ("WARPGROUPS", wgmma.warpgroups),
        ("ROW_TILES", wgmma.rows / 8),
        ("STAGES", stages),
        ("THREADS", threads),
        ("CONSUMER_REGISTERS", consumer_registers),
        ("PRODUCER_REGISTERS", producer_registers),
    ];
    for_format(
        "gemm_wgmma",
        &Tiling::Wgmma(wgmma).shape(),
        format,
        [threads, stages * stage_bytes],
        &defines,
    )
    .with_stages(stages, stage_bytes)
}

fn for_format(
    stem: &str,
    name: &str,
    format: Format,
    block: [usize; 2],
    own: &[(&str, usize)],
) -> Program {
    let (format_name, of_scheme) = match format {
        Format::Plain(dtype) => (format!("{dtype:?}").to_lowercase(), Vec::new()),
        Format::Quantized(scheme) => (quantized::name(scheme), quantized::defines(scheme)),
    };
    let mut defines = vec![
        ("DTYPE", format.operands() as usize),
        ("QUANTIZED", matches!(format, Format::Quantized(_)).into()),
        ("TILE_CHUNK", chunk_bytes(format) / PIECE_BYTES),
    ];
    defines.extend(of_scheme.iter().map(|(name, value)| (&**name, *value)));
    defines.extend(own);
    Program::new(stem, &format!("_{name}_{format_name}"), block, &defines)
}
