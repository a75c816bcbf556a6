//! Which tensors a model has, by the names that transformers gives them.

#![allow(missing_docs, reason = "the fields are named after the weights that they become")]

use std::collections::{BTreeSet, HashSet};

use tandem_kernels::Weight;

use crate::config::Flaw;
use crate::tensors::{Tensors, Wanted};
use crate::{EagleSpec, Ffn, LayerSpec, Mixer, ModelError, ModelSpec};

/// Tensors that become one weight.
pub type Group = Vec<Wanted>;

fn tensor(name: &str, shape: &[usize]) -> Wanted {
    Wanted { name: format!("{name}.weight"), shape: shape.into(), gives_logits: false, kept: None }
}

/// All of a model's weights.
pub struct Groups<'a> {
    spec: &'a ModelSpec,
    /// Absent in a draft that uses its target's.
    pub embedding: Option<Group>,
    pub norm: Group,
    pub output: Option<Group>,
    pub fusion: Option<FusionGroups>,
}

/// What an EAGLE-3 draft has besides.
pub struct FusionGroups {
    pub joint_norm: Option<Group>,
    pub aux_norms: Vec<Group>,
    pub matrix: Group,
    pub state_norm: Group,
}

impl FusionGroups {
    fn new(hidden_size: usize, eagle: &EagleSpec) -> Self {
        let aux_hidden_layers = eagle.aux_layer_count();
        let joined = eagle.aux_layer_count() * eagle.target_hidden_size;
        let aux_norm =
            |aux_layer| vec![tensor(&format!("fc_norm.{aux_layer}"), &[eagle.target_hidden_size])];
        Self {
            joint_norm: eagle.norms_together.then(|| vec![tensor("input_norm", &[joined])]),
            aux_norms: (0..aux_hidden_layers).filter(|_| eagle.norms_apart).map(aux_norm).collect(),
            matrix: vec![tensor("fc", &[hidden_size, joined])],
            state_norm: vec![tensor("model.layers.0.hidden_norm", &[hidden_size])],
        }
    }

    fn into_all(self) -> impl Iterator<Item = Group> {
        self.joint_norm.into_iter().chain(self.aux_norms).chain([self.matrix, self.state_norm])
    }
}

impl<'a> Groups<'a> {
    pub fn new(spec: &'a ModelSpec, has_own_output: bool) -> Self {
        let table = [spec.vocab_size, spec.hidden_size];
        let eagle = spec.eagle.as_ref();
        let output = [eagle.map_or(spec.vocab_size, |eagle| eagle.logits), spec.hidden_size];
        Self {
            spec,
            embedding: Some(vec![Wanted {
                gives_logits: spec.is_tied,
                ..tensor("model.embed_tokens", &table)
            }]),
            fusion: eagle.map(|eagle| FusionGroups::new(spec.hidden_size, eagle)),
            norm: vec![tensor("model.norm", &[spec.hidden_size])],
            output: has_own_output
                .then(|| vec![Wanted { gives_logits: true, ..tensor("lm_head", &output) }]),
        }
    }

    /// Those of a checkpoint. With fewer `logits`, the output layer is the first rows of its table.
    pub(crate) fn of(spec: &'a ModelSpec, tensors: &Tensors, logits: Option<usize>) -> Self {
        let mut groups = Self::new(spec, !spec.is_tied || tensors.has("lm_head"));
        groups.embedding.take_if(|_| groups.fusion.is_some() && !tensors.has("model.embed_tokens"));
        if logits.is_some() {
            let table = || vec![tensor("model.embed_tokens", &[spec.vocab_size, spec.hidden_size])];
            let output = &mut groups.output.get_or_insert_with(table)[0];
            output.gives_logits = true;
            output.kept = logits;
        }
        groups
    }

    pub fn layers(&self) -> impl Iterator<Item = LayerGroups> {
        (0..self.spec.layers.len()).map(|layer| layer_groups(self.spec, layer))
    }

    pub fn into_all(self) -> impl Iterator<Item = Group> {
        let layers =
            (0..self.spec.layers.len()).flat_map(|layer| layer_groups(self.spec, layer).into_all());
        let fusion = self.fusion.into_iter().flat_map(FusionGroups::into_all);
        self.embedding.into_iter().chain([self.norm]).chain(self.output).chain(layers).chain(fusion)
    }

