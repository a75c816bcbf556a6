//! A model's architecture as plain data. The revision hashes all of it, so no setting can miss it.

use serde::Serialize;
use serde_json::Value;
use tandem_kernels::{Activation, DeltaHeads, Heads, LatentHeads, Router};

use crate::rope::Rope;

/// All that the forward pass has to know of a model, apart from its weights.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ModelSpec {
    /// The decoder layers. There is at least one.
    pub layers: Vec<LayerSpec>,
    /// Values in the residual stream.
    pub hidden_size: usize,
    /// Rows of the embedding table, which may be padded past the tokenizer.
    pub vocab_size: usize,
    /// The most positions.
    pub context: usize,
    /// Added to the mean square in each norm.
    pub norm_eps: f32,
    /// Whether norms multiply by one plus their weights. That of a delta-rule layer's output never does.
    pub norms_add_one: bool,
    /// The rotary frequencies.
    pub rope: Rope,
    /// Whether the embedding table also serves as the output layer.
    pub is_tied: bool,
    /// Set if the model scales its embeddings, its residual branches or its logits.
    pub multipliers: Option<Multipliers>,
    /// Layers for multi-token prediction that the checkpoint may store after the last.
    pub mtp_layers: Option<usize>,
    /// Set in a draft that reads its target's hidden states.
    pub speculator: Option<SpeculatorSpec>,
}

/// Constant factors in the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Multipliers {
    /// Multiplies each embedding.
    pub embedding: f32,
    /// Multiplies what attention and the feed-forward network add to the residual stream.
    pub residual: f32,
    /// Divides the logits.
    pub logits_divisor: f32,
}

/// One decoder layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct LayerSpec {
    /// What mixes a token with earlier ones.
    pub mixer: Mixer,
    /// The feed-forward network.
    pub ffn: Ffn,
}

/// The kinds of token mixer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Mixer {
    /// Grouped-query attention.
    Attention(AttentionSpec),
    /// The gated delta rule, which keeps a recurrent state in place of KV.
    GatedDelta(DeltaSpec),
    /// Multi-head latent attention, which keeps one latent for each token in place of KV.
    LatentAttention(LatentSpec),
}

/// The kinds of feed-forward network.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Ffn {
    /// One SwiGLU MLP.
    Dense(DenseSpec),
    /// A mixture of experts.
    Experts(ExpertsSpec),
}

/// The settings of one layer's attention.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct AttentionSpec {
    /// The numbers and the size of its heads.
    pub heads: Heads,
    /// Whether the projections to queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether the output projection has a bias.
    pub output_bias: bool,
    /// Whether each query and key head is normalised.
    pub qk_norm: bool,
    /// How many of the latest tokens it attends to, if not all.
    pub sliding_window: Option<usize>,
    /// What scores are multiplied by, if not one over the root of a head's size.
    pub scale: Option<f32>,
    /// Whether each query head has a learned attention sink.
    pub has_sinks: bool,
    /// Whether its queries and keys stay unrotated.
    pub lacks_rope: bool,
    /// In a block draft, whether a block's rows see its later rows too.
    pub is_bidirectional: bool,
    /// Whether its output is multiplied by the sigmoid of a gate, which follows each head's query in their projection.
    pub gates_output: bool,
}

impl AttentionSpec {
    /// Attention over all earlier tokens, with no bias and no norm.
    pub fn plain(heads: Heads) -> Self {
        Self {
            heads,
            qkv_bias: false,
            output_bias: false,
            qk_norm: false,
            sliding_window: None,
            scale: None,
            has_sinks: false,
            lacks_rope: false,
            is_bidirectional: false,
            gates_output: false,
        }
    }
}

/// The settings of one gated delta-rule layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct DeltaSpec {
    /// The numbers and the sizes of its heads.
    pub heads: DeltaHeads,
    /// Whether its projections are stored as two tensors, in which all of a key head's outputs lie together.
    pub has_fused_projections: bool,
    /// Whether the first of those two is stored as in a model without them, which newer GGUF files do.
    pub has_split_qkvz: bool,
}

/// The settings of one layer's latent attention.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct LatentSpec {
    /// The number and the sizes of its heads.
    pub heads: LatentHeads,
    /// The size that queries are compressed to on their way, if they are.
    pub q_lora_rank: Option<usize>,
    /// Whether the projections that compress, and the output projection, have biases.
    pub bias: bool,
    /// What scores are multiplied by.
    pub scale: f32,
}

