//! Transformer layers that learn.

use std::sync::Arc;

use candle_core::{Result, Tensor};
use tandem_checkpoint::{AttentionSpec, LayerSpec, ModelSpec};
use tandem_kernels::Heads;

use crate::attention::{Seen, attend};
use crate::ops::{Norm, gate, rope};
use crate::parts::{Linear, Parts};

/// The rows of one pass over a sample.
pub struct Pass<'a> {
    pub seen: &'a [Seen],
    /// Only so many of the last rows are needed after the last layer.
    pub needed: usize,
    /// For each layer, the queries, keys and values of the sample's passes so far.
    pub earlier: &'a mut Vec<Vec<Tensor>>,
}

struct Layer {
    attention_norm: Norm,
    qkv: Linear,
    head_norms: Option<[Norm; 2]>,
    attention_out: Linear,
    mlp_norm: Norm,
    gate_up: Linear,
    down: Linear,
    window: Option<usize>,
}

impl Layer {
    fn read(parts: &mut Parts, spec: &ModelSpec, index: usize) -> crate::Result<Self> {
        let attention = spec.layers[index].attention().expect("only attention is trainable");
        let path = |name: &str| format!("model.layers.{index}.{name}");
        let mut norm = |name| parts.norm(&(path(name) + ".weight"));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            mlp_norm: norm("post_attention_layernorm")?,
            head_norms: match attention.qk_norm {
                true => Some([norm("self_attn.q_norm")?, norm("self_attn.k_norm")?]),
                false => None,
            },
            qkv: parts
                .linear(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].map(path))?,
            attention_out: parts.linear(&[path("self_attn.o_proj")])?,
            gate_up: parts.linear(&["mlp.gate_proj", "mlp.up_proj"].map(path))?,
            down: parts.linear(&[path("mlp.down_proj")])?,
            window: attention.sliding_window,
        })
    }

    fn qkv(&self, input: &Tensor, Heads { query, kv, dim }: Heads) -> Result<Tensor> {
        let qkv = self.qkv.apply(input)?;
        let Some([of_queries, of_keys]) = &self.head_norms else { return Ok(qkv) };
        let part = |first, heads| qkv.narrow(1, first * dim, heads * dim);
        let q = of_queries.apply(&part(0, query)?)?;
        let k = of_keys.apply(&part(query, kv)?)?;
        Tensor::cat(&[q, k, part(query + kv, kv)?], 1)
    }

    fn finish(&self, residual: &Tensor, attended: &Tensor) -> Result<Tensor> {
        let residual = (residual + self.attention_out.apply(attended)?)?;
        let inner = gate(&self.gate_up.apply(&self.mlp_norm.apply(&residual)?)?)?;
        residual + self.down.apply(&inner)?
    }
}

pub struct Layers {
    all: Vec<Layer>,
    heads: Heads,
    angles: Vec<f32>,
}

impl Layers {
    /// For samples of up to `longest` tokens.
    pub fn read(parts: &mut Parts, spec: &ModelSpec, longest: usize) -> crate::Result<Self> {
        let all = (0..spec.layers.len()).map(|index| Layer::read(parts, spec, index));
        let heads = spec.heads();
        let angles = spec.rope.angles(spec.heads().dim, longest);
        Ok(Self { all: all.collect::<crate::Result<_>>()?, heads, angles })
    }

    /// A block draft's first pass, in which every layer projects the same `context` of one row for each token.
    pub fn read_context(&self, context: &Tensor) -> Result<Vec<Vec<Tensor>>> {
        let angles: Arc<[f32]> = self.angles[..context.dim(0)? * self.heads.dim].into();
        let rotated =
            |layer: &Layer| rope(&layer.qkv(context, self.heads)?, self.heads, Arc::clone(&angles));
        self.all.iter().map(|layer| Ok(vec![rotated(layer)?])).collect()
    }

    /// The first layer attends from the `embedded` tokens, with an EAGLE-3 draft's state `beside` them.
    pub fn run(
        &self,
        embedded: &Tensor,
        beside: Option<&Tensor>,
        mut residual: Tensor,
        Pass { seen, needed, earlier }: Pass<'_>,
    ) -> Result<Tensor> {
        let heads = self.heads;
        let dim = self.heads.dim;
        let position = |seen: &Seen| seen.text.end + seen.draft_tokens.len() - 1;
        let angles = seen.iter().flat_map(|seen| &self.angles[position(seen) * dim..][..dim]);
        let angles: Arc<[f32]> = angles.copied().collect();
        earlier.resize(self.all.len(), Vec::new());
        for (index, (layer, earlier)) in self.all.iter().zip(earlier).enumerate() {
            let mut input =
                layer.attention_norm.apply(if index == 0 { embedded } else { &residual })?;
            if let (0, Some(state)) = (index, beside) {
                input = Tensor::cat(&[&input, state], 1)?;
            }
            earlier.push(rope(&layer.qkv(&input, heads)?, heads, Arc::clone(&angles))?);
            let first = if index + 1 == self.all.len() { seen.len() - needed } else { 0 };
            let seen = seen[first..].iter().map(|seen| seen.within(layer.window)).collect();
            let attended = attend(&Tensor::cat(earlier, 0)?, heads, seen)?;
            residual = layer.finish(&residual.narrow(0, first, attended.dim(0)?)?, &attended)?;
        }
        Ok(residual)
    }
}

/// For the first `count` rows of a text.
pub fn causal(count: usize) -> Vec<Seen> {
    (1..=count).map(|end| Seen { text: 0..end, draft_tokens: Vec::new() }).collect()
}

/// Some rows of a table.
pub fn select(table: &Tensor, rows: &[u32]) -> Result<Tensor> {
    table.index_select(&Tensor::new(rows, table.device())?, 0)
}

/// A part of a model that these layers do not compute.
pub fn untrainable_part(spec: &ModelSpec) -> Option<&'static str> {
    let any = |has: fn(&AttentionSpec) -> bool| {
        spec.layers.iter().filter_map(LayerSpec::attention).any(has)
    };
    let parts = [
        (spec.block().is_some(), "blocks of mask tokens"),
        (spec.delta_heads().is_some(), "gated delta-rule layers"),
        (spec.latent().is_some(), "latent attention"),
        (any(|attention| attention.gates_output), "gated attention"),
        (spec.norms_add_one, "norms that add one"),
        (spec.experts().is_some(), "experts"),
        (spec.multipliers.is_some(), "multipliers"),
        (spec.rotary_dim() < spec.heads().dim, "partial RoPE"),
        (any(|attention| attention.lacks_rope), "layers without RoPE"),
        (any(|attention| attention.has_sinks), "attention sinks"),
        (any(|attention| attention.scale.is_some()), "an attention scale of its own"),
    ];
    parts.into_iter().find(|(has, _)| *has).map(|(_, part)| part)
}
