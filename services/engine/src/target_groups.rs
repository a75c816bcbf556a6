//! The cache groups of a target, and their sizes.

use tandem_core::LayerHook;
use tandem_domain::{Blocks, Digest, GroupId};
use tandem_kernels::{KvShape, Ops};
use tandem_kv_cache::pool_sizes::{Split, split};
use tandem_kv_cache::{CacheGroup, CacheLayout, Retention, SlidingWindow};
use tandem_model::{KvBlocks, KvLayer, PoolKind};

use crate::LoadedModels;

/// The group of the target's layers that keep only a window or snapshots. No model has both.
const SECONDARY: GroupId = GroupId(1);

/// Calls `on_layer` with the cache group of a decoder layer and its layer there.
pub fn report(on_layer: LayerHook<'_>, KvLayer { pool, index }: KvLayer) {
    on_layer(if pool == PoolKind::Whole { GroupId::PRIMARY } else { SECONDARY }, index);
}

/// The target's cache groups for steps of up to `rows` rows, in the memory of `blocks` for every layer.
pub fn target_groups<B: Ops>(
    loaded: &LoadedModels<B>,
    rows: usize,
    blocks: Blocks,
) -> (KvBlocks, Vec<CacheGroup>) {
    let spec = &loaded.target.checkpoint.spec;
    let revision = loaded.target.revision;
    let aux_layers = &loaded.aux_hidden_layers;
    let mut sizes = KvBlocks::whole(blocks);
    let mut groups = vec![CacheGroup::required_kv(revision, blocks)];
    if let Some(tokens) = spec.freed_window() {
        let window = SlidingWindow { tokens, step_tokens: rows };
        let freed = spec.freed_layers().into_iter().filter(|is_freed| *is_freed).count();
        // Those of the whole model, so that the pools' sizes do not depend on the width.
        let page_bytes = loaded.backends[0].page_bytes(spec.heads());
        let state_bytes = aux_layers.len() * KvShape::state_page_bytes(spec.hidden_size);
        let whole = (spec.layers.len() - freed) * page_bytes + state_bytes;
        let Split { whole, windows } =
            split(blocks, Split { whole, windows: freed * page_bytes }, window);
        // The null block comes on top.
        sizes = KvBlocks { whole, windows: Some(windows + Blocks(1)), ..sizes };
        groups[0].retention = Retention::Required(whole);
        groups.push(CacheGroup {
            layout: CacheLayout::Kv,
            retention: Retention::Window(windows, window),
            revision: Digest::of("windows", [revision.0]),
        });
    }
    sizes.recurrent = spec.recurrent_pools(blocks);
    groups.extend(sizes.recurrent.map(|pools| CacheGroup::snapshots(revision, pools)));
    if !aux_layers.is_empty() {
        // They are the target's own, so drafts that read the same layers share them.
        groups.push(CacheGroup {
            layout: CacheLayout::HiddenStates,
            retention: Retention::Alongside(GroupId::PRIMARY),
            revision: Digest::of(&format!("states of {aux_layers:?}"), [revision.0]),
        });
    }
    (sizes, groups)
}
