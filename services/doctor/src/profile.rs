//! Times a model's passes, for the planner.

use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::slice;
use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use tandem_checkpoint::{Checkpoint, ModelSpec, Overrides, Rank};
use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, RecurrentPools, Sampler, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::conformance::noise_weight;
use tandem_kernels::{Batch, DeviceError, Feed, KvDtype, KvShape, Ops, Slot, SlotList};
use tandem_launch::devices::{self, Devices};
use tandem_launch::output::Output;
use tandem_launch::{claim, models, progress, tuning};
use tandem_loadtest::units::time;
use tandem_loadtest::{plan, stored};
use tandem_model::{Capacity, KvBlocks, Link, Model, Transformer, Weights, add_usual_recurrence};
use tandem_node::MemoryNeeds;
use tandem_sim::{Costs, Profile, Ranks};

use crate::Doctor;
use crate::baseline::Baseline;
use crate::check::Skipped;
use crate::inputs::fill;
use crate::subject::{ModelShape, Precision};
use crate::timings::Timings;

/// Close together where a device's tiles make the cost a staircase.
const ROWS: [usize; 17] = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 24, 32, 64, 128, 256, 512];
const MOST_ROWS: usize = ROWS[ROWS.len() - 1];
const DRAWS: [usize; 5] = [1, 4, 8, 16, 64];
/// Attention is timed for this many sequences of one row, and for one chunk of so many rows.
const SEQUENCES: usize = 4;
const CHUNK: usize = 64;
const CONTEXT: usize = 2048;
/// Each figure is the mean of as many, taken in turn with all the others. A queue feels the slow
/// passes too, which a median would hide.
const ROUNDS: usize = 5;

pub async fn run(args: &Doctor, path: &Path) -> anyhow::Result<()> {
    let output = Output::new(path, "--profile")?;
    let devices = devices::open(&args.hardware, 1)?.0;
    let model = args.model.as_deref();
    let draft = args.draft.as_deref();
    let (target, draft) = models::checkpoints(
        model,
        draft,
        Overrides::default(),
        args.precision,
        matches!(devices, Devices::Cpu(_)),
        &progress::reporter(),
    )
    .await?;
    if let Some(draft) = draft.model().filter(|draft| draft.spec.block().is_some()) {
        anyhow::bail!(
            "{} is a block draft, which the planner cannot simulate; profile with --draft none",
            draft.name
        );
    }
    let profile = tokio::task::block_in_place(|| match devices {
        Devices::Cpu(cpu) => measure(cpu, target, draft, args),
        Devices::Gpus(mut gpus) => measure(gpus.remove(0), target, draft, args),
    })?;
    output.write(|file| stored::write(&profile, file))?;
    let mut out = std::io::stdout();
    for Costs { model, passes, .. } in [&profile.target].into_iter().chain(&profile.draft) {
        let (_, one) = passes[0];
        let (rows, many) = passes[passes.len() - 1];
        writeln!(
            out,
            "{model} on {}: 1 row in {}, {rows} in {}",
            profile.device,
            time(one),
            time(many)
        )?;
    }
    Ok(writeln!(out, "Wrote {}", path.display())?)
}

fn measure<B: Ops>(
    backend: B,
    target: Checkpoint,
    draft: Draft<Checkpoint>,
    args: &Doctor,
) -> anyhow::Result<Profile> {
    let backend = backend.with_kv_dtype(args.precision.kv());
    let backends = slice::from_ref(&backend);
    let free = claim::available(backends)?;
    let pool_bytes = |draft| {
        let needs = MemoryNeeds::new(backends, &target, draft, 1, MOST_ROWS)?;
        anyhow::Ok(needs.kv_bytes(needs.pool(free, args.kv_memory.map(|size| size.0))?))
    };
    let kv_memory = [pool_bytes(None)?, pool_bytes(draft.model())?];
    tuning::tune_for_checkpoints(&backend, [&target].into_iter().chain(draft.model()), MOST_ROWS)?;
    let loaded = LoadedModels::load(backend, target, draft, &progress::reporter())?;
    let costs = |model: &Arc<Model<B>>| {
        eprintln!("timing {}", model.checkpoint.name);
        let Checkpoint { name, spec, vocab, .. } = &model.checkpoint;
        let model = Profiled { name, spec, weights: &model.weights[0], vocab: *vocab };
        costs(&loaded.backends[0].fork()?, model, if args.quick { 1 } else { ROUNDS })
    };
    Ok(Profile {
        device: loaded.describe(),
        is_measured: true,
        context: loaded.target.checkpoint.spec.context,
        kv_memory,
        kv_per_step_token: [0; 2],
        ranks: Ranks::ONE,
        target: costs(&loaded.target)?,
        draft: loaded.draft.model().map(costs).transpose()?,
    })
}