/// The settings of one layer's MLP.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct DenseSpec {
    /// Values between its gate and its down projection.
    pub intermediate_size: usize,
    /// Whether its three projections have biases.
    pub bias: bool,
}

/// The settings of one layer's mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ExpertsSpec {
    /// How a row chooses and weighs its experts.
    pub router: Router,
    /// Whether a learned bias takes part in the choice, though not in the weights.
    pub has_selection_bias: bool,
    /// Values between each expert's gate and its down projection.
    pub intermediate_size: usize,
    /// How each expert gates.
    pub activation: Activation,
    /// Whether the router and each expert's three projections have biases.
    pub bias: bool,
    /// An MLP that every row uses as well.
    pub shared: Option<DenseSpec>,
    /// Whether the sigmoid of a projection of the row weighs that shared expert.
    pub gates_shared: bool,
}

impl ExpertsSpec {
    /// SwiGLU experts with no bias, and no shared expert.
    pub fn plain(router: Router, intermediate_size: usize) -> Self {
        Self {
            router,
            has_selection_bias: false,
            intermediate_size,
            activation: Activation::SwiGlu,
            bias: false,
            shared: None,
            gates_shared: false,
        }
    }
}

impl Ffn {
    /// The MLP that every row uses: the only one, or the shared expert.
    pub fn dense(&self) -> Option<DenseSpec> {
        match self {
            Self::Dense(dense) => Some(*dense),
            Self::Experts(experts) => experts.shared,
        }
    }

    /// Its experts, if it has any.
    pub fn experts(&self) -> Option<ExpertsSpec> {
        match self {
            Self::Dense(_) => None,
            Self::Experts(experts) => Some(*experts),
        }
    }

    /// The intermediate values that one row has in all the MLPs that it uses.
    pub fn active_intermediate_size(&self) -> usize {
        let routed = self.experts().map_or(0, |all| all.router.active * all.intermediate_size);
        routed + self.dense().map_or(0, |dense| dense.intermediate_size)
    }
}

impl LayerSpec {
    /// A Llama's layer with no bias.
    pub fn plain(heads: Heads, intermediate_size: usize) -> Self {
        Self {
            mixer: Mixer::Attention(AttentionSpec::plain(heads)),
            ffn: Ffn::Dense(DenseSpec { intermediate_size, bias: false }),
        }
    }

    /// The settings of its attention, if that is its mixer.
    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let Mixer::Attention(attention) = &self.mixer { Some(attention) } else { None }
    }

    pub(crate) fn attention_mut(&mut self) -> Option<&mut AttentionSpec> {
        if let Mixer::Attention(attention) = &mut self.mixer { Some(attention) } else { None }
    }

    /// The heads of its delta rule, if that is its mixer.
    pub fn delta_heads(&self) -> Option<DeltaHeads> {
        if let Mixer::GatedDelta(delta) = self.mixer { Some(delta.heads) } else { None }
    }

    /// How many of the latest tokens it attends to, if it has such a limit.
    pub fn sliding_window(&self) -> Option<usize> {
        self.attention()?.sliding_window
    }
}

impl Mixer {
    /// The inputs of its projection into the residual stream.
    pub fn output_width(&self) -> usize {
        match self {
            Self::Attention(AttentionSpec { heads, .. }) => heads.query * heads.dim,
            Self::GatedDelta(delta) => delta.heads.value_width(),
            Self::LatentAttention(LatentSpec { heads, .. }) => heads.query * heads.value_dim,
        }
    }
}

/// What a draft that reads its target's hidden states has beyond its layers.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct SpeculatorSpec {
    /// The target's layers whose inputs it reads. One past the last stands for that one's output.
    /// Empty for the usual ones, until the draft is [paired](crate::Checkpoint::paired_with).
    pub aux_hidden_layers: Vec<usize>,
    /// Values in each such state.
    pub target_hidden_size: usize,
    /// The tokens that it has logits for.
    pub logits: usize,
    /// How it drafts.
    pub kind: SpeculatorKind,
}

/// The kinds of draft that read hidden states.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum SpeculatorKind {
    /// EAGLE-3, which takes a pass for each level of its tree.
    Eagle(EagleSpec),
    /// DFlash or DSpark, which draft a block of tokens in one pass.
    Block(BlockSpec),
    /// The target's own layer for multi-token prediction, which drafts as EAGLE-3 does.
    Mtp(MtpSpec),
}

/// The settings of a target's MTP layer as a draft.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct MtpSpec {
    /// Whether it uses the target's output layer, and not a copy of that one's first rows.
    pub shares_head: bool,
}

