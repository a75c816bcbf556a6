//! From the model flags to running nodes.

use std::sync::Arc;

use anyhow::{anyhow, ensure};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tandem_domain::Role;
use tandem_engine::{Draft, Stack};
use tandem_kernels::conformance::{Failure, check_shapes};
use tandem_kernels::{Backend, DeviceError, cuda};
use tandem_model::{Checkpoint, Overrides, Progress, quiet};
use tandem_node::{Available, MemoryNeeds, Node, Settings};
use tandem_placement::Placement;
use tandem_transfer::{Choice, Transports};
use tokio::net::TcpListener;

use crate::args::Models;
use crate::devices::{Devices, side_by_side};
use crate::progress;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
const DEFAULT_DRAFT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// A node to start: its role, its port, and the address that it advertises.
pub type Seat = (Role, (TcpListener, String));

/// Loads the models on each device, and starts the nodes, in equal runs on each. Checkpoints, memory
/// and kernels are checked before anything is loaded.
pub async fn start(
    args: &Models,
    devices: Devices,
    seats: Vec<Seat>,
    others: (&Placement, &Transports),
) -> anyhow::Result<Vec<Node>> {
    match devices {
        Devices::Cpu(cpu) => start_on(args, vec![cpu], None, seats, others).await,
        Devices::Gpus(gpus) => start_on(args, gpus, Some(cuda::TOLERANCE), seats, others).await,
    }
}

/// With a `tolerance`, each device's kernels are first held to the reference.
async fn start_on<B: Backend>(
    args: &Models,
    backends: Vec<B>,
    tolerance: Option<f32>,
    seats: Vec<Seat>,
    others: (&Placement, &Transports),
) -> anyhow::Result<Vec<Node>> {
    let progress = progress::reporter();
    let overrides = Overrides {
        hub_revision: args.hub_revision.clone(),
        chat_template: args.chat_template.clone(),
        context: args.max_model_len,
        names: args.served_model_name.clone(),
        quantize: args.precision.weights(),
    };
    let (target, draft) =
        checkpoints(args.model.as_deref(), args.draft.as_deref(), &overrides, &progress).await?;

    let homes: Vec<_> = (0..seats.len()).map(|seat| seat * backends.len() / seats.len()).collect();
    let is_shared = |pair: &[Seat], at: usize| pair[0].0 != pair[1].0 && homes[at] == homes[at + 1];
    ensure!(
        others.1.choice != Choice::Nccl
            || !seats.windows(2).zip(0..).any(|(pair, at)| is_shared(pair, at)),
        "--transport nccl cannot join a prefill and a decode node on one device; give --device more \
         GPUs, or use another --transport"
    );
    let job = Job { args, target, draft, tolerance };
    let loaded = tokio::task::block_in_place(|| {
        side_by_side(backends.into_iter().enumerate(), |(index, backend)| {
            let nodes = homes.iter().filter(|home| **home == index).count();
            job.load(
                backend.with_kv_dtype(args.precision.kv()),
                nodes,
                &if index == 0 { progress.clone() } else { quiet() },
            )
        })
    });
    drop(progress);
    let loaded = loaded.into_iter().collect::<anyhow::Result<Vec<_>>>()?;

    let mut nodes = Vec::new();
    for ((role, port), home) in seats.into_iter().zip(homes) {
        let (stack, settings) = &loaded[home];
        let node = Node::start(stack, *settings, role, port, others).await?;
        let (name, device) = (&stack.target.checkpoint.name, stack.backend.describe());
        let (id, tokens) = (&node.member().id, settings.blocks.tokens());
        tracing::info!("{id} has {name} on {device}, with KV for {tokens} tokens");
        nodes.push(node);
    }
    Ok(nodes)
}

/// Opens `--model` and `--draft`, or their defaults.
pub async fn checkpoints(
    model: Option<&str>,
    draft: Option<&str>,
    overrides: &Overrides,
    progress: &Progress,
) -> anyhow::Result<(Checkpoint, Draft<Checkpoint>)> {
    let default_draft = if model.is_some() { "lookup" } else { DEFAULT_DRAFT };
    let of_draft = Overrides { quantize: overrides.quantize, ..Overrides::default() };
    // The draft comes first, since a fault in it should not wait for the larger download.
    let draft = match draft.unwrap_or(default_draft) {
        "none" => Draft::None,
        "lookup" => Draft::Lookup,
        name => Draft::Model(Checkpoint::open_with(name, &of_draft, progress).await?),
    };
    Ok((Checkpoint::open_with(model.unwrap_or(DEFAULT_MODEL), overrides, progress).await?, draft))
}

/// What each device loads.
struct Job<'a> {
    args: &'a Models,
    target: Checkpoint,
    draft: Draft<Checkpoint>,
    tolerance: Option<f32>,
}

impl Job<'_> {
    fn load<B: Backend>(
        &self,
        backend: B,
        nodes: usize,
        progress: &Progress,
    ) -> anyhow::Result<(Arc<Stack<B>>, Settings)> {
        let Models { max_step_tokens, draft_tokens, kv_memory, .. } = *self.args;
        let (target, draft, kv_memory) = (&self.target, &self.draft, kv_memory.map(|size| size.0));
        let needs = MemoryNeeds::new(&backend, target, draft.model(), nodes, max_step_tokens);
        let mut blocks = needs.pool(available(&backend)?, kv_memory)?;
        if let Some(tolerance) = self.tolerance {
            for model in [target].into_iter().chain(draft.model()) {
                check_kernels(&backend, model, max_step_tokens, tolerance)?;
            }
        }
        let stack = Stack::load(backend, target.clone(), draft.clone(), progress)?;
        // A device says exactly what padding and code have left.
        if let free @ Available::Device(_) = available(&stack.backend)? {
            blocks = needs.loaded().pool(free, kv_memory)?;
        }
        Ok((stack, Settings { blocks, max_step_tokens, draft_tokens, poison_kv: false }))
    }
}

fn check_kernels<B: Backend>(
    backend: &B,
    model: &Checkpoint,
    rows: usize,
    tolerance: f32,
) -> anyhow::Result<()> {
    check_shapes(backend, &model.shapes(rows), tolerance).map_err(|failure| match failure {
        Failure::Device(error) => error.into(),
        wrong => anyhow!(
            "{} fails the check of its kernels for {}, so it will not serve: {wrong}; use another \
             --device, and please report this with the output of `tandem doctor`",
            backend.describe(),
            model.name
        ),
    })
}

pub fn available<B: Backend>(backend: &B) -> Result<Available, DeviceError> {
    Ok(backend.free_memory()?.map_or_else(|| Available::Host(host_memory()), Available::Device))
}

/// What the machine can spare, or what this process's cgroup still allows if that is less.
pub fn host_memory() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let limits = sysinfo::get_current_pid().ok().and_then(|pid| {
        let only_this = ProcessesToUpdate::Some(&[pid]);
        system.refresh_processes_specifics(only_this, false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    // Inside a container, its cgroup may be mounted as the root.
    let limits = limits.or_else(|| system.cgroup_limits());
    // A cgroup's cached files can be reclaimed, so only its anonymous memory counts as taken.
    let allowed = limits.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    system.available_memory().min(allowed)
}
