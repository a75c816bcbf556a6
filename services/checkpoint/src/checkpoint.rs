//! A checkpoint whose files are at hand and agree with each other.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;
use tandem_domain::{Defaults, Digest, TokenId};
use tandem_kernels::{MAX_RANKS, Shapes, Weight};
use tandem_text::{TextAssets, Tokenizer};

use crate::config::Flaw;
use crate::contents::Contents;
use crate::expert_tensors::{self, ExpertNames};
use crate::files::{self, Entries};
use crate::hub::{PICKLED_WEIGHTS, WEIGHT_INDEX, WEIGHTS};
use crate::published::Method;
use crate::source::{CONFIG, Source, damaged, read_json, read_text};
use crate::tensors::{Converter, Dialect, Loaded, Tensors, Wanted};
use crate::tokenizer_file::{self, TokenizerFile};
use crate::{COPIES_EMBEDDINGS, ModelError, ModelSpec, ORIGIN_KEY, Origin, Overrides, Progress};
use crate::{Rank, Sharding, defaults, families, gguf, layout, mtp_tensors, pickle, speculator};

/// All of a model but its loaded weights.
#[derive(Clone)]
pub struct Checkpoint {
    /// The Hub id, the folder or the file, as it was given.
    pub name: String,
    /// What clients call it, which is `name` unless overridden. Never empty.
    pub served_names: Vec<String>,
    /// Where its files are.
    pub folder: PathBuf,
    /// The model's architecture.
    pub spec: ModelSpec,
    /// As `config.json` has it.
    pub settings: Value,
    /// Its tokenizer and chat template. A draft that reads hidden states has none.
    pub text: TextAssets,
    /// Ids below this have both a token and an embedding. No other is ever sampled.
    pub vocab: usize,
    /// The tokens that end an answer.
    pub end_tokens: Vec<TokenId>,
    /// For the settings that a request leaves unset.
    pub defaults: Defaults,
    /// The size of the weights once they are loaded.
    pub weight_bytes: u64,
    /// How many ids it makes logits for, if not all.
    pub logits: Option<usize>,
    /// Which those are, in a draft that reads hidden states.
    pub tokens: Vec<u32>,
    pub(crate) vocabulary: Digest,
    /// What a draft says of its target: ours, and those of the speculators package.
    pub(crate) origin: Option<Origin>,
    pub(crate) verifier: Option<String>,
    pub(crate) tensors: Tensors,
    /// The tensors of its layers for multi-token prediction, as they are stored.
    pub(crate) mtp_entries: Entries,
}

impl Checkpoint {
    /// Opens a folder or a GGUF file, or downloads a Hub id. The config is checked before weights are fetched.
    pub async fn open(name: &str, progress: &Progress) -> Result<Self, ModelError> {
        Self::open_with(name, &Overrides::default(), progress).await
    }

    /// Opens a checkpoint as [`open`](Self::open) does, with the operator's overrides.
    pub async fn open_with(
        name: &str,
        overrides: &Overrides,
        progress: &Progress,
    ) -> Result<Self, ModelError> {
        let (source, file) =
            Source::open(name, overrides.hub_revision.as_deref(), progress.clone()).await?;
        let mut repaired = BTreeSet::new();
        loop {
            // A damaged file in the cache would otherwise be found there again on every start.
            match (Self::read(name, overrides, &source, file).await, &source) {
                (Err(ModelError::Damaged { path, .. }), Source::Hub(hub))
                    if hub.can_repair(&path) && repaired.insert(path.clone()) =>
                {
                    hub.repair(&path).await?;
                }
                (outcome, _) => return outcome,
            }
        }
    }

