//! Which tensors a model has, by the names that transformers gives them.

#![allow(missing_docs, reason = "the fields are named after the weights that they become")]

mod attention;
mod check;
mod delta;
mod latent;
mod layer;
mod linear;
mod shard;

pub use self::attention::AttentionGroups;
pub(crate) use self::check::{check, experts_weight, latent_shape, leaf_unit, weight_shapes};
pub use self::delta::DeltaGroups;
pub use self::latent::{CompressionGroups, LatentGroups};
pub use self::layer::{ExpertLinears, ExpertsGroups, LayerGroups, MixerGroups, MlpGroups};
pub use self::linear::{Group, LinearGroups};
use self::linear::{named, tensor};
use self::shard::{divide, replicate};
use crate::expert_tensors::ExpertNames;
use crate::tensors::{Purpose, Tensors, Wanted};
use crate::{ModelSpec, Rank, SpeculatorSpec};

/// The modules of an MTP draft, whichever way its checkpoint stores them.
pub(crate) mod mtp_modules {
    pub const LAYER: &str = "model.layers.0";
    pub const EMBEDDING_NORM: &str = "model.layers.0.enorm";
    pub const STATE_NORM: &str = "model.layers.0.hnorm";
    pub const PROJECTION: &str = "model.layers.0.eh_proj";
    /// The target's final norm.
    pub const TARGET_NORM: &str = "target_norm";
}

/// All of a model's weights, or one rank's part of them.
pub struct Groups<'a> {
    spec: &'a ModelSpec,
    expert_names: ExpertNames,
    pub rank: Rank,
    /// Absent in a draft that uses its target's.
    pub embedding: Option<Group>,
    pub norm: Group,
    /// Absent where the embedding table serves, and in a draft that uses its target's.
    pub output: Option<Group>,
    pub fusion: Option<FusionGroups>,
}

/// What a draft that reads hidden states has besides.
pub struct FusionGroups {
    pub joint_norm: Option<Group>,
    pub aux_norms: Vec<Group>,
    pub matrix: Group,
    pub state_norm: Group,
    /// In an MTP draft, whose matrix takes an embedding beside a state.
    pub embedding_norm: Option<Group>,
    /// A block draft's embeddings of the token before, and what turns them into logits.
    pub markov: Option<[Group; 2]>,
    pub confidence: Option<LinearGroups>,
}

impl FusionGroups {
    fn new(spec: &ModelSpec, speculator: &SpeculatorSpec) -> Self {
        if spec.is_mtp() {
            return Self::of_mtp(spec.hidden_size);
        }
        let SpeculatorSpec { target_hidden_size, logits, .. } = *speculator;
        let aux_layers = speculator.aux_layer_count();
        let joined = aux_layers * target_hidden_size;
        let aux_norm =
            |aux_layer| vec![tensor(&format!("fc_norm.{aux_layer}"), &[target_hidden_size])];
        let eagle = speculator.eagle().unwrap_or_default();
        let mut groups = Self {
            joint_norm: eagle.norms_together.then(|| vec![tensor("input_norm", &[joined])]),
            aux_norms: (0..aux_layers).filter(|_| eagle.norms_apart).map(aux_norm).collect(),
            matrix: vec![tensor("fc", &[spec.hidden_size, joined])],
            state_norm: vec![tensor("model.layers.0.hidden_norm", &[spec.hidden_size])],
            embedding_norm: None,
            markov: None,
            confidence: None,
        };
        // States with no norm have a few huge values, which would magnify the errors of rounded weights.
        if !eagle.norms_together && !eagle.norms_apart {
            groups.matrix[0].purpose = Purpose::Unquantized;
        }
        let Some(block) = speculator.block() else { return groups };
        groups.state_norm = vec![tensor("hidden_norm", &[spec.hidden_size])];
        let markov = |name, rows| vec![tensor(name, &[rows, block.markov_rank])];
        groups.markov = (block.markov_rank > 0).then(|| {
            [
                markov("markov_head.markov_w1", spec.vocab_size),
                markov("markov_head.markov_w2", logits),
            ]
        });
        let weight = tensor("confidence_head.proj", &[1, block.confidence_inputs]);
        groups.confidence = (block.confidence_inputs > 0).then(|| LinearGroups {
            weight: vec![Wanted { purpose: Purpose::Unquantized, ..weight }],
            bias: Some(vec![named("confidence_head.proj.bias".into(), &[1])]),
        });
        groups
    }

