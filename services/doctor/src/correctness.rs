//! The checks that a device computes rightly.

use anyhow::{Context, anyhow};
use tandem_checkpoint::tiny::{Tiny, TinyMixer};
use tandem_checkpoint::{Checkpoint, Overrides, Quantize, quiet};
use tandem_kernels::{KvDtype, conformance};
use tandem_node::invariance_check;
use tempfile::TempDir;

use crate::baseline::Baseline;
use crate::check::Check;
use crate::subject::kv_name;

/// A model that has most of what dense families add to a Llama.
pub const WINDOWED: Tiny = Tiny { window: Some(27), ..Tiny::DEFAULT };

/// One check of the conformance suite.
pub fn conforms<B: Baseline>(backend: &B, check: conformance::Check) -> Check<'_> {
    Check::new(check, move |_| {
        check.run(backend, B::TOLERANCE)?;
        Ok(if B::TOLERANCE == 0.0 { "the reference's bits" } else { "within tolerance" }.into())
    })
}

/// Writes a random checkpoint to a temporary folder.
pub fn save(model: Tiny) -> anyhow::Result<TempDir> {
    let explain =
        |error| anyhow!("cannot write a test model: {error}; set TMPDIR to a writable folder");
    model.save().map_err(explain)
}

fn open(folder: &TempDir, quantize: Option<Quantize>) -> anyhow::Result<Checkpoint> {
    let name = folder.path().to_str().context("TMPDIR is not UTF-8; set it to another folder")?;
    let overrides = Overrides { quantize, ..Overrides::default() };
    Ok(tokio::runtime::Handle::current().block_on(Checkpoint::open_with(
        name,
        &overrides,
        &quiet(),
    ))?)
}

/// Holds a small mixture of experts and its draft, divided among the `backends`, to the bits of one device.
pub fn same_bits_on_ranks<B: Baseline>(backends: &[B]) -> anyhow::Result<String> {
    let model = Tiny { layers: 2, experts: Some(4), ..Tiny::default() };
    let folders = [save(model)?, save(model.draft())?];
    let [target, draft] = [open(&folders[0], None)?, open(&folders[1], Some(Quantize::Int8))?];
    let answers = invariance_check::check_width(backends, &target, &draft)?;
    Ok(format!("{answers} answers with the bits of one rank"))
}

/// The promise on a small generated model. It has to run where the runtime may be blocked.
pub fn invariance_check<B: Baseline>(
    backend: &B,
    model: Tiny,
    quantize: Option<Quantize>,
    kv: KvDtype,
) -> Check<'_> {
    let weights = quantize.map_or("bf16".into(), |bits| format!("{bits:?}").to_lowercase());
    let kind = match model.mixer {
        TinyMixer::Attention => model.experts.map_or("", |_| " experts"),
        TinyMixer::Hybrid => " hybrid",
        TinyMixer::Latent => " latent attention",
    };
    let name = format!("same request, same tokens: {weights}{kind}, {}", kv_name(kv));
    Check::new(name, move |_| {
        let folders = [save(model)?, save(model.draft())?];
        let open = |folder| open(folder, quantize);
        let backend = backend.fork()?.with_kv_dtype(kv);
        let answers = invariance_check::check(&backend, &open(&folders[0])?, &open(&folders[1])?)?;
        Ok(format!("{answers} answers, batched, cached, preempted and drafted"))
    })
}
