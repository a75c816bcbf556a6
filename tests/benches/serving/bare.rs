//! A model with no scheduler around it, as a peer's own benchmark has one.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tandem_checkpoint::{Checkpoint, Quantize, quiet};
use tandem_domain::{BlockId, Blocks, RecurrentPools, Sampled, Sampler, TokenId};
use tandem_kernels::cpu::Cpu;
use tandem_kernels::{Batch, Device, Feed};
use tandem_model::{Capacity, KvBlocks, Link, Model, Transformer, add_usual_recurrence};
use tandem_tests::cluster::quantized;

/// The most rows in a step, as on a node.
pub const STEP: usize = 512;
/// The most sequences in a step of a model with recurrent state.
const MOST_STREAMS: usize = 16;

pub struct Bare {
    pub cpu: Cpu,
    pub checkpoint: Checkpoint,
    runner: Transformer<Cpu>,
    sampled: Vec<Sampled>,
}

impl Bare {
    /// With room for so many tokens.
    pub async fn load(
        cpu: &Cpu,
        model: &Path,
        weights: Option<Quantize>,
        tokens: usize,
    ) -> anyhow::Result<Self> {
        let model = Model::load(cpu, quantized(model, weights).await, &quiet())?;
        let checkpoint = model.checkpoint.clone();
        let mut sampled = cpu.sampled_tokens(STEP)?;
        let weights = Arc::clone(&model.weights[0]);
        let vocab = checkpoint.vocab;
        let recurrent = checkpoint.spec.delta_heads().map(|_| RecurrentPools::of(MOST_STREAMS));
        let blocks = KvBlocks { recurrent, ..KvBlocks::whole(Blocks::covering(tokens)) };
        let capacity = Capacity { rows: STEP, blocks };
        let runner =
            Transformer::of_rank(cpu, None, weights, vocab, Link::None, capacity, &mut sampled)?;
        Ok(Self { cpu: cpu.clone(), checkpoint, runner, sampled })
    }

    /// One pass over the same positions of `streams` sequences. Each one's last `samples` rows sample. The first
    /// has `tokens`, and the others have other ids, since equal rows would wake the same experts.
    pub fn step(
        &mut self,
        tokens: &[TokenId],
        positions: Range<usize>,
        [streams, samples]: [usize; 2],
    ) -> anyhow::Result<()> {
        let mut batch = Batch::default();
        let blocks = Blocks::covering(tokens.len()).0;
        let sampler = Sampler::GREEDY;
        for stream in 0..streams {
            let table = Vec::from_iter(
                (stream * blocks..)
                    .take(Blocks::covering(positions.end).0)
                    .map(|id| BlockId(id as u32)),
            );
            let shifted =
                |token: &TokenId| (token.0 as usize + 2477 * stream) % self.checkpoint.vocab;
            let own = tokens[positions.clone()].iter().map(|token| TokenId(shifted(token) as u32));
            batch.push(positions.start, own.map(Feed::Token), &table);
            if self.runner.snapshots().is_some() {
                add_usual_recurrence(&mut batch, samples.saturating_sub(1));
            }
            batch.sample(sampler, stream * samples..(stream + 1) * samples);
        }
        self.runner.forward(&self.cpu, &batch, &mut self.sampled, |_| Ok(()))?;
        Ok(())
    }

    /// Those of the latest step's samples, one row after another.
    pub fn logits(&self) -> anyhow::Result<Vec<f32>> {
        Ok(self.cpu.download(self.runner.logits())?)
    }
}
