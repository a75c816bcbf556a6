//! The size and use of the decode nodes' KV caches, as vLLM's metrics give them.

use std::collections::BTreeMap;

use tandem_domain::BLOCK_TOKENS;
use tandem_proto::v1::{NodeStatus, Role};
use tandem_telemetry::Sheet;

/// The target's blocks on all decode nodes of one model.
#[derive(Clone, Copy, Default)]
pub struct KvUsage {
    /// Held by requests. Blocks that only the prefix cache holds do not count.
    pub used_blocks: u64,
    pub total_blocks: u64,
}

impl KvUsage {
    pub fn fraction(&self) -> f64 {
        self.used_blocks as f64 / self.total_blocks.max(1) as f64
    }
}

/// Has each model that has a decode node.
pub fn by_model(nodes: &[NodeStatus]) -> BTreeMap<String, KvUsage> {
    let mut models = BTreeMap::<String, KvUsage>::new();
    for node in nodes.iter().filter(|node| node.role() == Role::Decode) {
        let pool = node.target_kv.unwrap_or_default();
        let usage = models.entry(node.model.clone()).or_default();
        usage.used_blocks += pool.used;
        usage.total_blocks += pool.used + pool.cached + pool.free;
    }
    models
}

/// Adds `vllm:cache_config_info`, from which an endpoint picker sizes its index of prefixes.
pub fn describe_cache_config(sheet: &mut Sheet, model: Option<&str>, total_blocks: u64) {
    let block_size = BLOCK_TOKENS.to_string();
    let num_gpu_blocks = total_blocks.to_string();
    let mut labels = vec![("block_size", &*block_size), ("num_gpu_blocks", &*num_gpu_blocks)];
    labels.extend(model.map(|model| ("model_name", model)));
    let help = "The tokens in a KV block, and the blocks of the decode nodes, on any device.";
    sheet.add("vllm:cache_config_info", &labels, 1.0, help);
}
