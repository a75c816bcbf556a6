//! From the model flags to running nodes.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{anyhow, ensure};
use bytesize::ByteSize;
use tandem_checkpoint::{Checkpoint, ModelError, Overrides, Progress, Rank, quiet};
use tandem_domain::{Blocks, Role};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::conformance::{Failure, check_ranks, check_shapes};
use tandem_kernels::{Ops, cuda, side_by_side};
use tandem_model::Model;
use tandem_node::{Available, Endpoint, MAX_DRAFT_TOKENS, MemoryNeeds, Node, Settings};
use tandem_placement::Placement;
use tandem_transfer::{Choice, Transports};
use tokio::net::TcpListener;

use crate::claim::{Grant, available, claim, lacks_room, largest_pool};
use crate::devices::Devices;
use crate::flags::Models;
use crate::models::{checkpoints, fall_back_on_ngrams};
use crate::tiers::TierPlan;
use crate::{progress, tuning};

/// A node to start: its role, its port, and the address that it advertises.
pub type NodePort = (Role, (TcpListener, String));

/// Loads the models on each group of devices, and starts the nodes, in equal runs on each. Checkpoints and
/// kernels are checked, and memory is claimed, before anything is loaded.
pub async fn start(
    args: &Models,
    devices: Devices,
    tiers: TierPlan,
    node_ports: Vec<NodePort>,
    placement: &Placement,
    transports: &Transports,
) -> anyhow::Result<Vec<Node>> {
    match devices {
        Devices::Cpu(cpu) => {
            let ranks = cpu.into_ranks(args.tensor_parallel)?;
            start_on(args, ranks, None, tiers, node_ports, placement, transports).await
        }
        Devices::Gpus(gpus) => {
            start_on(args, gpus, Some(cuda::TOLERANCE), tiers, node_ports, placement, transports)
                .await
        }
    }
}

/// With a `tolerance`, each device's kernels are first tuned, and held to the reference.
async fn start_on<B: Ops>(
    args: &Models,
    backends: Vec<B>,
    tolerance: Option<f32>,
    tiers: TierPlan,
    node_ports: Vec<NodePort>,
    placement: &Placement,
    transports: &Transports,
) -> anyhow::Result<Vec<Node>> {
    let progress = progress::reporter();
    let overrides = Overrides {
        hub_revision: args.hub_revision.clone(),
        chat_template: args.chat_template.clone(),
        template_variables: args.default_chat_template_kwargs.clone().unwrap_or_default(),
        config: args.hf_overrides.clone().unwrap_or_default(),
        generation_config: args.override_generation_config.clone().unwrap_or_default(),
        expected_quantization: args.expected_quantization.clone(),
        context: args.max_model_len,
        names: args.served_model_name.clone(),
        ..Overrides::default()
    };
    let (target, draft) = checkpoints(
        args.model.as_deref(),
        args.draft.as_deref(),
        overrides,
        args.precision,
        backends[0].identity().is_none(),
        &progress,
    )
    .await?;

    if let Some(block) = draft.model().and_then(|draft| draft.spec.block()) {
        // A round reads the tokens of the step before, and then a block.
        let least = MAX_DRAFT_TOKENS + 1 + block.size;
        ensure!(
            args.max_step_tokens >= least,
            "the draft's blocks of {} tokens need a --max-step-tokens of at least {least}",
            block.size
        );
    }

    let has_several_gpus = backends.len() > 1 && backends[0].identity().is_some();
    ensure!(
        args.device_id.is_none() || !has_several_gpus,
        "--device-id names one device, but there are {}; leave it out",
        backends.len()
    );
    let gpus = backends.iter().filter_map(B::identity).count() as u64;
    let group_count = backends.len() / args.tensor_parallel;
    let mut backends =
        backends.into_iter().map(|backend| backend.with_kv_dtype(args.precision.kv()));
    let next_group = |_| Vec::from_iter(backends.by_ref().take(args.tensor_parallel));
    let groups = Vec::from_iter((0..group_count).map(next_group));

    let homes: Vec<_> = (0..node_ports.len())
        .map(|node_port| node_port * groups.len() / node_ports.len())
        .collect();
    let is_shared =
        |pair: &[NodePort], at: usize| pair[0].0 != pair[1].0 && homes[at] == homes[at + 1];
    ensure!(
        transports.choice != Choice::Nccl
            || !node_ports.windows(2).zip(0..).any(|(pair, at)| is_shared(pair, at)),
        "--transport nccl cannot join a prefill and a decode node on one device; give --device more \
         GPUs, or use another --transport"
    );
    let roles_on = |device| {
        node_ports
            .iter()
            .zip(&homes)
            .filter(move |(_, home)| **home == device)
            .map(|(node_port, _)| node_port.0)
    };
    let roles = Vec::from_iter((0..groups.len()).map(|device| Vec::from_iter(roles_on(device))));
    let mut job = Job { args, target, draft, tolerance, tuning: Mutex::default() };
    let grants = job.claim(placement, &groups, &roles).await?;
    if gpus == 0
        && let Err(error) = tiers.check_host(grants.iter().map(Grant::bytes).sum())
    {
        give_back(grants).await;
        return Err(error);
    }
    let outcomes = tokio::task::block_in_place(|| {
        side_by_side(groups.into_iter().zip(&grants).enumerate(), |(index, (backends, grant))| {
            let progress = if index == 0 { progress.clone() } else { quiet() };
            job.load(backends, &roles[index], grant, &progress)
        })
    });
    drop(progress);
    let by_device = match outcomes.into_iter().collect::<anyhow::Result<Vec<_>>>() {
        Ok(loaded) => loaded,
        Err(error) => {
            give_back(grants).await;
            return Err(error);
        }
    };

    let mut nodes = Vec::new();
    let claim_leases = Vec::from_iter(grants.into_iter().flat_map(|grant| grant.claim_leases));
    let tiers = tiers.divide(gpus, &claim_leases);
    for ((((role, (listener, address)), home), claim_lease), tiers) in
        node_ports.into_iter().zip(homes).zip(claim_leases).zip(tiers)
    {
        let (loaded, blocks) = &by_device[home];
        let Models { max_step_tokens, draft_tokens: draft_length, .. } = *args;
        let settings = Settings {
            blocks: *blocks,
            max_step_tokens,
            draft_length,
            draft_branches: args.draft_branches.unwrap_or(draft_length.usual_branches()),
            draft_history: draft_history(args, role) as usize,
            draft_share: 0.0,
            max_queue: args.max_queue,
            overlap: args.overlap_schedule,
            stall_timeout: Some(args.stall_timeout),
            load_policy: Default::default(),
            poison_kv: false,
            keeps_finished: false,
        };
        let endpoint = Endpoint { listener, address };
        let node =
            Node::start(loaded, settings, tiers, role, endpoint, claim_lease, transports).await?;
        let name = &loaded.target.checkpoint.name;
        let device = loaded.describe();
        let id = &node.member().id;
        let tokens = node.pool_tokens();
        tracing::info!("{id} has {name} on {device}, with KV for {tokens} tokens");
        let context = loaded.target.checkpoint.spec.context;
        if role != Role::Prefill && tokens < context {
            tracing::info!(
                "{id} serves {tokens} of the context's {context} tokens; more needs more --kv-memory"
            );
        }
        nodes.push(node);
    }
    Ok(nodes)
}

