//! GGUF files, read as the checkpoint that they were converted from.

mod blocks;
mod config;
mod fused;
mod header;
mod hybrid;
mod latent;
mod names;
mod tokenizer;

use std::path::Path;

use serde_json::{Value, json};
use tandem_kernels::{Dtype, Format};

pub use self::blocks::{Blocks, unpermute};
use self::config::{architecture, config_json, has_paired_rope, has_tiled_value_heads, mtp_layers};
use self::header::Listed;
pub use self::hybrid::a_log;
pub use self::latent::joined_rows;
use self::names::{DIVISORS, usual_name};
use crate::config::Flaw;
use crate::contents::Contents;
use crate::files::{self, Entries, Entry};
use crate::source::{Source, damaged};
use crate::tensors::Dialect;
use crate::{LatentSpec, ModelError, families};

/// Adds one file's tensors, and returns its metadata.
fn read_file(model: &str, path: &Path, entries: &mut Entries) -> Result<Value, ModelError> {
    let file = files::map(path, None)?;
    let header = header::read(&file).map_err(|cause| damaged(path, cause))?;
    let metadata = Value::Object(header.metadata);
    if !metadata["general.architecture"].is_null() {
        architecture(&metadata).map_err(|flaw| flaw.of(model))?;
    }
    let mut next = None;
    for Listed { name, mut shape, kind, offset } in header.tensors {
        let kind = blocks::type_name(kind);
        let unsupported = |what| Flaw::Unsupported(what).of(model);
        let [weights, bytes] =
            blocks::block_size(&kind).ok_or_else(|| unsupported(format!("{kind} for {name:?}")))?;
        let usual = usual_name(&name).ok_or_else(|| unsupported(format!("the tensor {name:?}")))?;
        let count = shape.iter().try_fold(1usize, |count, len| count.checked_mul(*len));
        let count = count.filter(|_| shape.last().is_some_and(|inputs| inputs % weights == 0));
        let end = count.and_then(|count| (count / weights).checked_mul(bytes)?.checked_add(offset));
        let end = end.filter(|end| *end <= file.len()).ok_or_else(|| {
            damaged(path, format!("it does not hold {name:?} as {kind} {shape:?}"))
        })?;
        if next.replace(end.next_multiple_of(header.alignment)).is_some_and(|next| next != offset) {
            return Err(damaged(path, format!("{name:?} is not where the tensor before it ends")));
        }
        // A matrix of one row has lost that dimension.
        if usual.contains("shared_expert_gate") && shape.len() == 1 {
            shape.insert(0, 1);
        }
        // A convolution has lost the dimension of its one input channel.
        if usual.contains("conv1d") && shape.len() == 2 {
            shape.insert(1, 1);
        }
        if entries.insert(usual, Entry::new(path, offset..end, kind, shape)).is_some() {
            return Err(damaged(path, format!("it has {name:?} twice")));
        }
    }
    Ok(metadata)
}

/// `file` is the only one, or the first of several whose names end as `-00001-of-00003.gguf` does.
pub async fn read(model: &str, source: &Source, file: &str) -> Result<Contents, ModelError> {
    let path = source.require(file).await?;
    let mut entries = Entries::new();
    let blame = |flaw: Flaw| flaw.of(model);
    let metadata = read_file(model, &path, &mut entries)?;
    let count = metadata["split.count"].as_u64().unwrap_or(1);
    for number in 2..=count {
        let stem = file.strip_suffix(&format!("-00001-of-{count:05}.gguf"));
        let stem = stem.ok_or_else(|| {
            blame(Flaw::Inconsistent(format!(
                "it is one of {count} files, but is not named as the first"
            )))
        })?;
        read_file(
            model,
            &source.require(&format!("{stem}-{number:05}-of-{count:05}.gguf")).await?,
            &mut entries,
        )?;
    }
    let mut spec =
        config_json(&metadata, &entries).and_then(|json| families::read(&json)).map_err(blame)?;
    if let Some(heads) = spec.delta_heads() {
        spec.mtp_layers = Some(mtp_layers(&metadata) as usize).filter(|layers| *layers > 0);
        fused::separate(&mut entries, &spec, heads).map_err(blame)?;
        hybrid::describe_storage(&mut spec, &entries);
        if has_tiled_value_heads(&metadata) {
            hybrid::mark_tiled(&mut entries, heads);
        }
    }
    if let Some(LatentSpec { heads, .. }) = spec.latent() {
        latent::join_halves(&mut entries, heads).map_err(blame)?;
    }
    if let Some(entry) = entries.remove(DIVISORS) {
        if entry.kind != "F32" || entry.shape != [spec.heads().dim / 2] {
            return Err(blame(Flaw::Inconsistent(format!(
                "{DIVISORS} is {} {:?}",
                entry.kind, entry.shape
            ))));
        }
        spec.rope.divisors = Format::Plain(Dtype::F32).decode(&entry.map()?, spec.heads().dim / 2);
    }
    let (text, ends) = tokenizer::read(&metadata).map_err(blame)?;
    let sampling = |name: &str| &metadata[format!("general.sampling.{name}")];
    let generation = json!({
        "eos_token_id": ends, "temperature": sampling("temp"), "top_k": sampling("top_k"), "top_p": sampling("top_p"),
        "min_p": sampling("min_p"), "repetition_penalty": sampling("penalty_repeat"),
    });
    let dialect = Dialect::Gguf(has_paired_rope(&metadata).then_some(spec.heads().dim));
    Ok(Contents {
        spec,
        text,
        text_path: path,
        settings: [Value::Null, generation],
        dialect,
        entries: Some(entries),
    })
}
