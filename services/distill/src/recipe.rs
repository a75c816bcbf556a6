//! What is to be trained, and what that takes.

use std::path::Path;
use std::time::Instant;

use serde_json::{Map, Value, json};
use tandem_checkpoint::{
    COPIES_EMBEDDINGS, Checkpoint, ModelSpec, ORIGIN_KEY, Origin, SpeculatorKind,
};
use tandem_domain::MAX_TOP_LOGPROBS;

use crate::block::BlockDraft;
use crate::eagle::EagleDraft;
use crate::layer::untrainable_part;
use crate::parts::{self, Parts};
use crate::small::Small;
use crate::student::{STEP_TOKENS, Student};
use crate::{DEPTH, DraftKind, Error, Folder, Opening, Result, Set, blank};

/// The most tokens in a sample, which bounds the memory of a step.
const LONGEST: usize = 2048;

/// How fast a kind of draft learns.
pub(crate) struct Pace {
    /// The highest [rate](crate::matrix::Step::rate).
    pub rate: f32,
    /// The [decay](crate::matrix::Step::decay) for a rate of 1.
    pub decay: f32,
    /// Passes over the samples, after which it would only learn them by heart.
    pub epochs: f64,
}

/// What is to be trained.
pub struct Recipe {
    target: Checkpoint,
    base: Option<Checkpoint>,
    /// Of a new draft.
    kind: DraftKind,
    vocab: Option<usize>,
}

impl Recipe {
    /// Tunes a `base`, or else makes a new draft of this `kind` with logits for `vocab` tokens.
    pub fn new(
        target: &Checkpoint,
        base: Option<Checkpoint>,
        kind: DraftKind,
        vocab: Option<usize>,
    ) -> Result<Self> {
        let base = base.map(|base| base.paired_with(target)).transpose()?;
        if let Some(base) = base.as_ref().filter(|base| base.name.to_lowercase().ends_with(".gguf"))
        {
            return Err(Error::Gguf(base.name.clone()));
        }
        if let Some(base) = &base
            && let Some(part) = untrainable_part(&base.spec)
        {
            return Err(Error::Untrainable { name: base.name.clone(), part });
        }
        Ok(Self { target: target.clone(), base, kind, vocab })
    }

    /// The base, if it is a language model in its own right.
    fn small(&self) -> Option<&Checkpoint> {
        self.base.as_ref().filter(|base| base.spec.speculator.is_none())
    }

    fn is_block(&self) -> bool {
        self.base.is_none() && self.kind == DraftKind::Dspark
    }

    fn copies_embeddings(&self) -> bool {
        self.base.as_ref().map_or(!self.is_block(), parts::copies_embeddings)
    }

    /// The target's layers whose states a sample has: the draft's, and the one that gives the logits.
    pub fn aux_hidden_layers(&self) -> Vec<usize> {
        let mut aux_hidden_layers = match self.base.as_ref().map(|base| &base.spec.speculator) {
            None => blank::aux_hidden_layers(&self.target.spec),
            Some(Some(speculator)) => speculator.aux_hidden_layers.clone(),
            Some(None) => return Vec::new(),
        };
        let output = self.target.spec.layers.len();
        aux_hidden_layers.extend(Some(output).filter(|output| !aux_hidden_layers.contains(output)));
        aux_hidden_layers
    }

    /// How many of the likeliest tokens a sample has for each place.
    pub fn top_logprobs(&self) -> usize {
        self.small().map_or(0, |_| MAX_TOP_LOGPROBS)
    }

    /// The most tokens in a sample.
    pub fn longest(&self) -> usize {
        let contexts = self.small().into_iter().chain([&self.target]);
        contexts.map(|model| model.spec.context).fold(LONGEST, usize::min)
    }

    pub(crate) fn pace(&self) -> Pace {
        match (&self.base, self.small()) {
            (None, _) => Pace { rate: 0.08, decay: 0.03, epochs: 6.0 },
            (_, None) => Pace { rate: 0.01, decay: 0.0, epochs: 4.0 },
            _ => Pace { rate: 0.0008, decay: 0.0, epochs: 3.0 },
        }
    }

    /// The values in the draft's layers, and at most in its tables.
    fn values(&self) -> (usize, usize) {
        let hidden_size = self.shape().hidden_size;
        let intermediate_size = self.shape().active_intermediate_size();
        let heads = self.shape().heads();
        let layers = self.shape().layers.len();
        let embeddings = self.shape().vocab_size;
        let intermediate_size = self
            .base
            .as_ref()
            .map_or(blank::intermediate_size(self.shape()), |_| intermediate_size);
        let layer =
            hidden_size * (heads.qkv_width() + heads.query * heads.dim + 3 * intermediate_size);
        let fusion =
            hidden_size * (heads.qkv_width() + self.aux_hidden_layers().len() * hidden_size);
        let copy = if self.copies_embeddings() { embeddings * hidden_size } else { 0 };
        let Some(base) = &self.base else {
            let logits = self.vocab.unwrap_or(blank::VOCAB_RANGE.1).min(embeddings);
            // A block draft has keys and values for every query head, and a Markov head.
            let rank = if self.is_block() { blank::MARKOV_RANK } else { 0 };
            let unshared =
                if self.is_block() { 2 * hidden_size * heads.query * heads.dim } else { 0 };
            let inner = layer + fusion + unshared + rank * logits;
            return (inner, hidden_size * logits + rank * embeddings + copy);
        };
        let all: usize =
            base.tensor_shapes().iter().map(|(_, shape)| shape.iter().product::<usize>()).sum();
        let inner = (layers * layer + self.small().map_or(fusion, |_| 0)).min(all);
        (inner, all - inner + copy)
    }

