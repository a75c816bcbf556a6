//! Seeded inputs for the cases.

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, TokenId};

use super::compare::Output;
use super::quantized::random_rows;
use crate::math::{from_bf16, to_bf16};
use crate::{Batch, DeviceError, Dtype, Edit, Format, Heads, KvShape, KvStore, LogitsEdits, Ops};

/// The seed of every check's inputs.
pub const SEED: u64 = 7;

/// Values from −1 to 1, among them zeros, denormals, and ones whose products would be denormal.
pub(crate) fn values(rng: &mut Rng, count: usize) -> Vec<f32> {
    let scales = [0.0, 1e-39, 1e-20, 1e-15];
    let mut value = || {
        let scale = scales.get(rng.u32(0..40) as usize).unwrap_or(&1.0);
        rng.i32(-1_000_000..1_000_000) as f32 / 1e6 * scale
    };
    (0..count).map(|_| value()).collect()
}

/// A random weight whose sums are about as large as one of their inputs.
pub(crate) fn random_weight(
    rng: &mut Rng,
    format: Format,
    outputs: usize,
    inputs: usize,
) -> Vec<u8> {
    let scale = (inputs as f32).sqrt().recip();
    match format {
        Format::Quantized(scheme) => random_rows(rng, scheme, [outputs, inputs], scale),
        Format::Plain(dtype) => {
            let rows = values(rng, outputs * inputs);
            stored(dtype, &Vec::from_iter(rows.into_iter().map(|w| w * scale)))
        }
    }
}

/// So many bytes of small random bfloat16 values, made quickly. For timing: zeros take less power
/// than real weights, and can be faster.
pub fn noise(bytes: usize) -> Vec<u8> {
    let values = values(&mut Rng::with_seed(SEED), 65_521).into_iter().map(|value| value / 32.0);
    repeated(&stored(Dtype::Bf16, &Vec::from_iter(values)), 1, bytes)
}

/// A weight of small random values in bfloat16 or a quantized format, made quickly, for timing.
pub fn noise_weight(format: Format, outputs: usize, inputs: usize) -> Vec<u8> {
    let row_bytes = format.row_bytes(inputs);
    let Format::Quantized(scheme) = format else {
        assert_eq!(format, Format::BF16);
        return noise(outputs * row_bytes);
    };
    let period = random_rows(&mut Rng::with_seed(SEED), scheme, [61, inputs], 1.0 / 32.0);
    repeated(&period, row_bytes, outputs)
}

/// `count` rows of `width` values that repeat `rows`.
pub(crate) fn repeated<T: Copy>(rows: &[T], width: usize, count: usize) -> Vec<T> {
    let mut all = rows.repeat((count * width).div_ceil(rows.len()));
    all.truncate(count * width);
    all
}

/// Values that bfloat16 holds exactly. A GPU rounds queries so. Rounding them for every backend
/// keeps that error, which grows with the scores, out of the tolerance.
pub(crate) fn rounded(values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| from_bf16(to_bf16(*value))).collect()
}

/// Values as a checkpoint stores them.
pub(crate) fn stored(dtype: Dtype, values: &[f32]) -> Vec<u8> {
    dtype.encode(values)
}

pub type Outputs = Result<Vec<Output>, DeviceError>;

/// A step of `batch`, for the operations that use no KV.
pub fn staged<B: Ops>(backend: &B, batch: &Batch) -> Result<B::Step, DeviceError> {
    let heads = Heads { query: 1, kv: 1, dim: 16 };
    let shape = KvShape { layers: 1, heads, blocks: Blocks(batch.blocks().len()) };
    let mut step = backend.step(batch.feeds().len(), shape.blocks.tokens(), shape)?;
    backend.stage(batch, &mut step);
    Ok(step)
}

/// Edits that overlap, some of which rule a token out, and perhaps a mask. Token 0 stays possible.
pub fn logits_edits(rng: &mut Rng, batch: &mut Batch, vocab: usize) -> LogitsEdits {
    let edits = [2, 3].map(|apart| {
        let count = [0, 5, vocab][rng.u32(..3) as usize];
        batch.add_edits((0..vocab as u32).step_by(apart).take(count).map(|id| {
            let is_out = id > 0 && rng.u32(..8) == 0;
            let bias = if is_out { f32::NEG_INFINITY } else { rng.i32(-8..8) as f32 / 4.0 };
            Edit { token: TokenId(id), is_repeated: rng.bool(), bias }
        }))
    });
    let words = if rng.bool() { vocab.div_ceil(32) } else { 0 };
    let sparse = rng.bool();
    let mask = (0..words).map(|word| if sparse && word > 0 { 0 } else { rng.u32(..) | 1 });
    LogitsEdits { repetition: 1.3, edits, mask: batch.add_words(mask) }
}

/// A pool whose every slot is poisoned, and a table of all its blocks in a random order.
pub fn poisoned_pool<B: Ops>(
    backend: &B,
    rng: &mut Rng,
    shape: KvShape,
) -> Result<(B::Kv, Vec<BlockId>), DeviceError> {
    let kv = backend.kv(shape)?;
    let mut table = Vec::from_iter((0..shape.blocks.0 as u32).map(BlockId));
    rng.shuffle(&mut table);
    table.iter().try_for_each(|block| kv.poison(*block, 0))?;
    Ok((kv, table))
}