impl<B: Baseline> Timings<'_, B> {
    /// The profile of the subject in bf16 with its draft in int8, as a node has them by default.
    pub fn profile(&self) -> anyhow::Result<Profile> {
        let backend = self.backend;
        let target = self.model(Precision::Bf16)?;
        let is_whole = target.spec.layers.len() == self.subject.spec.layers.len();
        ensure!(
            is_whole,
            Skipped(format!("the device has no room for all of {}", self.subject.name))
        );
        let pool_bytes = |draft: Option<&ModelSpec>| {
            let draft = draft.map(|draft| (draft, Rank::ONLY));
            let needs = MemoryNeeds::beside_weights(
                backend,
                (&target.spec, Rank::ONLY),
                draft,
                1,
                MOST_ROWS,
            );
            anyhow::Ok(
                needs.kv_bytes(needs.pool(claim::available(slice::from_ref(backend))?, None)?),
            )
        };
        let kv_alone = pool_bytes(None)?;
        let draft = self.subject.draft();
        let of_draft = ModelShape { spec: draft.clone(), ..self.subject.clone() };
        self.tune(of_draft.dense_shapes::<B>(Precision::Int8), KvDtype::Bf16);
        let int8 = Precision::Int8.format::<B>();
        let draft_weights = Arc::new(Weights::random(backend, &draft, int8, int8, noise_weight)?);
        let kv_memory = [kv_alone, pool_bytes(Some(&draft))?];

        let rounds = if self.subject.is_large() { ROUNDS } else { 1 };
        let costs = |name: &str, spec: &ModelSpec, weights| {
            let name = &format!("{name} with random weights");
            let model = Profiled { name, spec, weights, vocab: spec.vocab_size };
            costs(&backend.fork()?, model, rounds)
        };
        Ok(Profile {
            device: backend.describe(),
            is_measured: true,
            context: target.spec.context,
            kv_memory,
            kv_per_step_token: [0; 2],
            ranks: Ranks::ONE,
            target: costs(self.subject.name, &target.spec, &target.weights)?,
            draft: Some(costs("a draft", &draft, &draft_weights)?),
        })
    }
}

/// A model that is loaded.
struct Profiled<'a, B: Ops> {
    name: &'a str,
    spec: &'a ModelSpec,
    weights: &'a Arc<Weights<B>>,
    vocab: usize,
}

/// Sequences with blocks of their own, given as the positions of their rows. The last `draws` rows draw.
/// Tokens are random, since equal rows would all wake the same experts.
fn batch<B: Ops>(
    spans: impl IntoIterator<Item = Range<usize>>,
    draws: usize,
    model: &Profiled<B>,
) -> Batch {
    let Profiled { spec, vocab, .. } = *model;
    let mut rng = fastrand::Rng::with_seed(0);
    let spans = Vec::from_iter(spans);
    let sampler = Sampler::GREEDY;
    let mut batch = Batch::default();
    let mut later = spans.iter().map(|span| span.len()).sum::<usize>();
    for span in spans {
        let table = Vec::from_iter(
            (batch.blocks().len()..)
                .take(Blocks::covering(span.end).0)
                .map(|block| BlockId(block as u32)),
        );
        batch.push(
            span.start,
            span.clone().map(|_| Feed::Token(TokenId(rng.u32(..vocab as u32)))),
            &table,
        );
        if spec.delta_heads().is_some() {
            add_usual_recurrence(&mut batch, 0);
        }
        later -= span.len();
        let first = batch.sample_requests().len();
        batch.sample(sampler, first..first + draws.saturating_sub(later).min(span.len()));
    }
    batch
}

