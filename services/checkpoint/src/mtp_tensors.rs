//! The two ways in which checkpoints store their layers for multi-token prediction (MTP).

use crate::expert_tensors::split_layer;
use crate::files::Entries;
use crate::layout::mtp_modules as usual;
use crate::{ModelError, ModelSpec};

/// Whether a tensor of a target belongs to its MTP layers.
pub fn is_mtp(name: &str, spec: &ModelSpec) -> bool {
    let layers = spec.layers.len();
    let after_last = layers..layers + spec.mtp_layers.unwrap_or(0);
    name.starts_with("mtp.")
        || split_layer(name).is_some_and(|(layer, _)| after_last.contains(&layer))
}

/// Takes the MTP layers' tensors from among a target's.
pub fn take(entries: &mut Entries, spec: &ModelSpec) -> Entries {
    entries.extract_if(|name, _| is_mtp(name, spec)).collect()
}

/// A module as it is stored, with its name in the draft if the draft loads it.
struct Module {
    stored: String,
    usual: Option<&'static str>,
}

/// What a checkpoint calls the modules of its first MTP layer, which drafts at every depth.
/// A module comes before any that it is a part of.
pub struct Names(Vec<Module>);

impl Names {
    /// Those of the layout that the `entries` have, if they hold any of that layer.
    pub fn of(entries: &Entries, spec: &ModelSpec) -> Option<Self> {
        let layouts = [Self::after_last_layer(spec.layers.len()), Self::under_mtp()];
        layouts.into_iter().find(|names| entries.keys().any(|name| names.usual(name).is_some()))
    }

    /// As in DeepSeek-V3 and GLM-4.5, where some checkpoints have copies of the target's two tables.
    fn after_last_layer(layer: usize) -> Self {
        let modules = [
            (".embed_tokens", None),
            (".shared_head.head", None),
            (".shared_head.norm", Some("model.norm")),
            // A GGUF file has these in place of the last two.
            (".shared_head_head", None),
            (".shared_head_norm", Some("model.norm")),
            ("", Some(usual::LAYER)),
        ];
        Self::under(&format!("model.layers.{layer}"), &modules)
    }

    /// As in Qwen3-Next and Qwen3.5.
    fn under_mtp() -> Self {
        let modules = [
            (".pre_fc_norm_embedding", Some(usual::EMBEDDING_NORM)),
            (".pre_fc_norm_hidden", Some(usual::STATE_NORM)),
            (".fc", Some(usual::PROJECTION)),
            (".norm", Some("model.norm")),
            (".layers.0", Some(usual::LAYER)),
        ];
        Self::under("mtp", &modules)
    }

    fn under(parent: &str, modules: &[(&str, Option<&'static str>)]) -> Self {
        let module =
            |&(name, usual): &(&str, _)| Module { stored: format!("{parent}{name}"), usual };
        Self(modules.iter().map(module).collect())
    }

    fn usual(&self, name: &str) -> Option<String> {
        let (module, leaf) = self.0.iter().find_map(|module| {
            Some((module, name.strip_prefix(&module.stored)?.strip_prefix('.')?))
        })?;
        Some(format!("{}.{leaf}", module.usual?))
    }

    /// The tensors that the draft loads, by the names that it has for them.
    pub fn to_usual(&self, entries: Entries) -> Entries {
        entries.into_iter().filter_map(|(name, entry)| Some((self.usual(&name)?, entry))).collect()
    }

    /// Makes an error of the draft name its tensors as the checkpoint does.
    pub fn as_stored(&self, mut error: ModelError) -> ModelError {
        if let ModelError::Inconsistent { what, .. } | ModelError::Unsupported { what, .. } =
            &mut error
        {
            for Module { stored, usual } in &self.0 {
                if let Some(usual) = usual {
                    *what = what.replace(&format!("{usual}."), &format!("{stored}."));
                }
            }
        }
        error
    }
}
