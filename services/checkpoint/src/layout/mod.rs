//! Which tensors a model has, by the names that transformers gives them.

#![allow(missing_docs, reason = "the fields are named after the weights that they become")]

mod check;
mod layer;
mod shard;

pub(crate) use self::check::{check, experts_weight, leaf_unit, weight_shapes};
use self::layer::tensor;
pub use self::layer::{ExpertLinears, ExpertsGroups, Group, LayerGroups, LinearGroups, MlpGroups};
use self::shard::{divide, replicate};
use crate::expert_tensors::ExpertNames;
use crate::tensors::{Purpose, Tensors, Wanted};
use crate::{EagleSpec, ModelSpec, Rank};

/// All of a model's weights, or one rank's part of them.
pub struct Groups<'a> {
    spec: &'a ModelSpec,
    expert_names: ExpertNames,
    pub rank: Rank,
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
            expert_names: ExpertNames::USUAL,
            rank: Rank::ONLY,
            embedding: Some(vec![Wanted {
                purpose: if spec.is_tied { Purpose::Logits } else { Purpose::Other },
                ..tensor("model.embed_tokens", &table)
            }]),
            fusion: eagle.map(|eagle| FusionGroups::new(spec.hidden_size, eagle)),
            norm: vec![tensor("model.norm", &[spec.hidden_size])],
            output: has_own_output
                .then(|| vec![Wanted { purpose: Purpose::Logits, ..tensor("lm_head", &output) }]),
        }
    }

    /// Those of a checkpoint. With fewer `logits`, the output layer is the first rows of its table.
    pub(crate) fn of(spec: &'a ModelSpec, tensors: &Tensors, logits: Option<usize>) -> Self {
        let mut groups = Self::new(spec, !spec.is_tied || tensors.has("lm_head"));
        groups.expert_names = tensors.expert_names;
        groups.embedding.take_if(|_| groups.fusion.is_some() && !tensors.has("model.embed_tokens"));
        if logits.is_some() {
            let table = || vec![tensor("model.embed_tokens", &[spec.vocab_size, spec.hidden_size])];
            let output = &mut groups.output.get_or_insert_with(table)[0];
            output.purpose = Purpose::Logits;
            output.kept = logits;
        }
        groups
    }

    /// Narrows them to what one rank loads.
    pub fn of_rank(mut self, rank: Rank) -> Self {
        divide(rank, self.embedding.iter_mut().chain(&mut self.output));
        replicate(rank, [&mut self.norm]);
        if let Some(FusionGroups { joint_norm, aux_norms, matrix, state_norm }) = &mut self.fusion {
            divide(rank, [matrix]);
            replicate(rank, aux_norms.iter_mut().chain(joint_norm).chain([state_norm]));
        }
        Self { rank, ..self }
    }

    pub fn layers(&self) -> impl Iterator<Item = LayerGroups> + use<'a> {
        let Self { spec, expert_names, rank, .. } = *self;
        let heads = spec.heads();
        let of_layer =
            move |layer| LayerGroups::new(spec, expert_names, layer).of_rank(rank, heads);
        (0..spec.layers.len()).map(of_layer)
    }

    pub fn into_all(self) -> impl Iterator<Item = Group> {
        let layers = self.layers().flat_map(LayerGroups::into_all);
        let fusion = self.fusion.into_iter().flat_map(FusionGroups::into_all);
        self.embedding.into_iter().chain([self.norm]).chain(self.output).chain(layers).chain(fusion)
    }
}
