//! Quantized weights in the layout that `quantized.cuh` describes, and their kernels.

use std::sync::Arc;

use super::device::Device;
use super::driver::Memory;
use super::lane::Lane;
use super::launch::Kernel;
use super::program::Program;
use super::tiling::TILE_OUTPUTS;
use crate::quant::{BLOCK, Code, Number, Part, Scheme};
use crate::{DeviceError, Dtype, HostMatrix};

/// The tiles and the rows that a block takes: for few rows, and for many.
pub const BLOCKS: [[usize; 2]; 2] = [[1, 16], [2, 64]];

/// Bytes that all lanes have in one piece of a chunk.
const PIECE_BYTES: usize = 32 * 16;

/// Outputs of one scheme.
pub struct Quantized {
    pub codes: Arc<Memory>,
    pub factors: Arc<Memory>,
    /// In one row.
    pub factor_bytes: usize,
    /// With the kernel that applies it.
    pub order: Option<(Arc<Memory>, Arc<Kernel>)>,
    /// As [`programs`] lists them.
    pub kernels: Vec<Arc<Kernel>>,
}

/// A product for each of [`BLOCKS`], then the embedding.
pub fn programs(scheme: Scheme) -> [Program; 3] {
    const ABSENT: usize = 9;
    let define = |name: String, value: usize| (name.to_uppercase(), value);
    let numbers = [Number::F32, Number::F16, Number::Bf16, Number::I8, Number::E4m3];
    let mut defines =
        Vec::from_iter(numbers.map(|number| define(format!("NUMBER_{number:?}"), number as usize)));
    let mut variant = format!("_{:?}", scheme.code);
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
    ];
    let defines =
        Vec::from_iter(defines.iter().map(|(name, value)| (&**name, *value)).chain(common));
    let variant = variant.to_lowercase();
    let [few, many] = BLOCKS.map(|[tiles, rows]| {
        let defines = [&defines[..], &[("TILES", tiles), ("ROW_TILES", rows / 8)]].concat();
        let shared_bytes = tiles * rows / 8 * 256 * size_of::<[f32; 4]>();
        Program::new(
            "product_quantized",
            &format!("_{rows}{variant}"),
            [256, shared_bytes],
            &defines,
        )
    });
    [few, many, Program::new("embed_quantized", &variant, [64, 0], &defines)]
}

impl Quantized {
    /// Packs one row for each output.
    pub fn pack(
        (device, lane): (&Device, &mut Lane),
        scheme: Scheme,
        like: HostMatrix<'_>,
        rows: &[&[u8]],
    ) -> Result<Self, DeviceError> {
        assert!(!scheme.is_rotated);
        let (blocks, bits) = (like.inputs.div_ceil(BLOCK), scheme.code.bits());
        let (chunks, pieces) =
            (blocks.div_ceil(4), if bits == 8 { 4 } else { 2 + usize::from(bits > 4) });
        let (tiles, factor_bytes) =
            (rows.len().div_ceil(TILE_OUTPUTS), scheme.factor_bytes(like.inputs));
        let bytes = tiles * chunks * pieces * PIECE_BYTES;
        let codes = Memory::new(&device.context, bytes)?;
        lane.write(&codes, bytes, |offset, buffer| {
            for (unit, to) in (offset / 16..).zip(buffer.as_chunks_mut().0) {
                let (lane, piece, chunk) = (unit % 32, unit / 32 % pieces, unit / 32 / pieces);
                let block = chunk % chunks * 4 + lane % 4;
                let of_output = |output: usize| {
                    let row = rows
                        .get(chunk / chunks * TILE_OUTPUTS + lane / 4 * 2 + output)
                        .filter(|_| block < blocks);
                    row.map_or(&[0; BLOCK], |row| &row.as_chunks().0[block])
                };
                *to = pack_piece(bits, piece, [0, 1].map(of_output));
            }
        })?;
        let mut factors = vec![0; tiles * TILE_OUTPUTS * factor_bytes];
        for (rows, to) in
            rows.chunks(TILE_OUTPUTS).zip(factors.chunks_mut(TILE_OUTPUTS * factor_bytes))
        {
            let rows: [_; TILE_OUTPUTS] =
                std::array::from_fn(|at| rows.get(at).copied().unwrap_or_default());
            scheme.interleave(&rows, like.inputs, to);
        }
        let mut upload = |bytes: &[u8]| {
            let memory = Memory::new(&device.context, bytes.len())?;
            lane.write_bytes(&memory, bytes).map(|()| memory)
        };
        let factors = upload(&factors)?;
        let order = like.order.map(|order| {
            Ok::<_, DeviceError>((
                upload(bytemuck::cast_slice(order))?,
                device.kernels(&[Program::reorder()])?.remove(0),
            ))
        });
        Ok(Self {
            codes,
            factors,
            factor_bytes,
            order: order.transpose()?,
            kernels: device.kernels(&programs(scheme))?,
        })
    }
}

fn pack_piece(bits: usize, piece: usize, blocks: [&[u8; BLOCK]; 2]) -> [u8; 16] {
    let bits_of = |word: usize| {
        blocks[word % 2]
            .iter()
            .rev()
            .fold(0u32, |all, code| all << 1 | u32::from(code >> (4 + word / 2) & 1))
    };
    match (bits, piece) {
        (8, _) => blocks[piece / 2].as_chunks().0[piece % 2],
        (_, 2) => bytemuck::cast::<[u32; 4], _>(std::array::from_fn(bits_of)),
        _ => std::array::from_fn(|at| blocks[piece][2 * at] & 15 | blocks[piece][2 * at + 1] << 4),
    }
}
