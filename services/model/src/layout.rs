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

    pub fn layers(&self) -> impl Iterator<Item = [Group; 6]> {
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
        for [_, qkv, attention_out, _, gate_up, down] in self.layers() {
            add(&qkv, false);
            add(&attention_out, false);
            add(&gate_up, true);
            add(&down, false);
        }
        self.output.iter().chain([&self.embedding]).for_each(|group| add(group, false));
        shapes
    }
}

pub fn has_own_output(config: &Config, tensors: &Tensors) -> bool {
    !config.is_tied || tensors.names().any(|name| name == "lm_head.weight")
}

/// In the order of a layer's fields.
fn layer_groups(config: &Config, layer: usize) -> [Group; 6] {
    let Config { width, inner_width, heads, .. } = *config;
    let (queries, keys) = (heads.query * heads.dim, heads.kv * heads.dim);
    let part = |name: &str, shape: &[usize]| tensor(&format!("model.layers.{layer}.{name}"), shape);
    [
        vec![part("input_layernorm", &[width])],
        vec![
            part("self_attn.q_proj", &[queries, width]),
            part("self_attn.k_proj", &[keys, width]),
            part("self_attn.v_proj", &[keys, width]),
        ],
        vec![part("self_attn.o_proj", &[width, queries])],
        vec![part("post_attention_layernorm", &[width])],
        vec![
            part("mlp.gate_proj", &[inner_width, width]),
            part("mlp.up_proj", &[inner_width, width]),
        ],
        vec![part("mlp.down_proj", &[width, inner_width])],
    ]
}

/// Checks every tensor against the config, and returns their size in bytes.
pub fn check(model: &str, config: &Config, tensors: &Tensors) -> Result<u64, ModelError> {
    let Groups { embedding, norm, output, .. } =
        Groups::new(config, has_own_output(config, tensors));
    let layers = (0..config.layers).flat_map(|layer| layer_groups(config, layer));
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
