//! A target's own layer for multi-token prediction (MTP), as a draft that reads its hidden states.
//!
//! The draft is one more of the target's decoder layers, between the target's embedding table and output layer.
//! Its input is a projection of a token's embedding and the state before that token, each with a norm of its own.

use std::collections::BTreeSet;
use std::path::Path;

use serde_json::Value;
use tandem_text::TextAssets;

use crate::expert_tensors::{self, ExpertNames};
use crate::files::{self, Entries};
use crate::hub::WEIGHT_INDEX;
use crate::layout::{self, mtp_modules as usual};
use crate::source::read_json;
use crate::tensors::Tensors;
use crate::{Checkpoint, LayerSpec, ModelError, ModelSpec, MtpSpec, Overrides};
use crate::{SpeculatorKind, SpeculatorSpec, families, mtp_tensors};

/// What `--draft` and a node's status call this draft.
pub const MTP: &str = "mtp";

/// Whether the `config` of a target with this `spec` says that it has an MTP layer.
pub(crate) fn is_in_config(config: &Value, spec: &ModelSpec) -> bool {
    let config = families::text_config(config);
    // Qwen3-Next is published with the layer, and with no setting for it.
    let of_qwen = config["mtp_num_hidden_layers"]
        .as_u64()
        .map_or(config["model_type"] == "qwen3_next", |layers| layers > 0);
    of_qwen || spec.mtp_layers.is_some()
}

impl ModelSpec {
    /// The spec of its MTP layer as a draft, whose feed-forward network has experts or not. In a hybrid it has
    /// attention. A draft with logits for fewer tokens has its own copy of those rows of the output layer.
    pub(crate) fn mtp_draft(&self, has_experts: bool, shares_head: bool) -> Option<Self> {
        let last_first = || self.layers.iter().rev();
        let mixer = last_first().find(|layer| layer.delta_heads().is_none())?.mixer;
        let ffn = last_first().find(|layer| layer.ffn.experts().is_some() == has_experts)?.ffn;
        let speculator = SpeculatorSpec {
            aux_hidden_layers: vec![self.layers.len()],
            target_hidden_size: self.hidden_size,
            logits: self.vocab_size,
            kind: SpeculatorKind::Mtp(MtpSpec { shares_head }),
        };
        Some(Self {
            layers: vec![LayerSpec { mixer, ffn }],
            is_tied: false,
            mtp_layers: None,
            speculator: Some(speculator),
            ..self.clone()
        })
    }
}

impl Checkpoint {
    /// Its MTP layer as a draft, if its files hold one. Of the `overrides`, the precision and the logits count.
    pub fn mtp_draft(&self, overrides: &Overrides) -> Result<Option<Self>, ModelError> {
        let mut stored = self.mtp_entries.clone();
        if stored.is_empty() {
            stored = entries_beside_single_file(&self.folder, &self.spec)?;
        }
        let Some(names) = mtp_tensors::Names::of(&stored, &self.spec) else { return Ok(None) };
        let draft = self.mtp_draft_of(names.to_usual(stored), overrides);
        draft.map(Some).map_err(|error| names.as_stored(error))
    }

    fn mtp_draft_of(
        &self,
        mut entries: Entries,
        overrides: &Overrides,
    ) -> Result<Self, ModelError> {
        let model = format!("the MTP layer of {}", self.name);
        let logits = overrides.logits.filter(|logits| *logits < self.vocab);
        entries.extend(self.module_as("model.norm", usual::TARGET_NORM));
        if logits.is_some() {
            let head = if self.tensors.has("lm_head") { "lm_head" } else { "model.embed_tokens" };
            entries.extend(self.module_as(head, "lm_head"));
        }
        let has_experts = entries.keys().any(|name| name.contains(".experts."));
        let spec = self.spec.mtp_draft(has_experts, logits.is_none()).ok_or_else(|| {
            let what = "it is unlike every layer of the model".into();
            ModelError::Inconsistent { model: model.clone(), what }
        })?;
        let entries = expert_tensors::separate(entries, &spec).map_err(|flaw| flaw.of(&model))?;
        let tensors = Tensors {
            model,
            expert_names: ExpertNames::of(&entries),
            entries,
            dialect: self.tensors.dialect.clone(),
            quantize: overrides.quantize,
        };
        let groups = layout::Groups::of(&spec, &tensors, logits);
        let weight_bytes = layout::check(&tensors, groups.layers(), groups.into_all())?;
        Ok(Self {
            name: MTP.into(),
            served_names: vec![MTP.into()],
            text: TextAssets::default(),
            tokens: (0..logits.unwrap_or(spec.vocab_size) as u32).collect(),
            origin: None,
            mtp_entries: Entries::new(),
            spec,
            weight_bytes,
            logits,
            tensors,
            ..self.clone()
        })
    }

    /// The tensors of one of its modules, under another module's name.
    fn module_as(&self, module: &str, renamed: &str) -> Entries {
        let prefix = format!("{module}.");
        let own = self.tensors.entries.iter().filter_map(|(name, entry)| {
            Some((format!("{renamed}.{}", name.strip_prefix(&prefix)?), entry.clone()))
        });
        own.collect()
    }
}

/// A quantizer may save the target as one file and copy the layer to a second, which only an index names.
/// The target is then read without that index.
fn entries_beside_single_file(folder: &Path, spec: &ModelSpec) -> Result<Entries, ModelError> {
    let Ok(index) = read_json(&folder.join(WEIGHT_INDEX)) else { return Ok(Entries::new()) };
    let listed = index["weight_map"].as_object().into_iter().flatten();
    let of_layer = listed.filter(|(name, _)| mtp_tensors::is_mtp(name, spec));
    let names = BTreeSet::from_iter(of_layer.filter_map(|(_, file)| file.as_str()));
    // An index must not lead outside the checkpoint.
    let is_in_folder = |name: &&str| Path::new(name).file_name().is_some_and(|own| own == *name);
    let paths = names.into_iter().filter(is_in_folder).map(|name| folder.join(name));
    let paths = Vec::from_iter(paths.filter(|path| path.is_file()));
    Ok(mtp_tensors::take(&mut files::safetensors(&paths)?, spec))
}
