//! Opens the target and the draft that the flags name, or their defaults.

use std::fmt::Display;

use anyhow::ensure;
use tandem_checkpoint::{Checkpoint, MTP, ModelError, Overrides, Progress};
use tandem_engine::Draft;

use crate::flags::Precision;

pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-1.7B-Instruct";
const DEFAULT_DRAFT: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Opens `--model` and `--draft`. With a model alone, the draft is its MTP layer if it has one that can be read.
pub async fn checkpoints(
    model: Option<&str>,
    draft: Option<&str>,
    overrides: Overrides,
    precision: Precision,
    is_on_cpu: bool,
    progress: &Progress,
) -> anyhow::Result<(Checkpoint, Draft<Checkpoint>)> {
    let draft_name = draft.or(model.is_none().then_some(DEFAULT_DRAFT));
    let overrides = &Overrides { quantize: precision.weights(), ..overrides };
    let of_draft = &precision.of_draft(is_on_cpu);
    // A separate draft comes first, since a fault in it should not wait for the larger download.
    let draft = match draft_name {
        Some("none") => Draft::None,
        Some("lookup" | MTP) | None => Draft::Ngram,
        Some(name) => Draft::Model(Checkpoint::open_with(name, of_draft, progress).await?),
    };
    let target = Checkpoint::open_with(model.unwrap_or(DEFAULT_MODEL), overrides, progress).await?;
    ensure!(target.spec.speculator.is_none(), ModelError::OnlyDraft(target.name));
    let draft = match draft_name {
        Some(MTP) => {
            let lacking = || ModelError::NoMtpLayer(target.name.clone());
            Draft::Model(target.mtp_draft(of_draft)?.ok_or_else(lacking)?)
        }
        None => match target.mtp_draft(of_draft) {
            Ok(layer) => layer.map_or(draft, Draft::Model),
            Err(error) => fall_back_on_ngrams(error),
        },
        Some(_) => draft,
    };
    let draft = draft.try_map(|draft| draft.paired_with(&target))?;
    Ok((target, draft))
}

/// Says why a node goes without its draft model.
pub(crate) fn fall_back_on_ngrams<M>(cause: impl Display) -> Draft<M> {
    tracing::warn!("drafting by lookup alone, since {cause}");
    Draft::Ngram
}