    async fn read(
        name: &str,
        overrides: &Overrides,
        source: &Source,
        gguf: Option<&str>,
    ) -> Result<Self, ModelError> {
        let Contents { mut spec, mut text, text_path, mut settings, dialect, entries } = match gguf
        {
            Some(_) if !overrides.config.is_empty() => {
                return Err(ModelError::NoConfig(name.into()));
            }
            Some(file) => gguf::read(name, source, file).await?,
            None => read_folder(name, source, overrides).await?,
        };
        if let Some(method) = overrides.expected_quantization.clone()
            && settings[0]["quantization_config"].is_null()
        {
            return Err(ModelError::NotQuantized { model: name.into(), method });
        }
        let asked = overrides.context.unwrap_or(spec.context);
        let context = spec.context;
        if asked > context {
            return Err(ModelError::Context { model: name.into(), asked, context });
        }
        spec.context = asked;

        overrides.apply_to_templates(&mut text)?;
        let is_speculator = spec.speculator.is_some();
        let tokenizer = (!is_speculator).then(|| Tokenizer::new(&text)).transpose();
        let tokenizer = tokenizer.map_err(|error| damaged(&text_path, error))?;

        overrides.apply_to_generation_config(&mut settings[1]);
        let defaults = defaults::read(&settings[1])
            .map_err(|cause| ModelError::Defaults { model: name.into(), cause })?;
        let mut end_tokens = BTreeSet::from_iter(
            settings.iter().chain([&settings[0]["text_config"]]).flat_map(end_ids),
        );
        let named_end = text.special_tokens.get("eos_token").map(String::as_str);
        // Some of gpt-oss's configs lack the token that ends a tool call.
        let call_end = (settings[0]["model_type"] == "gpt_oss").then_some("<|call|>");
        let named_ends = named_end.into_iter().chain(call_end);
        end_tokens.extend(named_ends.filter_map(|token| tokenizer.as_ref()?.id_of(token)));
        let vocab = tokenizer.as_ref().map_or(usize::MAX, Tokenizer::vocab).min(spec.vocab_size);
        end_tokens.retain(|token| (token.0 as usize) < vocab);

        let mut entries = match entries {
            Some(entries) => entries,
            None if is_speculator => speculator::rename(speculator_entries(source).await?),
            None => language_model(files::safetensors(&weight_files(source).await?)?),
        };
        if spec.block().is_some()
            || (is_speculator && settings[0][ORIGIN_KEY][COPIES_EMBEDDINGS] == true)
        {
            entries.remove("model.embed_tokens.weight");
        }
        // A draft for a Qwen2 often has that type in its config, though its layer is a Llama's.
        if is_speculator && !entries.contains_key("model.layers.0.self_attn.q_proj.bias") {
            families::attentions(&mut spec).for_each(|attention| attention.qkv_bias = false);
        }
        let mtp_entries = mtp_tensors::take(&mut entries, &spec);
        let entries = expert_tensors::separate(entries, &spec).map_err(|flaw| flaw.of(name))?;
        let expert_names = ExpertNames::of(&entries);
        let quantize = overrides.quantize;
        let tensors = Tensors { model: name.into(), entries, dialect, quantize, expert_names };
        let mut logits = overrides.logits.filter(|logits| *logits < vocab);
        let mut tokens = speculator::tokens(&spec, &tensors)?;
        if spec.shares_head() {
            logits = None;
        } else if is_speculator {
            let is_kept = |id: &&u32| logits.is_none_or(|logits| (**id as usize) < logits);
            tokens.truncate(tokens.iter().take_while(is_kept).count().max(1));
            logits = Some(tokens.len());
        }
        let [settings, _] = settings;
        let groups = layout::Groups::of(&spec, &tensors, logits);
        let weight_bytes = layout::check(&tensors, groups.layers(), groups.into_all())?;
        Ok(Self {
            name: name.into(),
            served_names: if overrides.names.is_empty() {
                vec![name.into()]
            } else {
                overrides.names.clone()
            },
            defaults,
            folder: text_path.with_file_name(""),
            weight_bytes,
            logits,
            vocab,
            tokens,
            vocabulary: tokenizer.as_ref().map(Tokenizer::vocabulary_digest).unwrap_or_default(),
            origin: Origin::read(&settings).map_err(|flaw| flaw.of(name))?,
            verifier: settings["speculators_config"]["verifier"]["name_or_path"]
                .as_str()
                .map(String::from),
            settings,
            end_tokens: end_tokens.into_iter().collect(),
            spec,
            text,
            tensors,
            mtp_entries,
        })
    }

    /// How it is divided as a target, on a backend that [has](tandem_kernels::Collective::SUMS_PARTIALS)
    /// trees of partial sums or not.
    pub fn target_sharding(
        &self,
        width: usize,
        sums_partials: bool,
    ) -> Result<Sharding, ModelError> {
        let mut sharding = Sharding::gathered(width);
        if sums_partials
            && Sharding::on_gpus(&self.spec, width).sums_partials()
            && let Some(unit) = layout::leaf_unit(&self.tensors, self.groups().layers())?
        {
            sharding = Sharding::summed(&self.spec, width, unit);
        }
        sharding.check_target(&self.name, &self.spec).map(|()| sharding)
    }

