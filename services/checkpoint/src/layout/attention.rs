//! The tensors of grouped-query attention.

use tandem_kernels::Heads;

use super::linear::{Group, LinearGroups, named, tensor};
use crate::AttentionSpec;
use crate::tensors::Runs;

pub struct AttentionGroups {
    pub(super) heads: Heads,
    pub qkv: LinearGroups,
    pub output_gate: Option<LinearGroups>,
    pub head_norms: Option<Group>,
    pub sinks: Option<Group>,
}

impl AttentionGroups {
    pub(super) fn new(layer: &str, spec: AttentionSpec, inputs: usize) -> Self {
        let heads = spec.heads;
        let module = &format!("{layer}.self_attn");
        let queries = (heads.query * heads.dim) << u8::from(spec.gates_output);
        let keys = heads.kv * heads.dim;
        let parts = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)];
        let linear = |parts| LinearGroups::new(module, parts, inputs, spec.qkv_bias);
        let mut qkv = linear(&parts);
        let mut output_gate = None;
        if spec.gates_output {
            let [query, gate] = Runs::in_turn([heads.dim; 2]);
            qkv = qkv.with_runs(query);
            output_gate = Some(linear(&parts[..1]).with_runs(gate));
        }
        let head_norm = |name| tensor(&format!("{module}.{name}"), &[heads.dim]);
        Self {
            heads,
            qkv,
            output_gate,
            head_norms: spec.qk_norm.then(|| ["q_norm", "k_norm"].map(head_norm).into()),
            sinks: spec.has_sinks.then(|| vec![named(format!("{module}.sinks"), &[heads.query])]),
        }
    }

    pub(super) fn linears(&self) -> impl Iterator<Item = &LinearGroups> {
        [&self.qkv].into_iter().chain(&self.output_gate)
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Group> {
        let linears = [self.qkv].into_iter().chain(self.output_gate);
        let vectors = self.head_norms.into_iter().chain(self.sinks);
        vectors.chain(linears.flat_map(LinearGroups::into_all))
    }
}