    fn of_mtp(hidden_size: usize) -> Self {
        let norm = |module| vec![tensor(module, &[hidden_size])];
        let projection = tensor(mtp_modules::PROJECTION, &[hidden_size, 2 * hidden_size]);
        Self {
            joint_norm: None,
            // The target records its states before its final norm, and the layer was trained on them after it.
            aux_norms: vec![norm(mtp_modules::TARGET_NORM)],
            // The whole residual stream comes from it, and published FP8 checkpoints leave it unquantized too.
            matrix: vec![Wanted { purpose: Purpose::Unquantized, ..projection }],
            state_norm: norm(mtp_modules::STATE_NORM),
            embedding_norm: Some(norm(mtp_modules::EMBEDDING_NORM)),
            markov: None,
            confidence: None,
        }
    }

    pub(crate) fn matrices(&self) -> impl Iterator<Item = &Group> {
        let confidence = self.confidence.iter().map(|linear| &linear.weight);
        [&self.matrix].into_iter().chain(self.markov.iter().flatten()).chain(confidence)
    }

    fn into_all(self) -> impl Iterator<Item = Group> {
        let norms = self.joint_norm.into_iter().chain(self.aux_norms).chain(self.embedding_norm);
        let confidence = self.confidence.into_iter().flat_map(LinearGroups::into_all);
        norms
            .chain([self.matrix, self.state_norm])
            .chain(self.markov.into_iter().flatten())
            .chain(confidence)
    }

    fn narrow_to(&mut self, rank: Rank) {
        divide(rank, [&mut self.matrix]);
        replicate(
            rank,
            self.aux_norms.iter_mut().chain(&mut self.joint_norm).chain([&mut self.state_norm]),
        );
        replicate(rank, &mut self.embedding_norm);
        if let Some([embedding, output]) = &mut self.markov {
            replicate(rank, [embedding]);
            divide(rank, [output]);
        }
        replicate(rank, self.confidence.iter_mut().flat_map(LinearGroups::groups));
    }
}

impl<'a> Groups<'a> {
    pub fn new(spec: &'a ModelSpec, has_own_output: bool) -> Self {
        let table = [spec.vocab_size, spec.hidden_size];
        let speculator = spec.speculator.as_ref();
        let output =
            [speculator.map_or(spec.vocab_size, |speculator| speculator.logits), spec.hidden_size];
        Self {
            spec,
            expert_names: ExpertNames::USUAL,
            rank: Rank::ONLY,
            embedding: Some(vec![Wanted {
                purpose: if spec.is_tied { Purpose::Logits } else { Purpose::Other },
                ..tensor("model.embed_tokens", &table)
            }]),
            fusion: speculator.map(|speculator| FusionGroups::new(spec, speculator)),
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
        groups.output.take_if(|_| spec.shares_head());
        if logits.is_some() {
            let table = || vec![tensor("model.embed_tokens", &[spec.vocab_size, spec.hidden_size])];
            let output = &mut groups.output.get_or_insert_with(table)[0];
            output.purpose = Purpose::Logits;
            output.kept = logits;
            if let Some([_, output]) =
                groups.fusion.as_mut().and_then(|fusion| fusion.markov.as_mut())
            {
                output[0].kept = logits;
            }
        }
        groups
    }

    /// Narrows them to what one rank loads.
    pub fn of_rank(mut self, rank: Rank) -> Self {
        divide(rank, self.embedding.iter_mut().chain(&mut self.output));
        replicate(rank, [&mut self.norm]);
        self.fusion.iter_mut().for_each(|fusion| fusion.narrow_to(rank));
        Self { rank, ..self }
    }

    pub fn layers(&self) -> impl Iterator<Item = LayerGroups> + use<'a> {
        let Self { spec, expert_names, rank, .. } = *self;
        let of_layer = move |layer| LayerGroups::new(spec, expert_names, layer).of_rank(rank);
        (0..spec.layers.len()).map(of_layer)
    }

    pub fn into_all(self) -> impl Iterator<Item = Group> {
        let layers = self.layers().flat_map(LayerGroups::into_all);
        let fusion = self.fusion.into_iter().flat_map(FusionGroups::into_all);
        self.embedding.into_iter().chain([self.norm]).chain(self.output).chain(layers).chain(fusion)
    }
}
