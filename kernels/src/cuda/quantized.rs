//! Quantized weights in the layout that `quantized.cuh` describes, and their kernels.

use std::sync::Arc;

use super::device::DeviceContext;
use super::driver::{Context, Memory};
use super::launch::Kernel;
use super::limits::{HOPPER, TILE_OUTPUTS};
use super::program::Program;
use super::stream_context::StreamContext;
use crate::quant::{BLOCK, Code, Factor, Number, Part, Scheme};
use crate::{DeviceError, Dtype, HostMatrix};

/// The parts in which every sum is taken.
pub const SPLITS: usize = 8;

/// Bytes that all lanes have in one piece of a chunk.
const PIECE_BYTES: usize = 32 * 16;

/// Outputs of one scheme.
pub struct Quantized {
    pub tiles: QuantizedTiles,
    /// With the kernel that applies it.
    pub order: Option<(Arc<Memory>, Arc<Kernel>)>,
    pub embedding: Arc<Kernel>,
    /// What prepares the rows for `wgmma`, on a GPU that has it.
    pub interleave: Option<Arc<Kernel>>,
}

/// What a kernel has to know of a weight's format.
pub struct SchemeDefines {
    /// The end of the kernel's name.
    pub name: String,
    pub defines: Vec<(String, usize)>,
    /// The shared memory that one tile takes in a stage.
    pub tile_bytes: usize,
}

fn pieces(bits: usize) -> usize {
    match bits {
        8 => 4,
        4 => 2,
        _ => 3,
    }
}

/// The 32-bit words in which a lane finds the factors of one block of two outputs.
fn factor_words(scheme: Scheme) -> usize {
    let words =
        |factor: Factor| (2 * factor.number.bytes()).div_ceil(4) * BLOCK.div_ceil(factor.span);
    scheme.parts().map(|(_, factor)| words(factor)).sum()
}

pub fn defines(scheme: Scheme) -> SchemeDefines {
    const ABSENT: usize = 9;
    let define = |name: String, value: usize| (name.to_uppercase(), value);
    let numbers = [Number::F32, Number::F16, Number::Bf16, Number::I8, Number::E4m3, Number::E8m0];
    let mut defines =
        Vec::from_iter(numbers.map(|number| define(format!("NUMBER_{number:?}"), number as usize)));
    let mut variant = format!("{:?}", scheme.code);
    for part in Part::ALL {
        let known = scheme
            .factor(part)
            .map(|factor| [factor.number as usize, factor.span.ilog2() as usize]);
        let [number, shift] = known.unwrap_or([ABSENT, 0]);
        defines.extend([
            define(format!("NUMBER_{part:?}"), number),
            define(format!("SHIFT_{part:?}"), shift),
        ]);
        variant.extend(
            scheme.factor(part).map(|factor| format!("_{part:?}_{:?}_{shift}", factor.number)),
        );
    }
    let is_float = matches!(scheme.code, Code::E2m1 | Code::E4m3).into();
    let common = [
        ("ABSENT", ABSENT),
        ("BITS", scheme.code.bits()),
        ("IS_FLOAT", is_float),
        ("DTYPE", Dtype::Bf16 as usize),
        ("QUANTIZED", 1),
        ("QUANTIZED_SPLITS", SPLITS),
        ("FACTOR_WORDS", factor_words(scheme)),
    ];
    defines.extend(common.map(|(name, value)| (name.into(), value)));
    let tile_bytes = pieces(scheme.code.bits()) * PIECE_BYTES + factor_words(scheme) * 32 * 4;
    SchemeDefines { name: variant.to_lowercase(), defines, tile_bytes }
}

pub fn embedding_program(scheme: Scheme) -> Program {
    let SchemeDefines { name, defines, .. } = defines(scheme);
    let defines = Vec::from_iter(defines.iter().map(|(name, value)| (&**name, *value)));
    Program::new("embed_quantized", &format!("_{name}"), [64, 0], &defines)
}

/// The codes and the factors of some tiles.
pub struct QuantizedTiles {
    pub codes: Arc<Memory>,
    pub factors: Arc<Memory>,
    /// In one row.
    pub factor_bytes: usize,
    scheme: Scheme,
    inputs: usize,
}

impl QuantizedTiles {
    /// Room for so many tiles.
    pub fn new(
        context: &Arc<Context>,
        scheme: Scheme,
        inputs: usize,
        tiles: usize,
    ) -> Result<Self, DeviceError> {
        assert!(!scheme.is_rotated);
        let factor_bytes = scheme.factor_bytes(inputs);
        let codes = Memory::new(context, tiles * Self::code_bytes(scheme, inputs))?;
        let factors = Memory::new(context, tiles * TILE_OUTPUTS * factor_bytes)?;
        Ok(Self { codes, factors, factor_bytes, scheme, inputs })
    }