/// The settings of a block draft. A block is the sequence's last token, the anchor, and then mask tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct BlockSpec {
    /// Rows in a block.
    pub size: usize,
    /// The token of all rows but the anchor's.
    pub mask_token: u32,
    /// Whether each row predicts the token after it. If not, each mask predicts the token in its own place.
    pub samples_from_anchor: bool,
    /// The size of the embeddings from which the token before adds to a row's logits, or zero.
    pub markov_rank: usize,
    /// The inputs of the head that estimates acceptance, or zero: a row's state, and perhaps such an embedding.
    pub confidence_inputs: usize,
}

impl BlockSpec {
    /// The draft tokens that a block gives, which are those of its last rows.
    pub fn tokens(&self) -> usize {
        self.size - usize::from(!self.samples_from_anchor)
    }
}

/// The settings of an EAGLE-3 draft.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct EagleSpec {
    /// The states are normalised as one row before they are fused.
    pub norms_together: bool,
    /// Each state is normalised by itself before they are fused.
    pub norms_apart: bool,
    /// The residual stream starts from the normalised state.
    pub norms_residual: bool,
    /// Its own state is taken after its final norm.
    pub norms_output: bool,
}

impl SpeculatorSpec {
    /// The default auxiliary layers of a target with so many layers.
    pub(crate) fn default_aux_hidden_layers(layers: usize) -> Vec<usize> {
        vec![2, layers / 2, layers.saturating_sub(3)]
    }

    /// Its settings, if it is an EAGLE-3 draft.
    pub fn eagle(&self) -> Option<EagleSpec> {
        if let SpeculatorKind::Eagle(eagle) = self.kind { Some(eagle) } else { None }
    }

    /// Its settings, if it is a block draft.
    pub fn block(&self) -> Option<BlockSpec> {
        if let SpeculatorKind::Block(block) = self.kind { Some(block) } else { None }
    }

    /// How many states it reads for a token.
    pub fn aux_layer_count(&self) -> usize {
        if self.aux_hidden_layers.is_empty() { 3 } else { self.aux_hidden_layers.len() }
    }
}

impl ModelSpec {
    /// Its settings, if it is a block draft.
    pub fn block(&self) -> Option<BlockSpec> {
        self.speculator.as_ref()?.block()
    }

    /// Its settings, if it is an EAGLE-3 draft.
    pub fn eagle(&self) -> Option<EagleSpec> {
        self.speculator.as_ref()?.eagle()
    }

    /// Whether it is a target's MTP layer.
    pub fn is_mtp(&self) -> bool {
        self.speculator.as_ref().is_some_and(|own| matches!(own.kind, SpeculatorKind::Mtp(_)))
    }

    /// Whether it is a draft whose logits come from its target's output layer.
    pub fn shares_head(&self) -> bool {
        self.speculator.as_ref().is_some_and(|own| match own.kind {
            SpeculatorKind::Eagle(_) => false,
            SpeculatorKind::Block(_) => own.logits == self.vocab_size,
            SpeculatorKind::Mtp(mtp) => mtp.shares_head,
        })
    }

    /// The attention heads, which all layers with attention have alike since they share their buffers. With latent
    /// attention, they are those of its [pool](LatentHeads::pool_heads).
    pub fn heads(&self) -> Heads {
        if let Some(latent) = self.latent() {
            return latent.heads.pool_heads();
        }
        let heads = self.layers.iter().filter_map(|layer| Some(layer.attention()?.heads));
        alike(heads).expect("a layer has attention")
    }

    /// Its latent attention, if it has that in place of ordinary attention.
    pub fn latent(&self) -> Option<LatentSpec> {
        alike(self.layers.iter().filter_map(|layer| match layer.mixer {
            Mixer::LatentAttention(latent) => Some(latent),
            _ => None,
        }))
    }

    /// The heads of the delta-rule layers, which have them alike for the same reason.
    pub fn delta_heads(&self) -> Option<DeltaHeads> {
        alike(self.layers.iter().filter_map(LayerSpec::delta_heads))
    }

    /// Names the heads that tensor parallelism divides.
    pub fn describe_heads(&self) -> String {
        match self.delta_heads() {
            Some(delta) => {
                format!("{}, and {} key heads of the delta rule", self.heads(), delta.key)
            }
            None => {
                self.latent().map_or_else(|| self.heads().to_string(), |own| own.heads.to_string())
            }
        }
    }

