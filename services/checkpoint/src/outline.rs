//! What a model's config alone says of it, before any weights are fetched.

use serde_json::Value;
use tandem_domain::ExpertLoad;
use tandem_kernels::cpu::own_scheme;
use tandem_kernels::{Dtype, Format};

use crate::checkpoint::read_config;
use crate::layout::Groups;
use crate::published::nominal_format;
use crate::source::{CONFIG, Source, read_json};
use crate::tensors::{Purpose, Quantize, Wanted};
use crate::{Checkpoint, ModelError, ModelSpec, Progress};

/// How many weights a model has.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    /// In all.
    pub total: u64,
    /// Those that one token is multiplied with.
    pub active: u64,
    /// The part of those that is in routed experts.
    pub routed: u64,
}

impl ModelSpec {
    /// Counts its weights.
    pub fn parameters(&self) -> Parameters {
        let mut parameters = Parameters { total: 0, active: 0, routed: 0 };
        let router = self.experts().map(|experts| experts.router);
        for wanted in Groups::new(self, !self.is_tied).into_all().flatten() {
            let values = (wanted.rows() * wanted.inputs()) as u64;
            parameters.total += values;
            match (wanted.purpose, router) {
                (Purpose::Expert, Some(router)) => {
                    parameters.routed += values * router.active as u64
                }
                // A token reads one row of an embedding table that gives no logits.
                (Purpose::Other, _) if wanted.name.contains("embed_tokens") => {}
                _ => parameters.active += values,
            }
        }
        parameters.routed /= router.map_or(1, |router| router.experts as u64);
        parameters.active += parameters.routed;
        parameters
    }

    /// What a scheduler has to know of its experts, if it has any.
    pub fn expert_load(&self) -> Option<ExpertLoad> {
        let router = self.experts()?.router;
        let Parameters { active, routed, .. } = self.parameters();
        let share = routed as f64 / active as f64;
        Some(ExpertLoad { experts: router.experts, active: router.active, share })
    }
}

/// A model that Tandem can serve, as far as its config shows.
pub struct Outline {
    /// The model's architecture.
    pub spec: ModelSpec,
    weights: Weights,
}

enum Weights {
    /// As `config.json` describes them.
    Described(Value),
    /// A GGUF file has its config in its header, which also lists every tensor.
    Listed(Box<Checkpoint>),
}

impl Outline {
    /// Reads the config in a folder or on the Hub, or the header of a GGUF file that is at hand.
    pub async fn open(name: &str, progress: &Progress) -> Result<Self, ModelError> {
        if name.to_lowercase().ends_with(".gguf") && !std::path::Path::new(name).exists() {
            return Err(ModelError::RemoteGguf(name.into()));
        }
        let (source, gguf) = Source::open(name, None, progress.clone()).await?;
        if gguf.is_some() {
            let checkpoint = Box::new(Checkpoint::open(name, progress).await?);
            return Ok(Self {
                spec: checkpoint.spec.clone(),
                weights: Weights::Listed(checkpoint),
            });
        }
        let json = read_json(&source.require(CONFIG).await?)?;
        let (spec, _) = read_config(&json).map_err(|flaw| flaw.of(name))?;
        Ok(Self { spec, weights: Weights::Described(json) })
    }

    /// The size of the weights once they are loaded, as they are stored or at a lower precision.
    pub fn weight_bytes(&self, quantize: Option<Quantize>) -> Result<u64, ModelError> {
        let groups = match &self.weights {
            Weights::Described(_) => Groups::new(&self.spec, !self.spec.is_tied),
            Weights::Listed(checkpoint) => checkpoint.groups(),
        };
        let mut bytes = 0;
        for wanted in groups.into_all().flatten() {
            let stored = self.stored_format(&wanted)?;
            let code = quantize.and_then(|quantize| quantize.code(&wanted, stored));
            let format = code.map_or(stored, |code| Format::Quantized(own_scheme(code, false)));
            bytes += (wanted.rows() * format.packed_bytes(wanted.inputs())) as u64;
        }
        Ok(bytes)
    }

    fn stored_format(&self, wanted: &Wanted) -> Result<Format, ModelError> {
        let json = match &self.weights {
            Weights::Described(json) => json,
            Weights::Listed(checkpoint) => return checkpoint.tensors.format(wanted, false),
        };
        let is_fp32 = ["dtype", "torch_dtype"].iter().any(|name| json[name] == "float32");
        let plain = if is_fp32 { Format::Plain(Dtype::F32) } else { Format::BF16 };
        let is_linear = wanted.shape.len() == 2 && wanted.name.starts_with("model.layers.");
        let quantized = nominal_format(&json["quantization_config"], wanted.purpose);
        Ok(quantized.filter(|_| is_linear).unwrap_or(plain))
    }
}