    /// How it is divided as a draft, whose ranks may be uneven.
    pub fn draft_sharding(&self, width: usize) -> Result<Sharding, ModelError> {
        let logits = self.logits.unwrap_or(self.spec.vocab_size);
        let divides = |width: &usize| Sharding::gathered(*width).divides(&self.spec, logits);
        if divides(&width) {
            return Ok(Sharding::gathered(width));
        }
        let widths = (1..=MAX_RANKS).filter(divides).collect();
        let model = format!("the draft {}", self.name);
        Err(ModelError::Width { model, width, heads: self.spec.describe_heads(), widths })
    }

    /// The size of a rank's weights once they are loaded.
    pub fn rank_weight_bytes(&self, rank: Rank) -> Result<u64, ModelError> {
        let all = self.groups().of_rank(rank).into_all().flatten();
        all.map(|wanted| self.tensors.loaded_bytes(&wanted)).sum()
    }

    /// What a backend has to get right to run a rank of this model in steps of up to `rows` rows.
    pub fn shapes(&self, rank: Rank, rows: usize) -> Result<Shapes, ModelError> {
        let groups = self.groups().of_rank(rank);
        let fusion = groups.fusion.iter().flat_map(layout::FusionGroups::matrices);
        let others = groups.output.iter().chain(&groups.embedding).chain(fusion);
        let (weights, experts) =
            layout::weight_shapes(&self.spec, &self.tensors, groups.layers(), others)?;
        let heads = rank.heads(self.spec.heads());
        let hidden_size = self.spec.hidden_size;
        let logits = self.logits.unwrap_or(self.spec.vocab_size);
        Ok(Shapes {
            weights,
            experts,
            heads,
            delta_heads: self.spec.delta_heads().map(|heads| rank.delta_heads(heads)),
            latent: layout::latent_shape(&self.tensors, rank, groups.layers())?,
            hidden_size,
            logits,
            vocab: self.vocab.min(logits),
            rows,
        })
    }

    /// The weights of a module, such as `model.layers.0.mlp.up_proj`, output by output, as they
    /// would be loaded.
    pub fn decode(&self, module: &str) -> Result<Vec<f32>, ModelError> {
        self.decode_rows(&format!("{module}.weight"), None)
    }

    /// The values of a tensor of any kind as they would be loaded, or those of some of its rows.
    pub fn decode_rows(&self, name: &str, rows: Option<&[u32]>) -> Result<Vec<f32>, ModelError> {
        let wanted = self.whole_tensors().find(|wanted| wanted.name == name);
        let lacking = || ModelError::Inconsistent {
            model: self.name.clone(),
            what: format!("it has no {name}"),
        };
        let loaded = self.tensors.load(&wanted.ok_or_else(lacking)?, &Converter::default())?;
        Ok(match rows {
            Some(rows) => rows.iter().flat_map(|row| loaded.decode(*row as usize)).collect(),
            None => (0..loaded.host().rows().len()).flat_map(|row| loaded.decode(row)).collect(),
        })
    }

    /// What a norm multiplies by, given the name of its tensor.
    pub fn decode_norm(&self, name: &str) -> Result<Vec<f32>, ModelError> {
        Ok(self.spec.norm_factors(self.decode_rows(name, None)?))
    }

    /// The name and the shape of each tensor that it loads.
    pub fn tensor_shapes(&self) -> Vec<(String, Vec<usize>)> {
        self.whole_tensors().map(|wanted| (wanted.name, wanted.shape)).collect()
    }

    /// Each tensor that it loads, once and whole, however many projections that holds.
    fn whole_tensors(&self) -> impl Iterator<Item = Wanted> {
        let all = layout::Groups::of(&self.spec, &self.tensors, None).into_all().flatten();
        let whole = |wanted| Wanted { runs: None, outputs: None, columns: None, ..wanted };
        all.filter(Wanted::is_first_of_tensor).map(whole)
    }

    /// The tensors that make up each weight.
    pub fn groups(&self) -> layout::Groups<'_> {
        layout::Groups::of(&self.spec, &self.tensors, self.logits)
    }

    /// Reads one tensor of a [group](Self::groups), in the precision that it is served in.
    pub fn load(&self, wanted: &Wanted, converter: &Converter) -> Result<Loaded, ModelError> {
        self.tensors.load(wanted, converter)
    }

    /// The shape that a projection of a layer's experts has once `converter` has loaded it.
    pub fn experts_weight(
        &self,
        linears: &layout::ExpertLinears,
        converter: &Converter,
    ) -> Result<Weight, ModelError> {
        layout::experts_weight(&self.tensors, linears, converter.rotates)
    }

    /// Names all that bears on the output, apart from the weights.
    pub fn digest(&self) -> Digest {
        let TextAssets { tokenizer, chat_template, tool_template, special_tokens } = &self.text;
        let ends: Vec<u8> =
            self.end_tokens.iter().flat_map(|token| token.0.to_le_bytes()).collect();
        let spec = self.spec.identity();
        let defaults = defaults::identity(&self.defaults);
        let [chat, tools] =
            [chat_template, tool_template].map(|t| t.as_deref().unwrap_or("").as_bytes());
        let specials =
            special_tokens.iter().flat_map(|(name, text)| [name.as_bytes(), text.as_bytes()]);
        let parts = [spec.as_bytes(), &defaults, &ends, tokenizer.as_bytes(), chat, tools];
        Digest::of("checkpoint", parts.into_iter().chain(specials))
    }
}

