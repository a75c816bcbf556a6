//! From the model flags to loaded weights and a node's settings.

use std::sync::Arc;

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};
use tandem_engine::{Draft, Stack};
use tandem_kernels::Backend;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_model::Checkpoint;
use tandem_node::{MemoryNeeds, Settings};

use crate::args::{Device, Models};
use crate::progress;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
const DEFAULT_DRAFT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Loads the models for `nodes` nodes to share. All that can be checked is checked first.
pub async fn load(args: &Models, nodes: usize) -> anyhow::Result<(Arc<Stack<Cpu>>, Settings)> {
    let backend = match args.device {
        Device::Cpu => Cpu::new(
            args.threads.unwrap_or_else(Cpu::available_threads),
            args.cpu_isa.unwrap_or_else(Isa::best),
        )?,
    };
    let progress = progress::reporter();
    let default_draft = if args.model.is_some() { "lookup" } else { DEFAULT_DRAFT };
    // The draft comes first, since a fault in it should not wait for the larger download.
    let draft = match args.draft.as_deref().unwrap_or(default_draft) {
        "none" => Draft::None,
        "lookup" => Draft::Lookup,
        name => Draft::Model(Checkpoint::open(name, &progress).await?),
    };
    let target =
        Checkpoint::open(args.model.as_deref().unwrap_or(DEFAULT_MODEL), &progress).await?;

    let Models { max_step_tokens, draft_tokens, kv_memory, .. } = *args;
    let needs = MemoryNeeds::new(&backend, &target, draft.model(), nodes, max_step_tokens);
    let blocks = needs.pool(available_memory(), kv_memory.map(|size| size.0))?;
    let stack =
        tokio::task::block_in_place(move || Stack::load(backend, target, draft, &progress))?;
    let (name, device) = (&stack.target.checkpoint.name, stack.backend.describe());
    tracing::info!("loaded {name} on {device}, with KV for {} tokens a node", blocks.tokens());
    Ok((stack, Settings { blocks, max_step_tokens, draft_tokens, poison_kv: false }))
}

/// What the machine can spare, or what this process's cgroup still allows if that is less.
fn available_memory() -> u64 {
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
