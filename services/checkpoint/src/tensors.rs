//! A checkpoint's tensors as weights: the format that each will have, and its rows in that format.

use std::sync::OnceLock;

use memmap2::Mmap;
use tandem_kernels::cpu::{Cpu, Isa, own_scheme};
use tandem_kernels::quant::Code;
use tandem_kernels::{Dtype, Format, HostMatrix};

use crate::ModelError;
use crate::config::Flaw;
use crate::files::{Entries, Entry};
use crate::gguf::{Blocks, unpermute};
use crate::published::{Method, Recipe};

/// A precision that weights are brought to while they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantize {
    /// Eight bits for each weight, and a scale for each 32.
    Int8,
    /// Four bits for each weight, or six in the output layer, and a scale for each 32.
    Int4,
}

/// A tensor that the config calls for.
pub struct Wanted {
    /// As transformers names it.
    pub name: String,
    /// Outputs, then inputs.
    pub shape: Vec<usize>,
    /// Whether logits are made with it.
    pub gives_logits: bool,
    /// The leading rows that are kept, if not all.
    pub kept: Option<usize>,
}

impl Wanted {
    /// Those that are loaded.
    pub fn rows(&self) -> usize {
        self.kept.unwrap_or(self.shape.iter().product::<usize>() / self.inputs())
    }

    /// Values in a row.
    pub fn inputs(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }
}

/// What a file format needs known beside its tensors.
#[derive(Clone)]
pub enum Dialect {
    Safetensors(Method),
    /// With the size of a head, if queries and keys have each rotated pair side by side.
    Gguf(Option<usize>),
}

/// How a weight is stored.
enum Storage<'a> {
    Plain(&'a Entry, Dtype),
    Blocks(&'a Entry, Blocks),
    Published(Box<Recipe<'a>>),
}

impl Storage<'_> {
    fn format(&self) -> Format {
        match self {
            Self::Plain(_, dtype) => Format::Plain(*dtype),
            Self::Blocks(_, blocks) => Format::Quantized(blocks.scheme()),
            Self::Published(recipe) => Format::Quantized(recipe.scheme),
        }
    }
}

/// A weight in the host's memory.
pub struct Loaded {
    format: Format,
    inputs: usize,
    rows: usize,
    bytes: Bytes,
    order: Option<Vec<u32>>,
}

enum Bytes {
    Mapped(Mmap),
    Made(Vec<u8>),
}

impl Loaded {
    /// Its rows, as a backend packs them.
    pub fn host(&self) -> HostMatrix<'_> {
        let bytes = match &self.bytes {
            Bytes::Mapped(map) => &map[..],
            Bytes::Made(bytes) => bytes,
        };
        let bytes = &bytes[..self.rows * self.format.row_bytes(self.inputs)];
        HostMatrix { format: self.format, inputs: self.inputs, bytes, order: self.order.as_deref() }
    }
}

/// Threads that convert weights, started when the first needs them.
#[derive(Default)]
pub struct Converter {
    cpu: OnceLock<Cpu>,
    /// Whether the weights that it quantizes are rotated.
    pub rotates: bool,
}

impl Converter {
    fn cpu(&self) -> Result<&Cpu, ModelError> {
        match self.cpu.get() {
            Some(cpu) => Ok(cpu),
            None => Ok(Cpu::new(Cpu::available_threads(), Isa::best())
                .map(|cpu| self.cpu.get_or_init(|| cpu))?),
        }
    }
}

/// What the headers of the files list.
#[derive(Clone)]
pub struct Tensors {
    pub model: String,
    pub entries: Entries,
    pub dialect: Dialect,
    pub quantize: Option<Quantize>,
}

impl Tensors {
    /// Whether a module has weights, in any form.
    pub fn has(&self, module: &str) -> bool {
        ["weight", "weight_packed", "qweight"]
            .iter()
            .any(|leaf| self.entries.contains_key(&format!("{module}.{leaf}")))
    }

