//! What a model's config alone says of it, before any weights are fetched.

use serde_json::{Value, json};
use tandem_domain::ExpertLoad;
use tandem_kernels::cpu::own_scheme;
use tandem_kernels::quant::{BLOCK, Code, Number, Part, Scheme, WHOLE_ROW};
use tandem_kernels::{Dtype, Format};

use crate::checkpoint::read_config;
use crate::layout::Groups;
use crate::published::{Exclusions, method_name};
use crate::source::{CONFIG, Source, read_json};
use crate::tensors::{Purpose, Quantize, Wanted};
use crate::{Checkpoint, ModelError, ModelSpec, Overrides, Progress, mtp};

/// How many weights a model has.
#[derive(Clone, Copy, Debug)]
pub struct Parameters {
    /// In all.
    pub total: f64,
    /// Those that one token is multiplied with.
    pub active: f64,
    /// The part of those that is in routed experts.
    pub routed: f64,
}

impl ModelSpec {
    /// Counts its weights.
    pub fn parameters(&self) -> Parameters {
        let mut parameters = Parameters { total: 0.0, active: 0.0, routed: 0.0 };
        let router = self.experts().map(|experts| experts.router);
        for wanted in Groups::new(self, !self.is_tied).into_all().flatten() {
            let values = wanted.rows() as f64 * wanted.inputs() as f64;
            parameters.total += values;
            match (wanted.purpose, router) {
                (Purpose::Expert, Some(router)) => {
                    parameters.routed += values * router.active as f64
                }
                // A token reads one row of an embedding table that gives no logits.
                (Purpose::Other, _) if wanted.name.contains("embed_tokens") => {}
                _ => parameters.active += values,
            }
        }
        parameters.routed /= router.map_or(1.0, |router| router.experts as f64);
        parameters.active += parameters.routed;
        parameters
    }

    /// What a scheduler has to know of its experts, if it has any.
    pub fn expert_load(&self) -> Option<ExpertLoad> {
        let router = self.experts()?.router;
        let Parameters { active, routed, .. } = self.parameters();
        let share = routed / active;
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
        Self::open_at(name, None, progress).await
    }

    /// As [`open`](Self::open), at a branch, tag or commit of the Hub.
    pub async fn open_at(
        name: &str,
        hub_revision: Option<&str>,
        progress: &Progress,
    ) -> Result<Self, ModelError> {
        if name.to_lowercase().ends_with(".gguf") && !std::path::Path::new(name).exists() {
            return Err(ModelError::RemoteGguf(name.into()));
        }
        let (source, gguf) = Source::open(name, hub_revision, progress.clone()).await?;
        if gguf.is_some() {
            let checkpoint = Box::new(Checkpoint::open(name, progress).await?);
            return Ok(Self {
                spec: checkpoint.spec.clone(),
                weights: Weights::Listed(checkpoint),
            });
        }
        let mut json = read_json(&source.require(CONFIG).await?)?;
        if json.is_object() && json["quantization_config"].is_null() {
            // Older releases of ModelOpt describe the weights only in a file of their own.
            let file = source.optional_json("hf_quant_config.json").await?;
            if let Some(algorithm) = file["quantization"]["quant_algo"].as_str() {
                json["quantization_config"] = json!({
                    "quant_method": "modelopt", "quant_algo": algorithm,
                    "exclude_modules": file["quantization"]["exclude_modules"],
                });
            }
        }
        Self::from_config(name, json)
    }

    /// Reads a `config.json` under any name.
    pub fn from_file(path: &std::path::Path) -> Result<Self, ModelError> {
        Self::from_config(&path.display().to_string(), read_json(path)?)
    }

    /// Takes the content of a `config.json`. Errors call the model by `name`.
    pub fn from_config(name: &str, json: Value) -> Result<Self, ModelError> {
        let (spec, _) = read_config(&json).map_err(|flaw| flaw.of(name))?;
        Ok(Self { spec, weights: Weights::Described(json) })
    }

    /// Its MTP layer as a draft, if its config names one. Only a GGUF file shows here whether it holds the layer.
    pub fn mtp_draft(&self) -> Result<Option<Self>, ModelError> {
        Ok(match &self.weights {
            Weights::Listed(checkpoint) => {
                checkpoint.mtp_draft(&Overrides::default())?.map(|draft| Self {
                    spec: draft.spec.clone(),
                    weights: Weights::Listed(Box::new(draft)),
                })
            }
            Weights::Described(json) => {
                let has_experts = self.spec.experts().is_some();
                let spec = self
                    .spec
                    .mtp_draft(has_experts, true)
                    .filter(|_| mtp::is_in_config(json, &self.spec));
                spec.map(|spec| Self { spec, weights: Weights::Described(json.clone()) })
            }
        })
    }