    /// In one tile.
    fn code_bytes(scheme: Scheme, inputs: usize) -> usize {
        inputs.div_ceil(4 * BLOCK) * pieces(scheme.code.bits()) * PIECE_BYTES
    }

    /// Packs one row for each output from `first_tile` on.
    pub fn fill(
        &self,
        stream_context: &mut StreamContext,
        first_tile: usize,
        rows: &[&[u8]],
    ) -> Result<(), DeviceError> {
        let Self { scheme, inputs, .. } = *self;
        let blocks = inputs.div_ceil(BLOCK);
        let chunks = blocks.div_ceil(4);
        let bits = scheme.code.bits();
        let pieces = pieces(bits);
        let tiles = rows.len().div_ceil(TILE_OUTPUTS);
        let code_bytes = Self::code_bytes(scheme, inputs);
        let bytes = first_tile * code_bytes..(first_tile + tiles) * code_bytes;
        stream_context.write(&self.codes, bytes, |offset, buffer| {
            for (unit, to) in (offset / 16..).zip(buffer.as_chunks_mut().0) {
                let lane = unit % 32;
                let piece = unit / 32 % pieces;
                let chunk = unit / 32 / pieces;
                let block = chunk % chunks * 4 + lane % 4;
                let of_output = |output: usize| {
                    let row = rows.get(chunk / chunks * TILE_OUTPUTS + lane / 4 * 2 + output);
                    row.filter(|_| block < blocks)
                        .map_or(&[0; BLOCK], |row| &row.as_chunks().0[block])
                };
                *to = pack_piece(bits, piece, [0, 1].map(of_output));
            }
        })?;
        let tile_factor_bytes = TILE_OUTPUTS * self.factor_bytes;
        let mut factors = vec![0; tiles * tile_factor_bytes];
        for (rows, to) in rows.chunks(TILE_OUTPUTS).zip(factors.chunks_mut(tile_factor_bytes)) {
            let rows: [_; TILE_OUTPUTS] =
                std::array::from_fn(|at| rows.get(at).copied().unwrap_or_default());
            scheme.interleave(&rows, inputs, to);
        }
        stream_context.write_bytes_at(&self.factors, first_tile * tile_factor_bytes, &factors)
    }
}

impl Quantized {
    /// Packs one row for each output.
    pub fn pack(
        device: &DeviceContext,
        stream_context: &mut StreamContext,
        scheme: Scheme,
        like: HostMatrix<'_>,
        rows: &[&[u8]],
    ) -> Result<Self, DeviceError> {
        let count = rows.len().div_ceil(TILE_OUTPUTS);
        let tiles = QuantizedTiles::new(&device.context, scheme, like.inputs, count)?;
        tiles.fill(stream_context, 0, rows)?;
        let mut upload = |bytes: &[u8]| {
            let memory = Memory::new(&device.context, bytes.len())?;
            stream_context.write_bytes(&memory, bytes).map(|()| memory)
        };
        let order = like.order.map(|order| {
            Ok::<_, DeviceError>((
                upload(bytemuck::cast_slice(order))?,
                device.kernel(Program::reorder())?,
            ))
        });
        Ok(Self {
            tiles,
            order: order.transpose()?,
            embedding: device.kernel(embedding_program(scheme))?,
            interleave: (device.gpu.capability == HOPPER)
                .then(|| device.kernel(Program::interleave_blocks()))
                .transpose()?,
        })
    }
}

/// One lane's part of a piece, from its block of each of two outputs.
fn pack_piece(bits: usize, piece: usize, blocks: [&[u8; BLOCK]; 2]) -> [u8; 16] {
    let words = std::array::from_fn(|word| match (bits, piece) {
        (8, _) => pack_word::<4>(&blocks[piece / 2][16 * (piece % 2) + 4 * word..], 0),
        (_, 2) => pack_word::<16>(&blocks[word / 2][16 * (word % 2)..], 4),
        _ => pack_word::<8>(&blocks[piece][8 * word..], 0),
    });
    bytemuck::cast::<[u32; 4], _>(words)
}

/// Equal fields of the first `COUNT` codes, from bit `lowest` of each on. Even codes fill the low half.
fn pack_word<const COUNT: usize>(codes: &[u8], lowest: usize) -> u32 {
    let bits = 32 / COUNT;
    let field = |code: u8| u32::from(code >> lowest) & ((1 << bits) - 1);
    let placed = |(at, code): (usize, &u8)| field(*code) << (at % 2 * 16 + at / 2 * bits);
    codes[..COUNT].iter().enumerate().map(placed).sum()
}
