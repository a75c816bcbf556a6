//! The stages of a run, and the memory for them.

use std::slice;
use std::sync::Arc;
use std::time::Instant;

use anyhow::ensure;
use bytesize::ByteSize;
use serde_json::json;
use tandem_checkpoint::{Checkpoint, Overrides, Rank, quiet};
use tandem_distill::{Folder, Recipe, Set};
use tandem_domain::Blocks;
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::{KvShape, Ops};
use tandem_launch::claim::{available, host_memory};
use tandem_launch::devices::{self, Devices};
use tandem_launch::signals::Signals;
use tandem_launch::{models, progress, tuning};
use tandem_model::Model;
use tandem_node::MemoryNeeds;
use tokio::task::block_in_place;

use crate::answers::{self, ROWS};
use crate::prompts::{self, Prompts};
use crate::{Distill, Observer, Report, trial};

/// The closing trial takes this share of the time, up to so many seconds.
const TRIAL: (f64, f64) = (0.08, 90.0);

struct Job<'a> {
    args: &'a Distill,
    target: Checkpoint,
    /// What a node would draft with so far.
    before: Draft<Checkpoint>,
    recipe: Recipe,
    prompts: Prompts,
    start: Instant,
}

/// Trains a draft as the flags say. `observe` is called once the target is loaded.
pub async fn run<O: Observer>(
    args: &Distill,
    observe: impl FnOnce() -> O,
) -> anyhow::Result<Report> {
    let _signals = Signals::catch()?;
    Folder::check(args.out.as_ref(), args.opening())?;
    let (workload, count) = prompts::open(&args.prompts, args.max_tokens)?;
    let progress = progress::reporter();
    let overrides = Overrides {
        hub_revision: args.hub_revision.clone(),
        chat_template: args.chat_template.clone(),
        ..Overrides::default()
    };
    let model = args.model.as_deref();
    let draft = args.draft.as_deref().or(Some("lookup"));
    let devices = devices::open(&args.hardware, 1)?.0;
    let is_on_cpu = matches!(devices, Devices::Cpu(_));
    let (target, before) =
        models::checkpoints(model, draft, overrides, args.precision, is_on_cpu, &progress).await?;
    // Training starts from the draft's own precision, not from the one that it is served at.
    let base = match before.model() {
        Some(draft) => Some(Checkpoint::open(&draft.name, &progress).await?),
        None => None,
    };
    drop(progress);
    let start = Instant::now();
    let recipe = Recipe::new(&target, base, args.kind(), args.vocab)?;
    let prompts = Prompts::survey(workload, count, &target, recipe.longest())?;
    let needed = recipe.memory_bytes(prompts.longest);
    let free = host_memory();
    ensure!(
        needed <= free,
        "training takes about {}, but only {} of memory is available; free some, or train with the \
         speculators package as docs/distill.md shows",
        ByteSize(needed),
        ByteSize(free)
    );
    let job = Job { args, target, before, recipe, prompts, start };
    match devices {
        Devices::Cpu(cpu) => job.run(cpu, observe).await,
        Devices::Gpus(mut gpus) => job.run(gpus.swap_remove(0), observe).await,
    }
}

impl Job<'_> {
    async fn run<B: Ops, O: Observer>(
        &self,
        backend: B,
        observe: impl FnOnce() -> O,
    ) -> anyhow::Result<Report> {
        let Self { args, recipe, prompts, .. } = self;
        let time = self.args.time.as_secs_f64();
        let backend = backend.with_kv_dtype(args.precision.kv());
        let blocks = self.blocks(&backend)?;
        let job = [("--prompts".into(), json!(prompts.identity()))].into_iter().collect();
        let mut folder = recipe.open_folder(args.out.as_ref(), args.opening(), job, self.start)?;
        let models = [&self.target].into_iter().chain(self.before.model());
        block_in_place(|| tuning::tune_for_checkpoints(&backend, models, ROWS))?;
        let target =
            block_in_place(|| Model::load(&backend, self.target.clone(), &progress::reporter()))?;
        let mut observer = observe();
        let trial_time = (time * TRIAL.0).min(TRIAL.1);
        if !folder.has_draft() {
            let loaded = LoadedModels::new(vec![backend.fork()?], Arc::clone(&target), Draft::None);
            let until = (time - trial_time) / 2.0;
            block_in_place(|| {
                answers::write(loaded, blocks, recipe, prompts, &mut folder, until, &mut observer)
            })?;
        }
        block_in_place(|| recipe.begin(&folder))?;

        let draft = Checkpoint::open(&args.out, &quiet()).await?;
        let until = time - trial_time;
        let threads = args.hardware.threads();
        let outcome = block_in_place(|| {
            tandem_distill::train(recipe, &draft, &mut folder, until, threads, &mut |status| {
                observer.training(status)
            })
        })?;

        let of_draft = args.precision.of_draft(backend.identity().is_none());
        let after = Checkpoint::open_with(&args.out, &of_draft, &quiet()).await?;
        block_in_place(|| tuning::tune_for_checkpoints(&backend, [&after], ROWS))?;
        // Removing the samples takes a moment too.
        let until = (time - trial_time / 20.0).min(folder.seconds() + trial_time);
        let mut loaded_models = Vec::new();
        for draft in [Draft::None, self.before.clone(), Draft::Model(after)] {
            let draft = draft
                .try_map(|draft| target.load_draft(slice::from_ref(&backend), draft, &quiet()))?;
            loaded_models.push(LoadedModels::new(
                vec![backend.fork()?],
                Arc::clone(&target),
                draft,
            ));
        }
        observer.timing();
        let figures =
            block_in_place(|| trial::run(&loaded_models, prompts, || folder.seconds() > until))?;
        let report = Report {
            target: self.target.name.clone(),
            training: folder.count(Set::Training),
            held_out: folder.count(Set::HeldOut),
            tokens: folder.tokens(),
            outcome,
            figures,
        };
        folder.finish()?;
        Ok(report)
    }

    /// For the pool in which answers are written.
    fn blocks(&self, backend: &impl Ops) -> anyhow::Result<Blocks> {
        let backends = slice::from_ref(backend);
        let needs = MemoryNeeds::new(backends, &self.target, None, 1, ROWS)?;
        let kv_memory = self.args.kv_memory;
        let plain = needs.pool(available(backends)?, kv_memory.map(|size| size.0))?;
        let states = self.recipe.aux_hidden_layers().len()
            * KvShape::state_page_bytes(self.target.spec.hidden_size);
        let kv = Rank::ONLY.block_bytes(&self.target.spec, backend) as usize;
        let most = Blocks(plain.0 * kv / (kv + states));
        let longest = self.recipe.longest();
        let enough = answers::STREAMS * self.prompts.longest;
        ensure!(
            most.tokens() >= longest,
            "the KV pool holds {} tokens, and a prompt with its answer may have {longest}; raise --kv-memory",
            most.tokens()
        );
        Ok(most.min(Blocks::covering(enough.max(longest))))
    }
}
