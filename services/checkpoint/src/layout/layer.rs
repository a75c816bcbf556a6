//! The tensors of one decoder layer.

use super::attention::AttentionGroups;
use super::delta::DeltaGroups;
use super::latent::LatentGroups;
use super::linear::{Group, LinearGroups, named, tensor};
use crate::expert_tensors::ExpertNames;
use crate::spec::{DenseSpec, ExpertsSpec};
use crate::tensors::Purpose;
use crate::{Ffn, LayerSpec, Mixer, ModelSpec};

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

/// The tensors of a mixer, up to its projection into the residual stream.
pub enum MixerGroups {
    Attention(AttentionGroups),
    GatedDelta(DeltaGroups),
    LatentAttention(LatentGroups),
}

impl MixerGroups {
    /// Those that become matrices.
    pub(super) fn matrices(&self) -> Vec<&Group> {
        match self {
            Self::Attention(attention) => {
                attention.linears().map(|linear| &linear.weight).collect()
            }
            Self::GatedDelta(delta) => vec![&delta.projections.weight],
            Self::LatentAttention(latent) => {
                latent.linears().map(|linear| &linear.weight).collect()
            }
        }
    }

    fn into_all(self) -> Vec<Group> {
        match self {
            Self::Attention(attention) => attention.into_all().collect(),
            Self::GatedDelta(delta) => delta.into_all().collect(),
            Self::LatentAttention(latent) => latent.into_all().collect(),
        }
    }
}

pub struct LayerGroups {
    pub mixer_norm: Group,
    pub mixer: MixerGroups,
    pub mixer_out: LinearGroups,
    pub mlp_norm: Group,
    /// The only MLP, or the shared expert.
    pub mlp: Option<MlpGroups>,
    pub experts: Option<ExpertsGroups>,
}

impl LayerGroups {
    pub(super) fn new(spec: &ModelSpec, names: ExpertNames, index: usize) -> Self {
        let hidden_size = spec.hidden_size;
        let LayerSpec { mixer, ffn } = spec.layers[index];
        // An EAGLE-3 draft's first layer takes an embedding and a state side by side.
        let mixer_inputs =
            if index == 0 && spec.eagle().is_some() { 2 * hidden_size } else { hidden_size };
        let layer = &format!("model.layers.{index}");
        let norm = |name: &str| vec![tensor(&format!("{layer}.{name}"), &[hidden_size])];
        let output = |name, has_bias| {
            LinearGroups::new(layer, &[(name, hidden_size)], mixer.output_width(), has_bias)
        };
        let (mixer, mixer_out) = match mixer {
            Mixer::Attention(attention) => (
                MixerGroups::Attention(AttentionGroups::new(layer, attention, mixer_inputs)),
                output("self_attn.o_proj", attention.output_bias),
            ),
            Mixer::GatedDelta(delta) => (
                MixerGroups::GatedDelta(DeltaGroups::new(layer, delta, mixer_inputs)),
                output("linear_attn.out_proj", false),
            ),
            Mixer::LatentAttention(latent) => (
                MixerGroups::LatentAttention(LatentGroups::new(layer, latent, mixer_inputs)),
                output("self_attn.o_proj", latent.bias),
            ),
        };
        let mlp = format!("{layer}.{}", if let Ffn::Dense(_) = ffn { "mlp" } else { names.shared });
        let projections = ExpertNames::USUAL.projections;
        Self {
            mixer_norm: norm("input_layernorm"),
            mixer,
            mixer_out,
            mlp_norm: norm("post_attention_layernorm"),
            mlp: ffn.dense().map(|dense| MlpGroups::new(&mlp, projections, hidden_size, dense)),
            experts: ffn
                .experts()
                .map(|experts| ExpertsGroups::new(layer, names, hidden_size, experts)),
        }
    }

    pub(super) fn into_all(self) -> impl Iterator<Item = Group> {
        let mixer = [self.mixer_norm, self.mlp_norm].into_iter().chain(self.mixer.into_all());
        let mlp = self.mlp.into_iter().flat_map(|mlp| [mlp.gate_up, mlp.down]);
        let linears = [self.mixer_out].into_iter().chain(mlp);
        let experts = self.experts.into_iter().flat_map(ExpertsGroups::into_all);
        mixer.chain(linears.flat_map(LinearGroups::into_all)).chain(experts)
    }
}
