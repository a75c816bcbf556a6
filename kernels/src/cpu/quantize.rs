//! Quantizes weights while they are loaded. Every instruction set gives the same bytes.

#![allow(clippy::needless_range_loop, reason = "indices name the lanes of a vector")]

use half::f16;

use super::Cpu;
use super::simd::vectorised;
use crate::HostMatrix;
use crate::math::{LANES, ROUND};
use crate::quant::{BLOCK, Code, Number, Scheme, rotate};

/// Scales that are tried for each block.
const TRIALS: usize = 10;

/// Blocks side by side, one to a lane.
type Blocks = [[f32; LANES]; BLOCK];

/// The scheme that [`Cpu::quantize`] gives for whole-number codes of this size.
pub fn own_scheme(code: Code, is_rotated: bool) -> Scheme {
    let mut scheme = Scheme::new(code, Number::F16, BLOCK);
    scheme.is_rotated = is_rotated;
    scheme
}

impl Cpu {
    /// The rows of `weight` in an [`own_scheme`].
    pub fn quantize(&self, weight: HostMatrix<'_>, scheme: Scheme) -> Vec<u8> {
        assert!(
            scheme == own_scheme(scheme.code, scheme.is_rotated)
                && !matches!(scheme.code, Code::E2m1 | Code::E4m3)
        );
        let row_bytes = scheme.row_bytes(weight.inputs);
        let mut rows = vec![0; weight.rows().len() * row_bytes];
        // Rows go in runs whose blocks fill the lanes, however short they are.
        self.pool.for_chunks(&mut rows, LANES * row_bytes, |chunk, rows| {
            let mut values = Vec::new();
            for row in weight.rows().skip(chunk * LANES).take(LANES) {
                values.extend(weight.format.decode(row, weight.inputs));
                values.resize(values.len().next_multiple_of(BLOCK), 0.0);
            }
            vectorised!(self.vectors, |simd| fill(
                scheme,
                values.as_chunks_mut().0,
                rows,
                row_bytes
            ));
        });
        rows
    }
}

#[inline(always)]
fn fill(scheme: Scheme, blocks: &mut [[f32; BLOCK]], rows: &mut [u8], row_bytes: usize) {
    let in_row = row_bytes / (BLOCK + 2);
    let middle = f32::from(scheme.code.middle());
    for (chunk, blocks) in blocks.chunks_mut(LANES).enumerate() {
        let mut lanes: Blocks = [[0.0; LANES]; BLOCK];
        for (lane, block) in blocks.iter_mut().enumerate() {
            if scheme.is_rotated {
                rotate(block);
            }
            (0..BLOCK).for_each(|i| lanes[i][lane] = block[i]);
        }
        // Rotation has evened a block out. Without it, large weights are the ones that matter.
        let steps = best_scales(&lanes, middle, !scheme.is_rotated)
            .map(|scale| f16::from_f32_const(scale).to_f32_const());
        let scales = if scheme.is_rotated { steps } else { unshrunk(&lanes, steps, middle) };
        for (lane, block) in blocks.iter().enumerate() {
            let number = chunk * LANES + lane;
            let row = &mut rows[number / in_row * row_bytes..];
            let at = number % in_row;
            let scale = f16::from_f32_const(scales[lane]);
            let gain = inverse(steps[lane]);
            row[in_row * BLOCK + 2 * at..][..2].copy_from_slice(&scale.to_le_bytes());
            for (code, x) in row[at * BLOCK..][..BLOCK].iter_mut().zip(block) {
                *code = (level(x * gain, middle) + (ROUND + middle)).to_bits() as u8;
            }
        }
    }
}

#[inline(always)]
fn inverse(x: f32) -> f32 {
    if x.abs() > 1e-30 { 1.0 / x } else { 0.0 }
}

/// The nearest whole number that a code can be.
#[inline(always)]
fn level(x: f32, middle: f32) -> f32 {
    let x = if x > -middle { x } else { -middle };
    (if x < middle - 1.0 { x } else { middle - 1.0 }) + ROUND - ROUND
}

/// Tries several places near the lowest code for each block's largest value, fits a scale to each
/// rounding by least squares, and keeps the one with the least error. If it `favours_large`, an error
/// counts by the square of its value plus the block's mean square.
#[inline(always)]
fn best_scales(blocks: &Blocks, middle: f32, favours_large: bool) -> [f32; LANES] {
    let [mut peaks, mut totals, mut norms] = [[0.0f32; LANES]; 3];
    for values in blocks {
        for l in 0..LANES {
            peaks[l] = if values[l].abs() > peaks[l].abs() { values[l] } else { peaks[l] };
            totals[l] += values[l] * 0.0;
            norms[l] += values[l] * values[l];
        }
    }
    let mut counts: Blocks = [[1.0; LANES]; BLOCK];
    if favours_large {
        for (counts, values) in counts.iter_mut().zip(blocks) {
            for l in 0..LANES {
                counts[l] = norms[l] / BLOCK as f32 + values[l] * values[l];
            }
        }
    }
    // A weight that is not finite leaves a NaN here, which no trial replaces.
    let mut scales = totals;
    let mut best = totals;
    // With few codes it can pay to clip the largest value. With many, trials differ by luck, and
    // have to lie further apart.
    let (first, apart) = if middle < 16.0 { (0.9, 0.25) } else { (0.4, middle.sqrt() / 18.0) };
    for trial in 0..TRIALS {
        let mut gains = [0.0; LANES];
        for l in 0..LANES {
            gains[l] = -(middle + first - apart * trial as f32) * inverse(peaks[l]);
        }
        let mut gemms = [0.0f32; LANES];
        let mut squares = [0.0f32; LANES];
        for (values, counts) in blocks.iter().zip(&counts) {
            for l in 0..LANES {
                let level = level(values[l] * gains[l], middle);
                gemms[l] += level * values[l] * counts[l];
                squares[l] += level * level * counts[l];
            }
        }
        let (gemms, squares) = std::hint::black_box((gemms, squares));
        for l in 0..LANES {
            let scale = gemms[l] * inverse(squares[l]);
            let is_better = scale * gemms[l] > best[l];
            scales[l] = if is_better { scale } else { scales[l] };
            best[l] = if is_better { scale * gemms[l] } else { best[l] };
        }
    }
    scales
}

/// Least squares shrink every block a little, which adds up over the layers. Under these scales,
/// a block that was rounded to `steps` errs only at right angles to itself.
#[inline(always)]
fn unshrunk(blocks: &Blocks, steps: [f32; LANES], middle: f32) -> [f32; LANES] {
    let gains = steps.map(inverse);
    let [mut norms, mut gemms] = [[0.0f32; LANES]; 2];
    for values in blocks {
        for l in 0..LANES {
            norms[l] += values[l] * values[l];
            gemms[l] += values[l] * level(values[l] * gains[l], middle);
        }
    }
    std::array::from_fn(|l| norms[l] * inverse(gemms[l]))
}