    /// The size of the weights once they are loaded, as they are stored or at a lower precision.
    pub fn weight_bytes(&self, quantize: Option<Quantize>) -> Result<u64, ModelError> {
        let mut total = 0_u64;
        self.for_each_tensor(quantize, |_, bytes| total = total.saturating_add(bytes))?;
        Ok(total)
    }

    /// Calls `visit` with each tensor and its size once it is loaded.
    pub fn for_each_tensor(
        &self,
        quantize: Option<Quantize>,
        mut visit: impl FnMut(&Wanted, u64),
    ) -> Result<(), ModelError> {
        let groups = match &self.weights {
            Weights::Described(_) if self.spec.is_mtp() => {
                let mut groups = Groups::new(&self.spec, false);
                groups.embedding = None;
                groups
            }
            Weights::Described(_) => Groups::new(&self.spec, !self.spec.is_tied),
            Weights::Listed(checkpoint) => checkpoint.groups(),
        };
        let exclusions = Exclusions::read(match &self.weights {
            Weights::Described(json) => &json["quantization_config"],
            Weights::Listed(_) => &Value::Null,
        });
        for wanted in groups.into_all().flatten() {
            let stored = self.stored_format(&wanted, &exclusions)?;
            let code = quantize.and_then(|quantize| quantize.code(&wanted, stored));
            let format = code.map_or(stored, |code| Format::Quantized(own_scheme(code, false)));
            let matrix_bytes = wanted.rows().saturating_mul(format.packed_bytes(wanted.inputs()));
            visit(&wanted, matrix_bytes as u64);
        }
        Ok(())
    }

    fn stored_format(
        &self,
        wanted: &Wanted,
        exclusions: &Exclusions,
    ) -> Result<Format, ModelError> {
        let json = match &self.weights {
            Weights::Described(json) => json,
            Weights::Listed(checkpoint) => return checkpoint.tensors.format(wanted, false),
        };
        let is_fp32 = ["dtype", "torch_dtype"]
            .iter()
            .any(|name| json[name] == "float32" || json["text_config"][name] == "float32");
        let plain = if is_fp32 { Format::Plain(Dtype::F32) } else { Format::BF16 };
        let is_linear = wanted.shape.len() == 2 && wanted.name.starts_with("model.layers.");
        let quantized = nominal_format(&json["quantization_config"], wanted.purpose);
        // Qwen's configs know the MTP layer as `mtp.layers.0`.
        let is_excluded = || match self.spec.is_mtp() {
            true => exclusions.contains(&wanted.name.replacen("model", "mtp", 1)),
            false => exclusions.contains(&wanted.name),
        };
        Ok(quantized.filter(|_| is_linear && !is_excluded()).unwrap_or(plain))
    }
}

/// The format that a `quantization_config` usually gives a layer's matrix, if it quantizes that one.
/// It serves to size a model. Only the tensors say for certain.
fn nominal_format(json: &Value, purpose: Purpose) -> Option<Format> {
    let method = method_name(json)?;
    let groups = json["config_groups"].as_object();
    let weights =
        groups.and_then(|all| all.values().next()).map_or(json, |group| &group["weights"]);
    let span = weights["group_size"].as_u64().filter(|span| span.is_power_of_two() && *span >= 16);
    let span = span.map_or(WHOLE_ROW, |span| span as usize);
    let is_nvfp4 = json["quant_algo"].as_str().is_some_and(|name| name.ends_with("FP4"));
    let has_four_bits = weights["num_bits"] == 4 || weights["bits"] == 4;
    let code = if has_four_bits { Code::U4 } else { Code::U8 };
    let scheme = match &*method {
        _ if matches!(purpose, Purpose::Router | Purpose::Unquantized | Purpose::Absorbed) => {
            return None;
        }
        "mxfp4" if purpose != Purpose::Expert => return None,
        "mxfp4" => Scheme::MXFP4,
        "fp8" => Scheme::new(Code::E4m3, Number::F32, 128),
        "awq" | "gptq" => {
            Scheme::new(code, Number::F16, span).with(Part::Zero, Number::U8, span.max(BLOCK))
        }
        _ if is_nvfp4 => Scheme::new(Code::E2m1, Number::E4m3, 16),
        _ if has_four_bits && weights["type"] == "float" => {
            Scheme::new(Code::E2m1, Number::E4m3, span)
        }
        _ => Scheme::new(code, Number::Bf16, span),
    };
    Some(Format::Quantized(scheme))
}