    /// A new draft's layer is no larger than one of the target's.
    fn shape(&self) -> &ModelSpec {
        &self.base.as_ref().unwrap_or(&self.target).spec
    }

    /// About how much memory training takes, with samples of up to `longest` tokens.
    pub fn memory_bytes(&self, longest: usize) -> u64 {
        let hidden_size = self.shape().hidden_size;
        let intermediate_size = self.shape().active_intermediate_size();
        let embeddings = self.shape().vocab_size;
        let layers = self.shape().layers.len();
        let (inner, tables) = self.values();
        let depth = if self.is_block() { blank::BLOCK } else { DEPTH };
        let passes = self.base.as_ref().map_or(1, |_| layers) * self.small().map_or(depth, |_| 1);
        let biases = if self.is_block() {
            2 * self.vocab.unwrap_or(blank::VOCAB_RANGE.1).min(embeddings)
        } else {
            0
        };
        let rows =
            (STEP_TOKENS + longest) * passes * (16 * hidden_size + 7 * intermediate_size + biases);
        // Weights are kept in two layouts, and saved by way of two 16-bit copies. Those that learn
        // have moments.
        (20 * inner + 12 * tables + 4 * (embeddings * hidden_size + rows)) as u64
    }

    pub(crate) fn draft_bytes(&self) -> u64 {
        let (inner, tables) = self.values();
        // A draft that reads states maps its tokens to the target's with an i64 each, and back with a flag.
        let maps = 9 * self.target.spec.vocab_size;
        let vocabulary = self.small().map_or(maps, |base| base.text.tokenizer.len());
        (2 * (inner + tables) + vocabulary) as u64
    }

    /// What a sample takes on disk for each token.
    pub(crate) fn token_bytes(&self) -> u64 {
        (4 + 2 * self.aux_hidden_layers().len() * self.target.spec.hidden_size
            + 8 * self.top_logprobs()) as u64
    }

    /// The folders that it reads.
    pub(crate) fn sources(&self) -> impl Iterator<Item = &Path> {
        self.base.iter().chain([&self.target]).map(|model| model.folder.as_path())
    }

    /// By flag, what the samples depend on.
    pub(crate) fn identity(&self) -> Result<Map<String, Value>> {
        let weights = |model| Origin::of(model).map(|origin| origin.to_json()["weights"].take());
        let base = self.base.as_ref().map(weights).transpose()?;
        let flags = [
            ("--draft", json!([base, self.aux_hidden_layers()])),
            ("--kind", json!(self.is_block().then_some("dspark"))),
            ("--model", weights(&self.target)?),
        ];
        Ok(flags.into_iter().map(|(flag, value)| (flag.into(), value)).collect())
    }

    /// Writes the draft as it is before training, unless the folder has one.
    pub fn begin(&self, folder: &Folder) -> Result<()> {
        if folder.has_draft() {
            return Ok(());
        }
        if folder.count(Set::Training).min(folder.count(Set::HeldOut)) == 0 {
            return Err(Error::NoAnswers);
        }
        let (mut config, weights) = match &self.base {
            Some(base) => (base.settings.clone(), self.student(base)?.0.stored()?),
            None => blank::make(self.kind, &self.target, folder, self.vocab)?,
        };
        if let Some(fields) = config.as_object_mut() {
            fields.shift_remove("quantization_config");
            let dtypes = fields
                .iter_mut()
                .filter(|(name, _)| ["dtype", "torch_dtype"].contains(&name.as_str()));
            dtypes.for_each(|(_, dtype)| *dtype = "bfloat16".into());
            let mut origin = Origin::of(&self.target)?.to_json();
            origin[COPIES_EMBEDDINGS] = self.copies_embeddings().into();
            fields.insert(ORIGIN_KEY.into(), origin);
        }
        folder.begin(&config, &weights, self.small().map(|base| base.folder.as_path()))
    }

    pub(crate) fn student(&self, draft: &Checkpoint) -> Result<(Parts, Box<dyn Student>)> {
        let draft = &draft.clone().paired_with(&self.target)?;
        let mut parts = Parts::new(draft, self.base.is_some());
        let longest = self.longest();
        let target = &self.target;
        let aux_layers = &self.aux_hidden_layers();
        let student: Box<dyn Student> =
            match draft.spec.speculator.as_ref().map(|shape| (shape, shape.kind)) {
                Some((shape, SpeculatorKind::Eagle(spec))) => Box::new(EagleDraft::read(
                    &mut parts, draft, shape, spec, target, aux_layers, longest,
                )?),
                Some((_, SpeculatorKind::Block(spec))) => Box::new(BlockDraft::read(
                    &mut parts, draft, spec, target, aux_layers, longest,
                )?),
                Some((_, SpeculatorKind::Mtp(_))) => {
                    unreachable!("no folder opens as an MTP draft")
                }
                None => Box::new(Small::read(&mut parts, &draft.spec, longest)?),
            };
        Ok((parts, student))
    }

    /// Opens the folder of a run that began at `start`. `job` holds, by flag, what a resumed run has to have
    /// in common with this one, apart from its models.
    pub fn open_folder(
        &self,
        path: &Path,
        opening: Opening,
        mut job: Map<String, Value>,
        start: Instant,
    ) -> Result<Folder> {
        Folder::check(path, opening)?;
        let real = |path: &Path| path.canonicalize().ok();
        if self.sources().any(|source| real(source).is_some_and(|it| Some(it) == real(path))) {
            return Err(Error::Source(path.into()));
        }
        job.extend(self.identity()?);
        Folder::open(path, opening, job, self.draft_bytes(), self.token_bytes(), start)
    }
}