fn costs<B: Ops>(backend: &B, model: Profiled<'_, B>, rounds: usize) -> Result<Costs, DeviceError> {
    let Profiled { spec, vocab, .. } = model;
    let context = CONTEXT.min(spec.context);
    let chunk = CHUNK.min(context / 2);
    let short = BLOCK_TOKENS.min(context);
    // Short sequences, so that attention costs next to nothing.
    let fresh = |rows: usize| (0..rows).step_by(short).map(move |first| 0..short.min(rows - first));
    let mut batches = Vec::from_iter(ROWS.map(|rows| batch(fresh(rows), 1, &model)));
    batches.extend(DRAWS.map(|draws| batch(fresh(draws), draws, &model)));
    // At the same place in a block, both replay as many tokens of recurrent state.
    let ends = [(context - 1) % BLOCK_TOKENS + 1, context];
    batches.extend(ends.map(|end| batch(vec![end - 1..end; SEQUENCES], 1, &model)));
    batches.extend([chunk, context].map(|end| batch(Some(end - chunk..end), 1, &model)));
    // As many rows in sequences of their own, halfway through a block, and in one sequence.
    let middle = (BLOCK_TOKENS + BLOCK_TOKENS / 2).min(context);
    batches.push(batch(vec![middle - 1..middle; short], 1, &model));
    batches.push(batch(fresh(short), 1, &model));

    let mut sampled = backend.sampled_tokens(MOST_ROWS)?;
    let blocks = batches.iter().map(|batch| batch.blocks().len()).fold(0, usize::max);
    let weights = Arc::clone(model.weights);
    let mut link = Link::None;
    if let Some(speculator) = &spec.speculator {
        let shape = KvShape::of_states(
            speculator.aux_layer_count(),
            speculator.target_hidden_size,
            Blocks(1),
        );
        let states = Arc::new(backend.states(shape)?);
        fill(&*states)?;
        link = Link::Reads(states);
        for batch in &mut batches {
            batch.add_slots(SlotList::Target, vec![Some(Slot::nth(0)); batch.feeds().len()]);
        }
    }
    let logs = batches.iter().map(|batch| batch.recurrences().len()).fold(0, usize::max);
    let pools = (logs > 0).then_some(RecurrentPools { snapshots: Blocks(logs), logs });
    let blocks = KvBlocks { recurrent: pools, ..KvBlocks::whole(Blocks(blocks)) };
    let capacity = Capacity { rows: MOST_ROWS, blocks };
    let mut runner =
        Transformer::of_rank(backend, None, weights, vocab, link, capacity, &mut sampled)?;
    fill(&**runner.kv())?;
    runner.snapshots().map(|pool| fill(&**pool)).transpose()?;
    let mut times = vec![0.0; batches.len()];
    // The first passes of the most rows and the most draws meet their buffers cold.
    runner.forward(backend, &batches[ROWS.len() - 1], &mut sampled, |_| Ok(()))?;
    runner.forward(backend, &batches[ROWS.len() + DRAWS.len() - 1], &mut sampled, |_| Ok(()))?;
    backend.wait(0)?;
    for (index, batch) in (0..rounds).flat_map(|_| batches.iter().enumerate()) {
        let start = Instant::now();
        runner.forward(backend, batch, &mut sampled, |_| Ok(()))?;
        backend.read_sampled(&sampled, batch.sample_requests().len())?;
        times[index] += start.elapsed().as_secs_f64() / rounds as f64;
    }
    let (passes, rest) = times.split_at(ROWS.len());
    let (draws, attention) = rest.split_at(DRAWS.len());
    let passes = Vec::from_iter(ROWS.into_iter().zip(passes.iter().copied()));
    let one_draw = |rows| passes.iter().find(|pass| pass.0 == rows).map_or(0.0, |pass| pass.1);
    let added = |(count, seconds): (usize, &f64)| {
        (count, if count > 1 { (seconds - one_draw(count)).max(0.0) } else { 0.0 })
    };
    // A row costs a key and a pair for each token of its context, and a chunk a key and many pairs.
    let of_row =
        (attention[1] - attention[0]).max(0.0) / (SEQUENCES * (context - ends[0])).max(1) as f64;
    let of_chunk = (attention[3] - attention[2]).max(0.0) / (context - chunk) as f64;
    let per_pair = ((of_chunk - of_row) / (chunk - 1).max(1) as f64).max(0.0);
    let per_sequence = (attention[4] - attention[5]).max(0.0) / (short - 1).max(1) as f64;
    let recurrent = plan::recurrent(spec, per_sequence);
    let token_bytes = Rank::ONLY.block_bytes(spec, backend) / BLOCK_TOKENS as u64;
    Ok(Costs {
        model: model.name.into(),
        layers: spec.layers.len(),
        kv_bytes_per_token: token_bytes - recurrent.map_or(0, |all| all.bytes_per_token),
        draws: DRAWS.into_iter().zip(draws).map(added).collect(),
        passes,
        per_key: (of_row - per_pair).max(0.0),
        per_pair,
        experts: spec.expert_load(),
        windows: None,
        recurrent,
    })
}
