//! Random inputs for timing.

use tandem_domain::{BlockId, Blocks, NoiseKey, Sampler, Sampling, TokenId};
use tandem_kernels::conformance::noise;
use tandem_kernels::{Batch, DeviceError, Dtype, Feed, KvStore, Ops};

use crate::subject::StepShape;

pub fn random_rows<B: Ops>(backend: &B, rows: usize, width: usize) -> Result<B::Rows, DeviceError> {
    let values = noise(rows * width * Dtype::Bf16.bytes());
    let values = values.chunks(2).map(|value| 32.0 * Dtype::Bf16.weight(value));
    backend.upload(&Vec::from_iter(values), width)
}

/// The blocks that a step's sequences hold together.
pub fn blocks(shape: StepShape) -> Blocks {
    Blocks(shape.sequences * Blocks::covering(shape.context).0)
}

/// A step whose sequences have blocks of their own.
pub fn batch(shape: StepShape, sampling: Sampling) -> Batch {
    let mut batch = Batch::default();
    let blocks = Blocks::covering(shape.context).0;
    let sampled = shape.sampled_each();
    for sequence in 0..shape.sequences {
        let table = (sequence * blocks..).take(blocks).map(|block| BlockId(block as u32));
        let feeds = (0..shape.rows_each).map(|row| Feed::Token(TokenId(row as u32 % 100)));
        batch.push(shape.context - shape.rows_each, feeds, &Vec::from_iter(table));
        let sampler = Sampler { sampling, key: NoiseKey(sequence as u64), ..Sampler::GREEDY };
        batch.sample(sampler, sequence * sampled..(sequence + 1) * sampled);
    }
    batch
}

/// Fills a pool, whose content is otherwise undefined.
pub fn fill(kv: &dyn KvStore) -> Result<(), DeviceError> {
    let blocks: Vec<_> = (0..kv.shape().blocks.0 as u32).map(BlockId).collect();
    let pages = noise(blocks.len() * kv.page_bytes());
    (0..kv.shape().layers).try_for_each(|layer| kv.write(layer, &blocks, &pages))
}
