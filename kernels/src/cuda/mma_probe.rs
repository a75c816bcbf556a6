//! Single `mma` instructions on chosen operands, to record how a GPU's tensor cores round.

use fastrand::Rng;

use super::Cuda;
use super::driver::Memory;
use super::launch::arguments;
use super::program::Program;
use crate::{DeviceError, Dtype};

/// Rows of `a` and of `c`.
pub const ROWS: usize = 16;
/// Columns of `b` and of `c`.
pub const COLUMNS: usize = 8;
/// Bytes in a row of `a`, and in a column of `b`.
pub const DEPTH_BYTES: usize = 32;

/// The operands of `d = a b + c` for some samples, end to end and little-endian.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operands {
    /// The precision of `a` and `b`. With fp32 the instruction is the one for tf32.
    pub dtype: Dtype,
    /// Row by row.
    pub a: Vec<u8>,
    /// Column by column.
    pub b: Vec<u8>,
    /// Row by row, in fp32.
    pub c: Vec<u8>,
}

/// How the values of one sample are drawn. Signs and fractions are uniform.
#[derive(Clone, Copy)]
struct Distribution {
    /// The middle of the exponents, as a percentage of the largest that a precision has.
    exponent_percent: i32,
    /// How far an exponent may lie from that middle.
    spread: i32,
    /// So many of 256 values are zero.
    zeros: u8,
    /// So many of 256 are infinite or NaN.
    non_finite: u8,
}

const NEAR_ONE: Distribution =
    Distribution { exponent_percent: 0, spread: 1, zeros: 0, non_finite: 0 };

/// Each shows another part of the rounding. Samples take them in turn.
const DISTRIBUTIONS: [Distribution; 8] = [
    // Carries and cancellation.
    NEAR_ONE,
    // The bits that alignment keeps.
    Distribution { spread: 6, ..NEAR_ONE },
    Distribution { spread: 14, zeros: 192, ..NEAR_ONE },
    // Subnormal results, and subnormal factors.
    Distribution { exponent_percent: -54, spread: 4, zeros: 32, ..NEAR_ONE },
    Distribution { exponent_percent: -100, spread: 3, zeros: 32, ..NEAR_ONE },
    // Overflow.
    Distribution { exponent_percent: 49, spread: 2, ..NEAR_ONE },
    // Zeros beside very large and very small values.
    Distribution { spread: 127, zeros: 160, ..NEAR_ONE },
    Distribution { zeros: 32, non_finite: 6, ..NEAR_ONE },
];

/// The bits of a precision's exponent, and of its fraction.
fn fields(dtype: Dtype) -> (u32, u32) {
    match dtype {
        Dtype::Bf16 => (8, 7),
        Dtype::F16 => (5, 10),
        Dtype::F32 => (8, 23),
    }
}

fn largest_exponent(dtype: Dtype) -> i32 {
    (1 << (fields(dtype).0 - 1)) - 1
}

impl Distribution {
    /// Appends `count` values whose exponents lie around `middle`.
    fn draw(self, rng: &mut Rng, dtype: Dtype, middle: i32, count: usize, to: &mut Vec<u8>) {
        let (exponent_bits, fraction_bits) = fields(dtype);
        let bias = largest_exponent(dtype);
        for _ in 0..count {
            let exponent = bias + middle + rng.i32(-self.spread..=self.spread);
            let fraction = rng.u32(..1 << fraction_bits);
            let kind = rng.u8(..);
            let (exponent, fraction) = if kind < self.zeros {
                (0, 0)
            } else if kind - self.zeros < self.non_finite {
                (2 * bias + 1, u32::from(kind.is_multiple_of(4)) << (fraction_bits - 1))
            } else {
                (exponent.clamp(0, 2 * bias), fraction)
            };
            let sign = u32::from(rng.bool());
            let bits = (sign << exponent_bits | exponent as u32) << fraction_bits | fraction;
            to.extend(&bits.to_le_bytes()[..dtype.bytes()]);
        }
    }
}

impl Operands {
    /// Random samples, which are the same in every run.
    pub fn seeded(dtype: Dtype, samples: usize) -> Self {
        let rng = &mut Rng::with_seed(1);
        let depth = DEPTH_BYTES / dtype.bytes();
        let mut operands = Self { dtype, a: Vec::new(), b: Vec::new(), c: Vec::new() };
        for distribution in DISTRIBUTIONS.into_iter().cycle().take(samples) {
            let middle = largest_exponent(dtype) * distribution.exponent_percent / 100;
            // Two subnormal factors of eight exponent bits would give nothing but zeros.
            let b_middle = if middle == -largest_exponent(dtype) { 0 } else { middle };
            distribution.draw(rng, dtype, middle, ROWS * depth, &mut operands.a);
            distribution.draw(rng, dtype, b_middle, COLUMNS * depth, &mut operands.b);
            distribution.draw(rng, Dtype::F32, middle + b_middle, ROWS * COLUMNS, &mut operands.c);
        }
        operands
    }

    /// How many samples there are.
    pub fn samples(&self) -> usize {
        self.a.len() / (ROWS * DEPTH_BYTES)
    }

    /// Runs each sample on the GPU, and returns `d`, laid out as `c` is.
    pub fn multiply(&self, cuda: &Cuda) -> Result<Vec<u8>, DeviceError> {
        assert_eq!(self.b.len(), self.samples() * COLUMNS * DEPTH_BYTES);
        assert_eq!(self.c.len(), self.samples() * ROWS * COLUMNS * size_of::<f32>());
        let kernel = cuda.device.kernel(Program::mma_probe())?;
        let stream_context = &mut *cuda.stream_context.lock();
        let mut upload = |bytes: &[u8]| {
            let memory = Memory::new(&cuda.device.context, bytes.len())?;
            stream_context.write_bytes(&memory, bytes).map(|()| memory)
        };
        let [a, b, c] = [upload(&self.a)?, upload(&self.b)?, upload(&self.c)?];
        let grid = [self.samples(), kernel.threads as usize];
        stream_context.record(&kernel, grid, arguments![&a, &b, &c, self.dtype as usize]);
        let mut d = vec![0; self.c.len()];
        stream_context.read(&c, &mut d).map(|()| d)
    }
}
