//! The chunks of quantized weights, as `quantized.cuh` describes them.

use super::limits::{PIECE_BYTES, TILE_OUTPUTS, padded};
use crate::quant::{BLOCK, Code, Factor, Number, Part, Scheme};

pub const CHUNK_INPUTS: usize = 128;

/// The words of a chunk that each lane has.
fn code_words(code: Code) -> usize {
    match code.bits() {
        8 => 16,
        4 => 8,
        _ => 12,
    }
}

fn code_bytes(code: Code) -> usize {
    32 * code_words(code) * size_of::<u32>()
}

/// How many of a factor's numbers an output has in a chunk.
fn numbers(factor: Factor) -> usize {
    CHUNK_INPUTS.div_ceil(factor.span)
}

/// An even number of pieces, since TMA copies a chunk as two halves.
pub fn chunk_bytes(scheme: Scheme) -> usize {
    let factors = scheme.parts().map(|(_, factor)| numbers(factor) * factor.number.bytes());
    let bytes = code_bytes(scheme.code) + TILE_OUTPUTS * factors.sum::<usize>();
    bytes.next_multiple_of(2 * PIECE_BYTES)
}

/// The end of the name of a kernel that reads this scheme.
pub fn name(scheme: Scheme) -> String {
    let parts = scheme
        .parts()
        .map(|(part, Factor { number, span })| format!("_{part:?}_{number:?}_{}", span.ilog2()));
    format!("{:?}{}", scheme.code, String::from_iter(parts)).to_lowercase()
}

/// What a kernel has to know of a scheme.
pub fn defines(scheme: Scheme) -> Vec<(String, usize)> {
    const ABSENT: usize = 9;
    let shift = |part| scheme.factor(part).map(|factor| factor.span.ilog2() as usize);
    let least_shift = |parts: &[Part]| parts.iter().copied().filter_map(shift).min().unwrap_or(0);
    let fixed = [
        ("ABSENT", ABSENT),
        ("BITS", scheme.code.bits()),
        ("IS_FLOAT", matches!(scheme.code, Code::E2m1 | Code::E4m3).into()),
        ("SHIFT_OF_SCALES", least_shift(&[Part::Scale, Part::Multiplier, Part::Divisor])),
    ];
    let mut defines = Vec::from(fixed.map(|(name, value)| (name.to_string(), value)));
    for number in [Number::F32, Number::F16, Number::Bf16, Number::I8, Number::E4m3, Number::E8m0] {
        defines.push((format!("NUMBER_{number:?}").to_uppercase(), number as usize));
    }
    for part in Part::ALL {
        let number = scheme.factor(part).map_or(ABSENT, |factor| factor.number as usize);
        defines.push((format!("NUMBER_{part:?}").to_uppercase(), number));
        defines.push((format!("SHIFT_{part:?}").to_uppercase(), shift(part).unwrap_or(0)));
    }
    defines
}

/// Packs one chunk of the first 16 of `rows`. A missing row repeats the first, so that nothing divides by zero.
pub fn pack(scheme: Scheme, inputs: usize, rows: &[&[u8]], chunk: usize, to: &mut [u8]) {
    assert!(!scheme.is_rotated);
    let inputs = inputs.next_multiple_of(BLOCK);
    let rows: [_; TILE_OUTPUTS] =
        std::array::from_fn(|output| *rows.get(output).unwrap_or(&rows[0]));
    let (to_codes, mut to_factors) = to.split_at_mut(code_bytes(scheme.code));

    let codes = rows.map(|row| padded::<CHUNK_INPUTS>(Some(&row[..inputs]), chunk));
    let pieces = to_codes.as_chunks_mut::<PIECE_BYTES>().0;
    for lane in 0..32 {
        let words = lane_words(scheme.code, &codes[lane / 4 * 2..], lane % 4 * 2);
        for (piece, words) in words[..code_words(scheme.code)].as_chunks().0.iter().enumerate() {
            pieces[32 * piece + lane] = bytemuck::cast::<[u32; 4], _>(*words);
        }
    }

    let columns = scheme.columns(inputs);
    for (part, factor) in scheme.parts() {
        let size = factor.number.bytes();
        for index in 0..numbers(factor) {
            let input = (chunk * CHUNK_INPUTS + index * factor.span).min(inputs - 1);
            let at = inputs + columns[part as usize].start + input / factor.span * size;
            let to = to_factors.split_off_mut(..TILE_OUTPUTS * size).expect("the chunk has room");
            for (to, row) in to.chunks_mut(size).zip(rows) {
                to.iter_mut().zip(&row[at..]).for_each(|(to, from)| *to = *from);
            }
        }
    }
}

/// The inverse of `Codes::values`, for the lane whose inputs start at `first` in the first two `outputs`.
fn lane_words(code: Code, outputs: &[[u8; CHUNK_INPUTS]], first: usize) -> [u32; 16] {
    let mut words = [0; 16];
    for operand in 0..8 {
        for half in 0..2 {
            let input = 16 * operand + 8 * half + first;
            // Two neighbouring codes of each output, one in each half of a word.
            let [even, odd] = [0, 1].map(|output| {
                u32::from(outputs[output][input]) | u32::from(outputs[output][input + 1]) << 16
            });
            match code {
                Code::U8 | Code::E4m3 => words[2 * operand + half] = even | odd << 8,
                Code::U4 => words[operand] |= (even | odd << 4) << (8 * half),
                Code::U5 | Code::U6 => {
                    words[operand] |= (even & 0x000f_000f | odd << 2 & 0x00f0_00f0) << (8 * half);
                    let rest = even & 0x0030_0030 | odd << 2 & 0x000c_000c;
                    words[8 + operand / 2] |= rest.rotate_left((operand % 2 * 8 + 4 * half) as u32);
                }
                Code::E2m1 => {
                    words[operand] |= place_e2m1(even, 2 * half) | place_e2m1(odd, 2 * half + 1)
                }
            }
        }
    }
    words
}

fn place_e2m1(codes: u32, place: usize) -> u32 {
    let as_bf16 = codes << 12 & 0x8000_8000 | codes << 6 & 0x01c0_01c0;
    match place {
        0..3 => as_bf16 >> (3 * place),
        _ => {
            (as_bf16 & 0x8000_8000) >> 1
                | (as_bf16 & 0x0100_0100) << 5
                | (as_bf16 & 0x00c0_00c0) << 4
        }
    }
}
