//! Whether a draft was made for a target.

use tandem_domain::Digest;
use tandem_kernels::math::to_bf16;

use crate::origin::Origin;
use crate::{Checkpoint, ModelError, SpeculatorSpec};

impl Origin {
    /// For drafts of `target`.
    pub fn of(target: &Checkpoint) -> Result<Self, ModelError> {
        let norm = target.decode("model.norm")?.into_iter().flat_map(|x| to_bf16(x).to_le_bytes());
        Ok(Self {
            name: target.name.clone(),
            vocabulary: target.vocabulary.to_string(),
            weights: Digest::of("final norm", [Vec::from_iter(norm)]).to_string(),
        })
    }
}

impl Checkpoint {
    /// Checks that this is a draft for `target`, and fills in what it leaves to its target.
    pub fn paired_with(mut self, target: &Self) -> Result<Self, ModelError> {
        if target.spec.speculator.is_some() {
            return Err(ModelError::OnlyDraft(target.name.clone()));
        }
        let draft = self.name.clone();
        let name = target.name.clone();
        // Its rounds would each need a tree of states.
        if self.spec.delta_heads().is_some() {
            return Err(ModelError::RecurrentDraft(draft));
        }
        let mut mismatch = None;
        if let Some(speculator) = &mut self.spec.speculator {
            if speculator.aux_hidden_layers.is_empty() {
                speculator.aux_hidden_layers =
                    SpeculatorSpec::default_aux_hidden_layers(target.spec.layers.len());
            }
            mismatch = self.misfit(target);
            // Published ones state the length that they were trained on, and work beyond it.
            self.spec.context = target.spec.context;
            self.vocab = target.vocab;
        } else if self.vocabulary != target.vocabulary || self.spec.vocab_size < target.vocab {
            return Err(ModelError::DraftVocabulary { draft, target: name });
        }
        if let (None, Some(made_for)) = (&mismatch, &self.origin) {
            let found = Origin::of(target)?;
            let was = &made_for.name;
            if found.vocabulary != made_for.vocabulary {
                mismatch = Some(format!("it was trained for {was}, which has another tokenizer"));
            } else if found.weights != made_for.weights {
                mismatch = Some(format!("it was trained for {was}, which has other weights"));
            }
        }
        if let Some(what) = mismatch {
            return Err(ModelError::DraftMismatch { draft, target: name, what });
        }
        // A name proves nothing, since a model can be copied to any folder.
        let leaf =
            |name: &str| name.trim_end_matches('/').rsplit('/').next().map(str::to_lowercase);
        if let Some(named) = self.verifier.take().filter(|_| self.origin.is_none())
            && leaf(&named).is_some_and(|leaf| !name.to_lowercase().contains(&leaf))
        {
            tracing::warn!(
                "{draft} was made for {named:?}, and will draft badly unless {name} is that"
            );
        }
        Ok(self)
    }

    /// Why a draft cannot read the states of `target`.
    fn misfit(&self, target: &Self) -> Option<String> {
        let ours = &self.spec;
        let theirs = &target.spec;
        let SpeculatorSpec { aux_hidden_layers, target_hidden_size, .. } =
            ours.speculator.as_ref()?;
        let least_vocab = if ours.shares_head() { theirs.vocab_size } else { target.vocab };
        if *target_hidden_size != theirs.hidden_size {
            Some(format!(
                "it reads states of size {target_hidden_size}, not {}",
                theirs.hidden_size
            ))
        } else if !(least_vocab..=theirs.vocab_size).contains(&ours.vocab_size) {
            Some(format!(
                "its vocabulary has {} tokens, not {}",
                ours.vocab_size, theirs.vocab_size
            ))
        } else if aux_hidden_layers.iter().any(|aux_layer| *aux_layer > theirs.layers.len()) {
            Some(format!(
                "it reads the layers {aux_hidden_layers:?}, and the target has {}",
                theirs.layers.len()
            ))
        } else if ours.hidden_size != theirs.hidden_size && self.groups().embedding.is_none() {
            Some(format!(
                "it needs embeddings of size {}, not {}",
                ours.hidden_size, theirs.hidden_size
            ))
        } else {
            None
        }
    }
}
