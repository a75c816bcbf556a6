//! Why a model cannot be served. Each message names the cause and the remedy.

use std::path::PathBuf;

use tandem_kernels::DeviceError;

/// Such as `1, 2 or 4`.
pub fn alternatives(numbers: &[usize]) -> String {
    let mut words = Vec::from_iter(numbers.iter().map(usize::to_string));
    let last = words.pop().unwrap_or_default();
    if words.is_empty() { last } else { format!("{} or {last}", words.join(", ")) }
}

/// A checkpoint could not be found, read or loaded.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ModelError {
    #[error(
        "{0} is not a folder, nor a .gguf file, nor a Hub id of the form owner/name or \
         owner/name/file.gguf; give the folder that holds config.json, or one of the others"
    )]
    NoSuchFolder(String),
    #[error(
        "the Hub has no model {0} with a config.json or the .gguf file named, and no folder has that name; check the spelling"
    )]
    Unknown(String),
    #[error(
        "the Hub refused access to {0}, which is gated, private or unknown; check the spelling, \
         accept the model's terms on its Hub page, and set HF_TOKEN to a token that may read it"
    )]
    Denied(String),
    #[error(
        "cannot download {file} of {model}: {cause}; check the network, HF_ENDPOINT, HF_HUB_OFFLINE \
         and the free disk space, or give a folder"
    )]
    Download { model: String, file: String, cause: String },
    #[error(
        "{model} has no {file}; Tandem needs config.json, tokenizer.json and safetensors weights, or the path of a .gguf file"
    )]
    MissingFile { model: String, file: String },
    #[error(
        "{0} has no tokenizer.json. Serve a folder with the model's files (`hf download MODEL \
         --local-dir FOLDER`), and add its base model's tokenizer.json, or write one by running this \
         in the folder: python -c \"from transformers import AutoTokenizer; \
         AutoTokenizer.from_pretrained('.').backend_tokenizer.save('tokenizer.json')\""
    )]
    NoTokenizer(String),
    #[error("{} is truncated or damaged ({cause}); download or copy it again", .path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("cannot read {}: {cause}; check its permissions", .path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error(
        "{model} uses {what}, which is not supported; choose a family that docs/models.md lists, in bf16, f16 or f32, or in a quantized format that docs/quantization.md lists"
    )]
    Unsupported { model: String, what: String },
    #[error("{model} is inconsistent: {what}; check that all its files come from one checkpoint")]
    Inconsistent { model: String, what: String },
    #[error(
        "the draft {draft} has another vocabulary than {target}; choose a draft with the same \
         tokenizer, or use --draft lookup"
    )]
    DraftVocabulary { draft: String, target: String },
    #[error(
        "the draft {draft} was not made for {target}: {what}; choose another draft, or make one \
         with `tandem distill`"
    )]
    DraftMismatch { draft: String, target: String, what: String },
    #[error(
        "{0} is a draft that reads hidden states, and cannot answer by itself; give it as --draft"
    )]
    OnlyDraft(String),
    #[error(
        "{model} is {what}, which is not supported; choose an EAGLE-3, DFlash or DSpark draft, or a small model"
    )]
    UnsupportedDraft { model: String, what: String },
    #[error(
        "--draft mtp needs a layer for multi-token prediction (MTP), and {0} has none; many quantized and \
         fine-tuned checkpoints leave it out, so choose one that has it, or use --draft lookup"
    )]
    NoMtpLayer(String),
    #[error("{model} has version {version} of the format of drafts; use a later release of Tandem")]
    Later { model: String, version: u64 },
    #[error(
        "generation_config.json of {model} is not usable: {cause}; correct or remove that setting"
    )]
    Defaults { model: String, cause: String },
    #[error(
        "--max-model-len {asked} is more than the context of {model}; set it to {context} or less"
    )]
    Context { model: String, asked: usize, context: usize },
    #[error("{0} is a GGUF file, which has no config.json to change; leave out --hf-overrides")]
    NoConfig(String),
    #[error(
        "{model} has no quantization_config, and Tandem does not quantize to {method} while it loads; \
         name a checkpoint that is {method} already, or replace --quantization with --quantize int8"
    )]
    NotQuantized { model: String, method: String },
    #[error("--chat-template {} is not usable: {cause}; give a file with a Jinja template", .path.display())]
    Template { path: PathBuf, cause: String },
    #[error(
        "{model} has no revision {revision:?} on the Hub; give --hub-revision a branch, tag or commit of a Hub id"
    )]
    Revision { model: String, revision: String },
    #[error(
        "{0} is no file here, and a GGUF file has no config apart from its weights; name the model that \
         it was converted from, or download it first"
    )]
    RemoteGguf(String),
    #[error(
        "{0} has gated delta-rule layers, which a draft model cannot have; leave --draft out to \
         draft with the target's MTP layer"
    )]
    RecurrentDraft(String),
    #[error(
        "--tensor-parallel {width} does not divide {model}, which has {heads}; use {}",
        alternatives(.widths)
    )]
    Width { model: String, width: usize, heads: String, widths: Vec<usize> },
    #[error(transparent)]
    Device(#[from] DeviceError),
}
