//! The tensors of one decoder layer.

use crate::expert_tensors::ExpertNames;
use crate::spec::{DenseSpec, ExpertsSpec};
use crate::tensors::{Purpose, Wanted};
use crate::{Ffn, ModelSpec};

/// Tensors that become one weight.
pub type Group = Vec<Wanted>;

pub(super) fn named(name: String, shape: &[usize]) -> Wanted {
    Wanted {
        name,
        shape: shape.into(),
        purpose: Purpose::Other,
        kept: None,
        outputs: None,
        columns: None,
        is_copy: false,
    }
}

/// The weight of a module.
pub(super) fn tensor(module: &str, shape: &[usize]) -> Wanted {
    named(format!("{module}.weight"), shape)
}

/// Matrices that take the same input, or the leaves of one matrix, with their biases if they have some.
pub struct LinearGroups {
    pub weight: Group,
    pub bias: Option<Group>,
}

impl LinearGroups {
    /// `parts` are modules under `parent`, each with its outputs.
    fn new(parent: &str, parts: &[(&str, usize)], inputs: usize, has_bias: bool) -> Self {
        let weight = |&(name, outputs): &(&str, usize)| {
            tensor(&format!("{parent}.{name}"), &[outputs, inputs])
        };
        let bias =
            |&(name, outputs): &(&str, usize)| named(format!("{parent}.{name}.bias"), &[outputs]);
        let bias = has_bias.then(|| parts.iter().map(bias).collect());
        Self { weight: parts.iter().map(weight).collect(), bias }
    }

    fn with_purpose(mut self, purpose: Purpose) -> Self {
        self.weight.iter_mut().for_each(|wanted| wanted.purpose = purpose);
        self
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Group> {
        [self.weight].into_iter().chain(self.bias)
    }
}

pub struct MlpGroups {
    pub gate_up: LinearGroups,
    pub down: LinearGroups,
}

impl MlpGroups {
    fn new(parent: &str, [gate, up, down]: [&str; 3], hidden_size: usize, mlp: DenseSpec) -> Self {
        let DenseSpec { intermediate_size, bias } = mlp;
        let gate_up = [(gate, intermediate_size), (up, intermediate_size)];
        Self {
            gate_up: LinearGroups::new(parent, &gate_up, hidden_size, bias),
            down: LinearGroups::new(parent, &[(down, hidden_size)], intermediate_size, bias),
        }
    }
}

/// The same projection of all of a layer's experts.
#[derive(Default)]
pub struct ExpertLinears {
    /// One for each expert.
    pub weights: Vec<Group>,
    /// Expert by expert. It is empty if they have none.
    pub biases: Group,
}

impl ExpertLinears {
    fn push(&mut self, linear: LinearGroups) {
        let LinearGroups { weight, bias } = linear.with_purpose(Purpose::Expert);
        self.weights.push(weight);
        self.biases.extend(bias.into_iter().flatten());
    }

    fn into_all(self) -> impl Iterator<Item = Group> {
        self.weights.into_iter().chain(Some(self.biases).filter(|biases| !biases.is_empty()))
    }
}

pub struct ExpertsGroups {
    pub router: LinearGroups,
    pub selection_bias: Option<Group>,
    pub gate_up: ExpertLinears,
    pub down: ExpertLinears,
    pub shared_gate: Option<LinearGroups>,
}

impl ExpertsGroups {
    fn new(layer: &str, names: ExpertNames, hidden_size: usize, spec: ExpertsSpec) -> Self {
        let count = spec.router.experts;
        let each = DenseSpec { intermediate_size: spec.intermediate_size, bias: spec.bias };
        let mut gate_up = ExpertLinears::default();
        let mut down = ExpertLinears::default();
        for expert in 0..count {
            let parent = format!("{layer}.{}.{expert}", names.experts);
            let mlp = MlpGroups::new(&parent, names.projections, hidden_size, each);
            gate_up.push(mlp.gate_up);
            down.push(mlp.down);
        }
        let router = |name, outputs, has_bias| {
            LinearGroups::new(layer, &[(name, outputs)], hidden_size, has_bias)
                .with_purpose(Purpose::Router)
        };
        let selection_bias =
            named(format!("{layer}.{}.e_score_correction_bias", names.router), &[count]);
        Self {
            router: router(names.router, count, spec.bias),
            selection_bias: spec.has_selection_bias.then(|| vec![selection_bias]),
            gate_up,
            down,
            shared_gate: spec.gates_shared.then(|| router("mlp.shared_expert_gate", 1, false)),
        }
    }

    fn into_all(self) -> impl Iterator<Item = Group> {
        let routers =
            [self.router].into_iter().chain(self.shared_gate).flat_map(LinearGroups::into_all);
        routers
            .chain(self.selection_bias)
            .chain(self.gate_up.into_all())
            .chain(self.down.into_all())
    }
}

pub struct LayerGroups {
    pub attention_norm: Group,
    pub qkv: LinearGroups,
    pub head_norms: Option<Group>,
    pub sinks: Option<Group>,
    pub attention_out: LinearGroups,
    pub mlp_norm: Group,
    /// The only MLP, or the shared expert.
    pub mlp: Option<MlpGroups>,
    pub experts: Option<ExpertsGroups>,
}

impl LayerGroups {
    pub(super) fn new(spec: &ModelSpec, names: ExpertNames, index: usize) -> Self {
        let hidden_size = spec.hidden_size;
        let attention = spec.layers[index].attention();
        let ffn = spec.layers[index].ffn;
        let heads = attention.heads;
        // An EAGLE-3 draft's first layer takes an embedding and a state side by side.
        let qkv_inputs =
            if index == 0 && spec.eagle().is_some() { 2 * hidden_size } else { hidden_size };
        let queries = heads.query * heads.dim;
        let keys = heads.kv * heads.dim;
        let layer = &format!("model.layers.{index}");
        let norm = |name: &str, size: usize| tensor(&format!("{layer}.{name}"), &[size]);
        let qkv =
            [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
        let output = [("self_attn.o_proj", hidden_size)];
        let head_norms = ["self_attn.q_norm", "self_attn.k_norm"];
        let sinks = named(format!("{layer}.self_attn.sinks"), &[heads.query]);
        let mlp = format!("{layer}.{}", if let Ffn::Dense(_) = ffn { "mlp" } else { names.shared });
        let projections = ExpertNames::USUAL.projections;
        Self {
            attention_norm: vec![norm("input_layernorm", hidden_size)],
            qkv: LinearGroups::new(layer, &qkv, qkv_inputs, attention.qkv_bias),
            head_norms: attention
                .qk_norm
                .then(|| head_norms.map(|name| norm(name, heads.dim)).into()),
            sinks: attention.has_sinks.then(|| vec![sinks]),
            attention_out: LinearGroups::new(layer, &output, queries, attention.output_bias),
            mlp_norm: vec![norm("post_attention_layernorm", hidden_size)],
            mlp: ffn.dense().map(|dense| MlpGroups::new(&mlp, projections, hidden_size, dense)),
            experts: ffn
                .experts()
                .map(|experts| ExpertsGroups::new(layer, names, hidden_size, experts)),
        }
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Group> {
        let norms = [self.attention_norm, self.mlp_norm].into_iter().chain(self.head_norms);
        let mlp = self.mlp.into_iter().flat_map(|mlp| [mlp.gate_up, mlp.down]);
        let linears = [self.qkv, self.attention_out].into_iter().chain(mlp);
        let experts = self.experts.into_iter().flat_map(ExpertsGroups::into_all);
        norms.chain(self.sinks).chain(linears.flat_map(LinearGroups::into_all)).chain(experts)
    }
}
