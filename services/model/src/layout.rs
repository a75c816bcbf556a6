//! Which tensors a model has.

use tandem_kernels::Dtype;
use tandem_kernels::conformance::Weight;

use crate::tensors::{Tensors, Wanted};
use crate::{Config, ModelError};

/// Tensors that become one weight.
pub type Group = Vec<Wanted>;

fn tensor(name: &str, shape: &[usize]) -> Wanted {
    Wanted { name: format!("{name}.weight"), shape: shape.into() }
}

/// All of a model's weights.
pub struct Groups<'a> {
    config: &'a Config,
    pub embedding: Group,
    pub norm: Group,
    pub output: Option<Group>,
}

impl<'a> Groups<'a> {
    pub fn new(config: &'a Config, has_own_output: bool) -> Self {
        let table = [config.embeddings, config.width];
        Self {
            config,
            embedding: vec![tensor("model.embed_tokens", &table)],
            norm: vec![tensor("model.norm", &[config.width])],
            output: has_own_output.then(|| vec![tensor("lm_head", &table)]),
        }
    }

    pub fn layers(&self) -> impl Iterator<Item = LayerGroups> {
        (0..self.config.layers).map(|layer| layer_groups(self.config, layer))
    }

    /// Each different shape and precision among the matrices: a layer's in order, then the rest.
    pub fn shapes(&self, dtype: impl Fn(&Wanted) -> Dtype) -> Vec<Weight> {
        let mut shapes = Vec::new();
        let mut add = |group: &Group, is_gated: bool| {
            let outputs =
                group.iter().map(|part| part.shape[0]).sum::<usize>() >> u8::from(is_gated);
            let weight =
                Weight { dtype: dtype(&group[0]), inputs: group[0].shape[1], outputs, is_gated };
            if !shapes.contains(&weight) {
                shapes.push(weight);
            }
        };
        for LayerGroups { qkv, attention_out, gate_up, down, .. } in self.layers() {
            add(&qkv.weight, false);
            add(&attention_out.weight, false);
            add(&gate_up.weight, gate_up.bias.is_none());
            add(&down.weight, false);
        }
        self.output.iter().chain([&self.embedding]).for_each(|group| add(group, false));
        shapes
    }
}

pub fn has_own_output(config: &Config, tensors: &Tensors) -> bool {
    !config.is_tied || tensors.names().any(|name| name == "lm_head.weight")
}

/// Matrices that take the same input, with their biases if they have some.
pub struct LinearGroups {
    pub weight: Group,
    pub bias: Option<Group>,
}

pub struct LayerGroups {
    pub attention_norm: Group,
    pub qkv: LinearGroups,
    pub head_norms: Option<Group>,
    pub attention_out: LinearGroups,
    pub mlp_norm: Group,
    pub gate_up: LinearGroups,
    pub down: LinearGroups,
}

impl LayerGroups {
    fn into_all(self) -> impl Iterator<Item = Group> {
        let linear = [self.qkv, self.attention_out, self.gate_up, self.down];
        let linear = linear.into_iter().flat_map(|linear| [Some(linear.weight), linear.bias]);
        [Some(self.attention_norm), Some(self.mlp_norm), self.head_norms]
            .into_iter()
            .chain(linear)
            .flatten()
    }
}

fn layer_groups(config: &Config, layer: usize) -> LayerGroups {
    let Config { width, inner_width, heads, ref switches, .. } = *config;
    let (queries, keys) = (heads.query * heads.dim, heads.kv * heads.dim);
    let path = |name: &str| format!("model.layers.{layer}.{name}");
    let norm = |name: &str, width: usize| tensor(&path(name), &[width]);
    let linear = |parts: &[(&str, usize)], inputs: usize, has_bias: bool| {
        let weight = |&(name, outputs)| tensor(&path(name), &[outputs, inputs]);
        let bias = |&(name, outputs)| Wanted { name: path(name) + ".bias", shape: vec![outputs] };
        let bias = has_bias.then(|| parts.iter().map(bias).collect());
        LinearGroups { weight: parts.iter().map(weight).collect(), bias }
    };
    let qkv =
        [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
    let gate_up = [("mlp.gate_proj", inner_width), ("mlp.up_proj", inner_width)];
    let head_norms = ["self_attn.q_norm", "self_attn.k_norm"];
    LayerGroups {
        attention_norm: vec![norm("input_layernorm", width)],
        qkv: linear(&qkv, width, switches.qkv_bias),
        head_norms: switches
            .head_norms
            .then(|| head_norms.map(|name| norm(name, heads.dim)).into()),
        attention_out: linear(&[("self_attn.o_proj", width)], queries, switches.attention_out_bias),
        mlp_norm: vec![norm("post_attention_layernorm", width)],
        gate_up: linear(&gate_up, width, switches.mlp_bias),
        down: linear(&[("mlp.down_proj", width)], inner_width, switches.mlp_bias),
    }
}

/// Checks every tensor against the config, and returns their size in bytes.
pub fn check(model: &str, config: &Config, tensors: &Tensors) -> Result<u64, ModelError> {
    let Groups { embedding, norm, output, .. } =
        Groups::new(config, has_own_output(config, tensors));
    let layers = (0..config.layers).flat_map(|layer| layer_groups(config, layer).into_all());
    let (mut bytes, mut used) = (0, std::collections::HashSet::new());
    for group in [embedding, norm].into_iter().chain(output).chain(layers) {
        bytes += tensors.check(&group)?;
        used.extend(group.into_iter().map(|wanted| wanted.name));
    }
    // A layer's tensor that went unused would mean wrong answers. Old checkpoints store the
    // rotary frequencies, which follow from the config.
    let is_stray = |name: &&str| {
        name.starts_with("model.layers.") && !used.contains(*name) && !name.ends_with(".inv_freq")
    };
    match tensors.names().filter(is_stray).min() {
        Some(name) => {
            let what = format!("config.json has no place for the tensor {name}");
            Err(ModelError::Inconsistent { model: model.into(), what })
        }
        None => Ok(bytes),
    }
}