    fn storage(&self, wanted: &Wanted) -> Result<Storage<'_>, ModelError> {
        let Wanted { name, shape, .. } = wanted;
        let blame = |flaw: Flaw| flaw.of(&self.model);
        if let (Dialect::Safetensors(method), &[outputs, inputs]) = (&self.dialect, &shape[..])
            && let Some(recipe) = method
                .recipe(&self.entries, name.trim_end_matches(".weight"), [outputs, inputs])
                .map_err(blame)?
        {
            return Ok(Storage::Published(Box::new(recipe)));
        }
        let entry = self
            .entries
            .get(name)
            .ok_or_else(|| blame(Flaw::Inconsistent(format!("it has no tensor {name}"))))?;
        let storage = match (&*entry.kind, Blocks::named(&entry.kind)) {
            ("BF16", _) => Storage::Plain(entry, Dtype::Bf16),
            ("F16", _) => Storage::Plain(entry, Dtype::F16),
            ("F32", _) => Storage::Plain(entry, Dtype::F32),
            (_, Some(blocks)) if shape.len() == 2 => Storage::Blocks(entry, blocks),
            (kind, _) => return Err(blame(Flaw::Unsupported(format!("{kind} for {name}")))),
        };
        let what = || format!("{name} is {:?}, but its config makes it {shape:?}", entry.shape);
        if entry.shape == *shape { Ok(storage) } else { Err(blame(Flaw::Inconsistent(what()))) }
    }

    /// The codes that a weight is to be given, unless it is as small already.
    fn target_code(&self, wanted: &Wanted, stored: Format) -> Option<Code> {
        let code = match self.quantize.filter(|_| wanted.shape.len() == 2)? {
            Quantize::Int8 => Code::U8,
            Quantize::Int4 if wanted.gives_logits => Code::U6,
            Quantize::Int4 => Code::U4,
        };
        (!matches!(stored, Format::Quantized(scheme) if scheme.code.bits() <= code.bits()))
            .then_some(code)
    }

    /// The format that a weight will have, but for any rotation.
    pub fn format(&self, wanted: &Wanted) -> Result<Format, ModelError> {
        let stored = self.storage(wanted)?.format();
        Ok(self
            .target_code(wanted, stored)
            .map_or(stored, |code| Format::Quantized(own_scheme(code, false))))
    }

    /// The order of a weight's inputs, if it has one of its own.
    pub fn order(&self, wanted: &Wanted) -> Result<Option<Vec<u32>>, ModelError> {
        match self.storage(wanted)? {
            Storage::Published(recipe) => recipe.order(&self.model),
            _ => Ok(None),
        }
    }

    /// The tensors that a weight accounts for.
    pub fn names(&self, wanted: &Wanted) -> Result<Vec<String>, ModelError> {
        Ok(match self.storage(wanted)? {
            Storage::Published(recipe) => recipe.names,
            _ => vec![wanted.name.clone()],
        })
    }

    /// Reads one weight, so that a checkpoint is never resident twice.
    pub fn load(&self, wanted: &Wanted, converter: &Converter) -> Result<Loaded, ModelError> {
        let storage = self.storage(wanted)?;
        let inputs = wanted.inputs();
        let format = storage.format();
        let order = self.order(wanted)?;
        let bytes = match storage {
            Storage::Plain(entry, _) => Bytes::Mapped(entry.map()?),
            Storage::Blocks(entry, blocks) => {
                Bytes::Made(blocks.rows(converter.cpu()?, &entry.map()?, inputs))
            }
            Storage::Published(recipe) => {
                Bytes::Made(recipe.rows(converter.cpu()?, order.as_deref())?)
            }
        };
        let mut loaded = Loaded { format, inputs, rows: wanted.rows(), bytes, order };
        if let Dialect::Gguf(Some(dim)) = self.dialect
            && [".q_proj.", ".k_proj."].iter().any(|module| wanted.name.contains(module))
        {
            loaded.bytes = Bytes::Made(unpermute(loaded.host().bytes, wanted.shape[0], dim));
        }
        if let Some(code) = self.target_code(wanted, format) {
            // With fewer bits, rotation loses more on a block's largest weights than it gains on inputs.
            let scheme = own_scheme(code, converter.rotates && code == Code::U8);
            loaded.bytes = Bytes::Made(converter.cpu()?.quantize(loaded.host(), scheme));
            loaded.format = Format::Quantized(scheme);
        }
        Ok(loaded)
    }
}