async fn read_folder(
    name: &str,
    source: &Source,
    overrides: &Overrides,
) -> Result<Contents, ModelError> {
    let config_path = source.require(CONFIG).await?;
    let mut json = read_json(&config_path)?;
    overrides.apply_to_config(&mut json);
    let (spec, method) = read_config(&json).map_err(|flaw| flaw.of(name))?;
    let dialect = Dialect::Safetensors(method);
    if spec.speculator.is_some() {
        let text = TextAssets::default();
        let settings = [json, Value::Null];
        return Ok(Contents {
            spec,
            text,
            text_path: config_path,
            settings,
            dialect,
            entries: None,
        });
    }
    let template = source.find("chat_template.jinja").await?;
    let text_config = source.optional_json("tokenizer_config.json").await?;
    let TokenizerFile { path: text_path, json: tokenizer } =
        tokenizer_file::read(source, &text_config, &json).await?;
    let text = TextAssets::new(
        tokenizer,
        template.as_deref().map(read_template).transpose()?,
        &text_config,
        &source.optional_json("special_tokens_map.json").await?,
    );
    let settings = [json, source.optional_json("generation_config.json").await?];
    Ok(Contents { spec, text, text_path, settings, dialect, entries: None })
}

/// All that a `config.json` says of the forward pass and of the weights.
pub(crate) fn read_config(json: &Value) -> Result<(ModelSpec, Method), Flaw> {
    let spec = speculator::spec(json)?.map_or_else(|| families::read(json), Ok)?;
    Ok((spec, Method::read(&json["quantization_config"])?))
}

/// Gives the language model of a checkpoint with a vision tower the names that it has alone.
fn language_model(entries: Entries) -> Entries {
    let rename = |name: String| match name.strip_prefix("model.language_model.") {
        Some(rest) => format!("model.{rest}"),
        None => name,
    };
    entries.into_iter().map(|(name, entry)| (rename(name), entry)).collect()
}

/// Any text is a valid template, a server's error page too.
fn read_template(path: &Path) -> Result<String, ModelError> {
    let source = read_text(path)?;
    let is_template =
        source.trim().is_empty() || source.contains("messages") || source.contains("{%");
    if is_template { Ok(source) } else { Err(damaged(path, "it is no chat template")) }
}

/// `eos_token_id` is one id or a list of them.
fn end_ids(json: &Value) -> impl Iterator<Item = TokenId> {
    let value = &json["eos_token_id"];
    let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let is_whole = |id: &f64| f64::from(*id as u32) == *id;
    ids.iter().filter_map(Value::as_f64).filter(is_whole).map(|id| TokenId(id as u32))
}

/// Drafts in the original layout are often published only as `torch.save` wrote them.
async fn speculator_entries(source: &Source) -> Result<Entries, ModelError> {
    match weight_files(source).await {
        Ok(paths) => files::safetensors(&paths),
        Err(error) => pickle::entries(&source.find(PICKLED_WEIGHTS).await?.ok_or(error)?),
    }
}

async fn weight_files(source: &Source) -> Result<Vec<PathBuf>, ModelError> {
    // In a folder that has both, the single file counts, as in transformers. The Hub is asked for
    // the index first, which is the quick question.
    let is_single = matches!(source, Source::Folder(folder) if folder.join(WEIGHTS).is_file());
    let Some(path) = source.find(WEIGHT_INDEX).await?.filter(|_| !is_single) else {
        return Ok(vec![source.require(WEIGHTS).await?]);
    };
    let index = read_json(&path)?;
    let map =
        index["weight_map"].as_object().ok_or_else(|| damaged(&path, "it has no weight_map"))?;
    let mut files = Vec::new();
    for shard in map.values().filter_map(Value::as_str).collect::<BTreeSet<_>>() {
        files.push(source.require(shard).await?);
    }
    Ok(files)
}
