//! `doctor --model`: whether a model is served and in how much memory, from its config alone.

use bytesize::ByteSize;
use tandem_checkpoint::{ModelSpec, Outline, Quantize, Rank, RecurrentBytes};
use tandem_domain::{BLOCK_TOKENS, Blocks};
use tandem_kernels::{KvDtype, KvShape, cpu};
use tandem_launch::progress;

use crate::section::Section;
use crate::subject::kv_name;

/// A model that is not served gets the error that a node would end with, which names the missing part.
pub async fn run(name: &str) -> anyhow::Result<()> {
    let outline = Outline::open(name, &progress::reporter()).await?;
    let spec = &outline.spec;
    let mut section = Section::start(format!("{name} is served"), "");
    section.lines(architecture(spec));
    section.finish()?;

    let mut section = Section::start("Memory", "");
    for (label, quantize) in [
        ("weights as stored", None),
        ("weights with --quantize int8", Some(Quantize::Int8)),
        ("weights with --quantize int5", Some(Quantize::Int5)),
        ("weights with --quantize int4", Some(Quantize::Int4)),
    ] {
        section.line(label, ByteSize(outline.weight_bytes(quantize)?));
    }
    for dtype in [KvDtype::Bf16, KvDtype::Int8] {
        section.line(&kv_name(dtype), kv_memory(spec, cpu::page_bytes(spec.heads(), dtype)));
    }
    if let Some(RecurrentBytes { snapshot, log, .. }) = spec.recurrent_bytes(Rank::ONLY) {
        let [running, snapshot] =
            [2 * snapshot + log, snapshot].map(|bytes| ByteSize(bytes as u64));
        section.line(
            "recurrent state",
            format!("{running} for a running request, {snapshot} for a cached prefix"),
        );
    }
    section.finish()?;

    if let Some(layer) = outline.mtp_draft().transpose() {
        let mut section =
            Section::start("Its MTP layer, the default draft if its files hold it", "");
        match layer {
            Ok(layer) => section.lines(mtp_memory(&layer)?),
            Err(error) => section.line("not usable", error),
        }
        section.finish()?;
    }
    Ok(())
}

fn mtp_memory(layer: &Outline) -> anyhow::Result<Vec<(&'static str, String)>> {
    let weights = |quantize| layer.weight_bytes(quantize).map(|bytes| ByteSize(bytes).to_string());
    let spec = &layer.spec;
    let page_bytes =
        cpu::page_bytes(spec.heads(), KvDtype::Bf16) + KvShape::state_page_bytes(spec.hidden_size);
    Ok(vec![
        ("layer as stored", weights(None)?),
        ("layer on a GPU, in int8", weights(Some(Quantize::Int8))?),
        ("layer on a CPU, in int5", weights(Some(Quantize::Int5))?),
        ("its KV and hidden states", kv_memory(spec, page_bytes)),
    ])
}

fn architecture(spec: &ModelSpec) -> Vec<(&'static str, String)> {
    let parameters = spec.parameters();
    let mut lines = vec![
        ("layers", spec.layers.len().to_string()),
        ("context", format!("{} tokens", spec.context)),
        ("parameters", count(parameters.total)),
    ];
    if let Some(experts) = spec.experts() {
        let router = experts.router;
        let shared = experts.shared.map_or("", |_| " and a shared one");
        lines.push(("parameters that a token uses", count(parameters.active)));
        let used = format!("{}, of which a token uses {}{shared}", router.experts, router.active);
        lines.push(("experts", used));
    }
    if spec.recurrent_layers() > 0 {
        lines.push(("layers with the gated delta rule", spec.recurrent_layers().to_string()));
    }
    if let Some(latent) = spec.latent() {
        let kept =
            format!("{} values for a token and layer, on every rank", latent.heads.latent_dim());
        lines.push(("latent attention keeps", kept));
    }
    if let Some(window) = spec.freed_window() {
        let layers = spec.freed_layers().into_iter().filter(|is_freed| *is_freed).count();
        lines.push(("layers that keep only a window", format!("{layers}, of {window} tokens")));
    }
    lines
}

fn count(parameters: f64) -> String {
    match parameters {
        1e9.. => format!("{:.2} billion", parameters / 1e9),
        1e6.. => format!("{:.0} million", parameters / 1e6),
        _ => format!("{parameters:.0}"),
    }
}

fn kv_memory(spec: &ModelSpec, page_bytes: usize) -> String {
    let window = spec.freed_window().unwrap_or(spec.context);
    let kept = |is_freed| Blocks::covering(if is_freed { window } else { spec.context }).0;
    let layers = spec.layers.iter().zip(spec.freed_layers());
    let with_kv = layers.filter(|(layer, _)| layer.delta_heads().is_none());
    let pages: usize = with_kv.map(|(_, is_freed)| kept(is_freed)).sum();
    let token = ByteSize((spec.kv_layers() * page_bytes / BLOCK_TOKENS) as u64);
    format!(
        "{token} for a token, {} for a whole context",
        ByteSize(pages.saturating_mul(page_bytes) as u64)
    )
}