    /// Each different shape and format among the matrices: a layer's in order, then the rest.
    pub(crate) fn shapes(&self, tensors: &Tensors) -> Result<Vec<Weight>, ModelError> {
        let mut shapes = Vec::new();
        let mut add = |group: &Group, is_gated: bool| {
            let mut stored = Vec::new();
            for wanted in group {
                stored.push((tensors.format(wanted)?, tensors.order(wanted)?, wanted));
            }
            for alike in stored.chunk_by(|a, b| a.0 == b.0 && a.1 == b.1) {
                let (format, order, first) = &alike[0];
                let rows = alike.iter().map(|(_, _, wanted)| wanted.rows()).sum::<usize>();
                let weight = Weight {
                    format: *format,
                    inputs: first.shape[1],
                    outputs: rows >> u8::from(is_gated),
                    is_gated,
                    has_act_order: order.is_some(),
                };
                if !shapes.contains(&weight) {
                    shapes.push(weight);
                }
            }
            Ok::<_, ModelError>(())
        };
        for LayerGroups { qkv, attention_out, gate_up, down, .. } in self.layers() {
            add(&qkv.weight, false)?;
            add(&attention_out.weight, false)?;
            add(&gate_up.weight, gate_up.bias.is_none())?;
            add(&down.weight, false)?;
        }
        let fusion = self.fusion.iter().map(|fusion| &fusion.matrix);
        for group in self.output.iter().chain(&self.embedding).chain(fusion) {
            add(group, false)?;
        }
        Ok(shapes)
    }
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

fn layer_groups(spec: &ModelSpec, layer: usize) -> LayerGroups {
    let hidden_size = spec.hidden_size;
    let LayerSpec { mixer: Mixer::Attention(attention), ffn: Ffn::Dense(mlp) } = spec.layers[layer];
    let heads = attention.heads;
    let intermediate_size = mlp.intermediate_size;
    // An EAGLE-3 draft's first layer takes an embedding and a state side by side.
    let qkv_inputs = if layer == 0 && spec.eagle.is_some() { 2 * hidden_size } else { hidden_size };
    let queries = heads.query * heads.dim;
    let keys = heads.kv * heads.dim;
    let path = |name: &str| format!("model.layers.{layer}.{name}");
    let norm = |name: &str, size: usize| tensor(&path(name), &[size]);
    let linear = |parts: &[(&str, usize)], inputs: usize, has_bias: bool| {
        let weight = |&(name, outputs)| tensor(&path(name), &[outputs, inputs]);
        let bias = |&(name, outputs)| Wanted {
            name: path(name) + ".bias",
            shape: vec![outputs],
            gives_logits: false,
            kept: None,
        };
        let bias = has_bias.then(|| parts.iter().map(bias).collect());
        LinearGroups { weight: parts.iter().map(weight).collect(), bias }
    };
    let qkv =
        [("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)];
    let gate_up = [("mlp.gate_proj", intermediate_size), ("mlp.up_proj", intermediate_size)];
    let head_norms = ["self_attn.q_norm", "self_attn.k_norm"];
    LayerGroups {
        attention_norm: vec![norm("input_layernorm", hidden_size)],
        qkv: linear(&qkv, qkv_inputs, attention.qkv_bias),
        head_norms: attention.qk_norm.then(|| head_norms.map(|name| norm(name, heads.dim)).into()),
        attention_out: linear(&[("self_attn.o_proj", hidden_size)], queries, attention.output_bias),
        mlp_norm: vec![norm("post_attention_layernorm", hidden_size)],
        gate_up: linear(&gate_up, hidden_size, mlp.bias),
        down: linear(&[("mlp.down_proj", hidden_size)], intermediate_size, mlp.bias),
    }
}

/// Checks every tensor against the config, and returns their size in bytes once loaded.
pub(crate) fn check(
    spec: &ModelSpec,
    tensors: &Tensors,
    logits: Option<usize>,
) -> Result<u64, ModelError> {
    let mut bytes = 0;
    let mut used = HashSet::new();
    let unsupported = |what| Err(Flaw::Unsupported(what).of(&tensors.model));
    for group in Groups::of(spec, tensors, logits).into_all() {
        let mut ways = Vec::new();
        for wanted @ Wanted { name, .. } in &group {
            let format = tensors.format(wanted)?;
            let order = tensors.order(wanted)?;
            if order.is_some() && name.contains("embed_tokens") {
                return unsupported(format!("an order of inputs for {name}"));
            }
            bytes += (wanted.rows() * format.packed_bytes(wanted.inputs())) as u64;
            used.extend(tensors.names(wanted)?);
            ways.push((format, order));
        }
        // A gate and what it gates are computed side by side.
        if group[0].name.ends_with("gate_proj.weight") && ways[0] != ways[1] {
            return unsupported(format!(
                "different precisions or orders of inputs for {} and {}",
                group[0].name, group[1].name
            ));
        }
    }
    // A layer's tensor that went unused would mean wrong answers. Old checkpoints store the
    // rotary frequencies, which follow from the config, and quantized ones scales for a KV cache
    // that is not ours.
    let is_stray = |name: &&String| {
        let is_harmless = [".inv_freq", ".k_scale", ".v_scale", ".kv_scale", ".q_scale"]
            .iter()
            .any(|leaf| name.ends_with(leaf));
        let is_inner = ["model.layers.", "input_norm.", "fc"].iter().any(|n| name.starts_with(n));
        is_inner && !used.contains(*name) && !is_harmless
    };
    for name in tensors.entries.keys().filter(is_stray).collect::<BTreeSet<_>>() {
        // Some quantizers give every module a bias, which is zero where the model has none.
        if !name.ends_with(".bias") || tensors.entries[name].map()?.iter().any(|byte| *byte != 0) {
            return Err(Flaw::Inconsistent(format!(
                "its config has no place for the tensor {name}"
            ))
            .of(&tensors.model));
        }
    }
    Ok(bytes)
}