    /// How many layers keep a recurrent state.
    pub fn recurrent_layers(&self) -> usize {
        self.layers.iter().filter_map(LayerSpec::delta_heads).count()
    }

    /// How many layers keep something for each token.
    pub fn kv_layers(&self) -> usize {
        self.layers.len() - self.recurrent_layers()
    }

    /// The experts, which are alike in all layers that have any, since those share their buffers.
    pub fn experts(&self) -> Option<ExpertsSpec> {
        alike(self.layers.iter().filter_map(|layer| layer.ffn.experts()))
    }

    /// The largest [active size](Ffn::active_intermediate_size) of any layer.
    pub fn active_intermediate_size(&self) -> usize {
        self.layers.iter().map(|layer| layer.ffn.active_intermediate_size()).fold(0, usize::max)
    }

    /// How many values of each head RoPE turns.
    pub fn rotary_dim(&self) -> usize {
        let of_latent = self.latent().map(|latent| latent.heads.rope_dim);
        of_latent.or(self.rope.partial_dim).unwrap_or(self.heads().dim)
    }

    /// What a norm with these stored `weights` multiplies by.
    pub fn norm_factors(&self, mut weights: Vec<f32>) -> Vec<f32> {
        if self.norms_add_one {
            weights.iter_mut().for_each(|weight| *weight += 1.0);
        }
        weights
    }

    /// What the logits are divided by.
    pub fn logits_divisor(&self) -> f32 {
        self.multipliers.map_or(1.0, |multipliers| multipliers.logits_divisor)
    }

    /// For each layer, whether a target frees its KV behind its sliding window. If all layers have
    /// windows, the first keeps all the same, since prefixes and hidden states are found by its blocks.
    pub fn freed_layers(&self) -> Vec<bool> {
        let has_window =
            |layer: &LayerSpec| layer.sliding_window().is_some_and(|window| window < self.context);
        let mut freed = Vec::from_iter(self.layers.iter().map(has_window));
        freed[0] &= freed.contains(&false);
        freed
    }

    /// The longest window among the [freed layers](Self::freed_layers), if there are any.
    pub fn freed_window(&self) -> Option<usize> {
        let freed = self.layers.iter().zip(self.freed_layers()).filter(|(_, is_freed)| *is_freed);
        freed.filter_map(|(layer, _)| layer.sliding_window()).max()
    }

    /// The spec as text, for the revision. Settings that are off are left out, so adding one does not
    /// change the revision of a model that lacks it. Renaming one does.
    pub(crate) fn identity(&self) -> String {
        let mut json = serde_json::to_value(self).expect("a spec is plain data");
        remove_unset(&mut json);
        json.sort_all_objects();
        json.to_string()
    }
}

fn alike<T: PartialEq>(mut all: impl Iterator<Item = T>) -> Option<T> {
    let first = all.next()?;
    assert!(all.all(|other| other == first), "the layers differ");
    Some(first)
}

fn remove_unset(json: &mut Value) {
    match json {
        Value::Object(fields) => {
            fields.retain(|_, value| !matches!(value, Value::Null | Value::Bool(false)));
            fields.values_mut().for_each(remove_unset);
        }
        Value::Array(items) => items.iter_mut().for_each(remove_unset),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If this fails, every model's fingerprint has changed, which needs a line in the changelog.
    #[test]
    fn the_identity_has_each_setting_that_is_on_and_no_other() {
        let mut layer = LayerSpec::plain(Heads { query: 4, kv: 2, dim: 8 }, 48);
        layer.attention_mut().unwrap().sliding_window = Some(9);
        layer.attention_mut().unwrap().qk_norm = true;
        let spec = ModelSpec {
            layers: vec![layer],
            hidden_size: 32,
            vocab_size: 100,
            context: 64,
            norm_eps: 0.5,
            rope: Rope::plain(10.0),
            is_tied: false,
            norms_add_one: false,
            multipliers: None,
            mtp_layers: None,
            speculator: None,
        };
        let identity = concat!(
            r#"{"context":64,"hidden_size":32,"layers":[{"ffn":{"Dense":{"intermediate_size":48}},"#,
            r#""mixer":{"Attention":{"heads":{"dim":8,"kv":2,"query":4},"qk_norm":true,"#,
            r#""sliding_window":9}}}],"norm_eps":0.5,"rope":{"divisors":[],"factor":1.0,"#,
            r#""original":0.0,"stretch":"All","theta":10.0},"vocab_size":100}"#
        );
        assert_eq!(spec.identity(), identity);
    }
}
