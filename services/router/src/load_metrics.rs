//! `/metrics/load`: the gauges that the Gateway API's endpoint picker reads, under vLLM's names.
//!
//! The picker takes only the first series of a name, so each gauge here covers all models. The picker
//! sends no key, so the page may be public, and must name no model, node or release.

use tandem_proto::v1::NodeStatus;
use tandem_telemetry::Sheet;

use crate::kv_usage::{self, KvUsage};
use crate::service::Service;

pub fn describe(service: &Service) -> Sheet {
    let mut sheet = Sheet::default();
    let help = "This router's requests that have no token yet.";
    sheet.add("vllm:num_requests_waiting", &[], service.meters.total_waiting(), help);
    let help = "This router's requests that have had a token.";
    sheet.add("vllm:num_requests_running", &[], service.meters.total_running(), help);
    describe_kv(&service.directory.statuses(), &mut sheet);
    sheet
}

fn describe_kv(nodes: &[NodeStatus], sheet: &mut Sheet) {
    let models = kv_usage::by_model(nodes);
    // A mean would hide a model that is out of blocks, since it cannot use those of another.
    let fullest = models.values().map(KvUsage::fraction).fold(0.0, f64::max);
    let help = "The part of the fullest model's KV cache that requests hold, from 0 to 1.";
    sheet.add("vllm:kv_cache_usage_perc", &[], fullest, help);
    let total_blocks = models.values().map(|usage| usage.total_blocks).sum();
    kv_usage::describe_cache_config(sheet, None, total_blocks);
}

#[cfg(test)]
mod tests {
    use tandem_proto::v1::{KvPool, Role};

    use super::*;

    fn node(model: &str, role: Role, used: u64) -> NodeStatus {
        let pool = KvPool { used, cached: 10, free: 90 - used, ..Default::default() };
        let role = role.into();
        NodeStatus { model: model.into(), role, target_kv: Some(pool), ..Default::default() }
    }

    #[test]
    fn kv_usage_is_the_fullest_models_and_only_decode_nodes_count() {
        let nodes = [
            node("a", Role::Decode, 10),
            node("a", Role::Prefill, 90),
            node("b", Role::Decode, 80),
            node("b", Role::Decode, 20),
        ];
        let mut sheet = Sheet::default();
        describe_kv(&nodes, &mut sheet);
        let text = sheet.into_text();
        assert!(text.contains("\nvllm:kv_cache_usage_perc 0.5\n"), "{text}");
        assert!(text.contains("num_gpu_blocks=\"300\""), "{text}");
    }
}