/// What each group of devices loads.
struct Job<'a> {
    args: &'a Models,
    target: Checkpoint,
    draft: Draft<Checkpoint>,
    tolerance: Option<f32>,
    tuning: Mutex<()>,
}

/// The bytes in which a node keeps earlier requests' text. A prefill node drafts nothing.
fn draft_history(args: &Models, role: Role) -> u64 {
    if role == Role::Prefill { 0 } else { args.draft_history.0 }
}

async fn give_back(grants: Vec<Grant>) {
    for grant in grants {
        grant.give_back().await;
    }
}

impl Job<'_> {
    /// Whether the draft is an MTP layer that nobody asked for, and so must not keep the target from serving.
    fn has_optional_draft(&self) -> bool {
        self.args.draft.is_none() && self.draft.model().is_some_and(|draft| draft.spec.is_mtp())
    }

    fn needs<B: Ops>(
        &self,
        backends: &[B],
        roles: &[Role],
        draft: Option<&Checkpoint>,
    ) -> Result<MemoryNeeds, ModelError> {
        let rows = self.args.max_step_tokens;
        let nodes = roles.len();
        let needs = MemoryNeeds::new(backends, &self.target, draft, nodes, rows)?;
        let is_on_host = backends[0].identity().is_none();
        let has_history = is_on_host && !matches!(self.draft, Draft::None);
        let histories = roles.iter().map(|role| draft_history(self.args, *role)).sum();
        Ok(needs.with_buffers(if has_history { histories } else { 0 }))
    }

    /// Why an optional draft is not worth its memory on these devices, if it is not.
    fn crowds_out_kv<B: Ops>(
        &self,
        backends: &[B],
        roles: &[Role],
    ) -> anyhow::Result<Option<String>> {
        let free = available(backends)?;
        let kv_bytes = |needs: MemoryNeeds| {
            largest_pool(backends, self.args, &needs, free).map(|blocks| needs.kv_bytes(blocks))
        };
        // If the target alone does not fit, its claim says so.
        let Ok(without) = kv_bytes(self.needs(backends, roles, None)?) else { return Ok(None) };
        Ok(match kv_bytes(self.needs(backends, roles, self.draft.model())?) {
            Err(error) => Some(format!("with the MTP layer {error}")),
            Ok(with) if with < without / 2 => Some(format!(
                "the MTP layer would leave only {} of {} for KV; --draft mtp loads it all the same",
                ByteSize(with),
                ByteSize(without)
            )),
            Ok(_) => None,
        })
    }

    /// Claims on all devices or on none. If only a draft model stands in the way, it gives way to
    /// n-gram drafting.
    async fn claim<B: Ops>(
        &mut self,
        placement: &Placement,
        groups: &[Vec<B>],
        roles: &[Vec<Role>],
    ) -> anyhow::Result<Vec<Grant>> {
        for (backends, roles) in groups.iter().zip(roles) {
            if self.has_optional_draft()
                && let Some(cause) = self.crowds_out_kv(backends, roles)?
            {
                self.draft = fall_back_on_ngrams(cause);
            }
        }
        let mut grants = Vec::new();
        let mut pressure = None;
        while let Some((backends, roles)) = groups.iter().zip(roles).nth(grants.len()) {
            let needs = self.needs(backends, roles, self.draft.model())?;
            let names = &self.target.served_names;
            match claim(placement, backends, self.args, &needs, roles, names).await {
                Ok(grant) => grants.push(grant),
                Err(error) => {
                    give_back(std::mem::take(&mut grants)).await;
                    if !lacks_room(&error) || self.draft.model().is_none() {
                        return Err(error);
                    }
                    self.draft = Draft::Ngram;
                    pressure = Some(error);
                }
            }
        }
        if let Some(error) = pressure {
            self.draft = fall_back_on_ngrams(format!("with the draft model {error}"));
        }
        Ok(grants)
    }

    /// Also returns the blocks in each pool.
    fn load<B: Ops>(
        &self,
        backends: Vec<B>,
        roles: &[Role],
        grant: &Grant,
        progress: &Progress,
    ) -> anyhow::Result<(Arc<LoadedModels<B>>, Blocks)> {
        let Models { max_step_tokens, kv_memory, .. } = *self.args;
        let target = &self.target;
        let mut draft = self.draft.clone();
        let kv_memory = kv_memory.map(|size| size.0);
        let needs = self.needs(&backends, roles, draft.model())?;
        let mut blocks = grant.blocks;
        let mut gpu_locks = Vec::new();
        if let Some(tolerance) = self.tolerance {
            let width = backends.len();
            let mut models = vec![(target, target.target_sharding(width, B::SUMS_PARTIALS)?)];
            if let Some(draft) = self.draft.model() {
                models.push((draft, draft.draft_sharding(width)?));
            }
            let shapes_of = |index| -> Result<Vec<_>, _> {
                let of_model = |&(model, sharding): &(&Checkpoint, _)| {
                    model.shapes(Rank { index, sharding }, max_step_tokens)
                };
                models.iter().map(of_model).collect()
            };
            let shapes = (0..width).map(shapes_of).collect::<Result<Vec<_>, _>>()?;
            {
                // One GPU at a time, so that the others of its model find the results in the cache.
                let _turn = self.tuning.lock().unwrap_or_else(PoisonError::into_inner);
                for (backend, shapes) in backends.iter().zip(&shapes) {
                    tuning::tune_for_serving(backend, shapes);
                }
            }
            gpu_locks.extend(backends.iter().filter_map(tuning::lock_against_timings));
            for (index, (model, _)) in models.iter().enumerate() {
                let check_rank = |(backend, shapes): (&B, &Vec<_>)| {
                    check_shapes(backend, &shapes[index], tolerance)
                };
                let checks = side_by_side(backends.iter().zip(&shapes), check_rank);
                let mut failures = backends
                    .iter()
                    .zip(checks)
                    .filter_map(|(backend, checked)| Some((backend, checked.err()?)));
                let Some((backend, failure)) = failures.next() else { continue };
                if !(model.spec.is_mtp() && self.has_optional_draft()) {
                    return Err(refusal(backend, &model.name, failure));
                }
                draft = fall_back_on_ngrams(format!(
                    "the MTP layer's kernels fail their check: {failure}"
                ));
            }
            if width > 1 {
                check_ranks(&backends, tolerance)
                    .map_err(|failure| refusal(&backends[0], "its ranks", failure))?;
            }
        }
        let target = Model::load_on_ranks(&backends, target.clone(), progress)?;
        let draft = match draft.try_map(|draft| target.load_draft(&backends, draft, progress)) {
            Err(error) if self.has_optional_draft() => fall_back_on_ngrams(error),
            loaded => loaded?,
        };
        let loaded = Arc::new(LoadedModels::new(backends, target, draft));
        // A device says exactly what padding and code have left.
        if let free @ Available::Device(_) = available(&loaded.backends)? {
            blocks = blocks.min(needs.loaded().pool(free, kv_memory)?);
        }
        Ok((loaded, blocks))
    }
}

/// Why a device that failed its check for this `subject` does not serve.
fn refusal<B: Ops>(backend: &B, subject: &str, failure: Failure) -> anyhow::Error {
    match failure {
        Failure::Device(error) => error.into(),
        wrong => anyhow!(
            "{} fails the check of its kernels for {subject}, so it will not serve: {wrong}; use another \
             --device, and please report this with the output of `tandem doctor`",
            backend.describe()
        ),
    }
}
