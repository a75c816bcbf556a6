//! A checkpoint's tensors as weights: the format that each will have, and its rows in that format.

use std::ops::Range;
use std::sync::OnceLock;

use tandem_kernels::cpu::{Cpu, Isa, own_scheme};
use tandem_kernels::quant::Code;
use tandem_kernels::{Dtype, Format, HostMatrix, Portion};

use crate::ModelError;
use crate::config::Flaw;
use crate::expert_tensors::ExpertNames;
use crate::files::{Bytes, Entries, Entry};
use crate::gguf::{Blocks, a_log, joined_rows, unpermute};
use crate::published::{Method, Recipe};
use crate::source::damaged;

/// A precision that weights are brought to while they load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantize {
    /// Eight bits for each weight, and a scale for each 32.
    Int8,
    /// Five bits for each weight, or six in the output layer, and a scale for each 32.
    Int5,
    /// Four bits for each weight, or six in the output layer, and a scale for each 32.
    Int4,
}

/// The uses of a tensor that bear on its precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Logits are made with it.
    Logits,
    /// It chooses or weighs experts, and is never quantized.
    Router,
    /// It is too sensitive to be quantized.
    Unquantized,
    /// Latent attention uses half of it transposed, which no scales of its rows allow. So it is never quantized.
    Absorbed,
    /// It belongs to an expert that only some rows use.
    Expert,
    /// Any other.
    Other,
}

impl Purpose {
    /// The precision that a tensor is brought to if it is stored quantized, unless it stays so.
    fn dequantized_to(self) -> Option<Dtype> {
        match self {
            Self::Router => Some(Dtype::F32),
            Self::Absorbed => Some(Dtype::Bf16),
            _ => None,
        }
    }
}

impl Quantize {
    /// The codes that a weight is to be given, unless it is as small already.
    pub(crate) fn code(self, wanted: &Wanted, stored: Format) -> Option<Code> {
        let code = match (self, wanted.purpose) {
            _ if wanted.shape.len() != 2 => return None,
            (_, Purpose::Router | Purpose::Unquantized | Purpose::Absorbed) => return None,
            (Self::Int8, _) => Code::U8,
            (Self::Int5 | Self::Int4, Purpose::Logits) => Code::U6,
            (Self::Int5, _) => Code::U5,
            (Self::Int4, _) => Code::U4,
        };
        let is_small =
            matches!(stored, Format::Quantized(scheme) if scheme.code.bits() <= code.bits());
        (!is_small).then_some(code)
    }
}

/// A tensor that the config calls for.
#[derive(Clone)]
pub struct Wanted {
    /// As transformers names it.
    pub name: String,
    /// Outputs, then inputs.
    pub shape: Vec<usize>,
    /// What it is for, where that bears on its precision.
    pub purpose: Purpose,
    /// Set if the tensor holds several projections. All other fields then count the outputs of this one.
    pub runs: Option<Runs>,
    /// The leading rows that are kept, if not all.
    pub kept: Option<usize>,
    /// The rows of a matrix that this rank loads, if not all that are kept.
    pub outputs: Option<Range<usize>>,
    /// The values of a vector that it loads, or the inputs of a leaf, if not all.
    pub columns: Option<Range<usize>>,
    /// Whether a lower rank loads the same.
    pub is_copy: bool,
}

/// Where one projection's outputs lie among those of a tensor: a run of `len` from `first` on, in each `period`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Runs {
    first: usize,
    len: usize,
    period: usize,
}

impl Runs {
    /// Those of projections that take turns, with so many outputs each.
    pub(crate) fn in_turn<const N: usize>(lens: [usize; N]) -> [Self; N] {
        let period = lens.iter().sum();
        std::array::from_fn(|own| Self { first: lens[..own].iter().sum(), len: lens[own], period })
    }

    /// The tensor's outputs that are these `outputs` of the projection.
    fn stored(self, outputs: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        (outputs.start / self.len..outputs.end.div_ceil(self.len)).map(move |run| {
            let start = outputs.start.max(run * self.len);
            let end = outputs.end.min((run + 1) * self.len);
            let first = run * self.period + self.first + start % self.len;
            first..first + end - start
        })
    }
}

impl Wanted {
    /// The rows of a matrix or the values of a vector that all ranks together load.
    pub(crate) fn whole_outputs(&self) -> usize {
        let all = self.runs.map_or(self.shape[0], |runs| self.shape[0] / runs.period * runs.len);
        self.kept.unwrap_or(all)
    }

    /// The rows that all ranks together load.
    pub fn whole_rows(&self) -> usize {
        if self.shape.len() == 1 { 1 } else { self.whole_outputs() }
    }

    /// Whether it is a whole tensor, or the first of the projections that one holds.
    pub(crate) fn is_first_of_tensor(&self) -> bool {
        self.runs.is_none_or(|runs| runs.first == 0)
    }

    fn stored_inputs(&self) -> usize {
        if let [_, .., inputs] = self.shape[..] { inputs } else { self.whole_outputs() }
    }

    /// The rows and the columns of each piece of the tensor that is loaded, in order.
    fn stored_pieces(&self) -> Vec<[Range<usize>; 2]> {
        let rows = self.row_range();
        let columns = self.column_range();
        match self.runs {
            None => vec![[rows, columns]],
            Some(runs) if self.shape.len() == 1 => {
                runs.stored(columns).map(|columns| [rows.clone(), columns]).collect()
            }
            Some(runs) => runs.stored(rows).map(|rows| [rows, columns.clone()]).collect(),
        }
    }

    /// The rows that are loaded.
    pub fn row_range(&self) -> Range<usize> {
        self.outputs.clone().unwrap_or(0..self.whole_rows())
    }

    /// The columns that are loaded.
    pub fn column_range(&self) -> Range<usize> {
        self.columns.clone().unwrap_or(0..self.stored_inputs())
    }

    /// How many rows are loaded.
    pub fn rows(&self) -> usize {
        self.row_range().len()
    }

    /// Values in a loaded row.
    pub fn inputs(&self) -> usize {
        self.column_range().len()
    }

    /// Whether it is a leaf in a tree of partial sums.
    pub fn is_leaf(&self) -> bool {
        self.shape.len() == 2 && self.columns.is_some()
    }

    /// How much of its tensor it is.
    pub fn portion(&self) -> Portion {
        match &self.outputs {
            _ if self.is_leaf() => Portion::Leaf,
            Some(outputs) => Portion::Outputs { first: outputs.start, of: self.whole_rows() },
            None => Portion::Whole,
        }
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

    fn order(&self, model: &str) -> Result<Option<Vec<u32>>, ModelError> {
        match self {
            Self::Published(recipe) => recipe.order(model),
            Self::Blocks(entry, _) => Ok(entry.order()),
            Self::Plain(..) => Ok(None),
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
    portion: Portion,
}

impl Loaded {
    /// Its rows, as a backend packs them.
    pub fn host(&self) -> HostMatrix<'_> {
        let Self { format, inputs, portion, .. } = *self;
        HostMatrix { format, inputs, bytes: &self.bytes, order: self.order.as_deref(), portion }
    }

    /// The values of one row, with the inputs in their own order.
    pub(crate) fn decode(&self, row: usize) -> Vec<f32> {
        let row = self.host().rows().nth(row).expect("the weight has that row");
        let stored = self.format.decode(row, self.inputs);
        let mut weights = stored.clone();
        for (input, weight) in self.order.iter().flatten().zip(stored) {
            weights[*input as usize] = weight;
        }
        weights
    }

    fn dequantized(&self, dtype: Dtype) -> Self {
        let values = (0..self.rows).flat_map(|row| self.decode(row));
        let bytes = Bytes::Made(dtype.encode(&Vec::from_iter(values)));
        Self { format: Format::Plain(dtype), bytes, order: None, ..*self }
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
    /// Starts its threads now. They keep the cores of the thread that starts them.
    pub fn start(&self) -> Result<(), ModelError> {
        self.cpu().map(drop)
    }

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
    pub expert_names: ExpertNames,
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
        let storage = match (entry.dtype(), Blocks::named(&entry.kind)) {
            (Some(dtype), _) => Storage::Plain(entry, dtype),
            (_, Some(blocks)) if shape.len() == 2 => Storage::Blocks(entry, blocks),
            _ => return Err(blame(Flaw::Unsupported(format!("{} for {name}", entry.kind)))),
        };
        let what = || format!("{name} is {:?}, but its config makes it {shape:?}", entry.shape);
        if entry.shape == *shape { Ok(storage) } else { Err(blame(Flaw::Inconsistent(what()))) }
    }

    /// The format that a weight has in the checkpoint.
    pub fn stored_format(&self, wanted: &Wanted) -> Result<Format, ModelError> {
        Ok(self.storage(wanted)?.format())
    }

    /// The size of a weight once it is loaded.
    pub fn loaded_bytes(&self, wanted: &Wanted) -> Result<u64, ModelError> {
        Ok((wanted.rows() * self.format(wanted, false)?.packed_bytes(wanted.inputs())) as u64)
    }

    /// The format that a weight will have. It `rotates` as a [`Converter`] does.
    pub fn format(&self, wanted: &Wanted, rotates: bool) -> Result<Format, ModelError> {
        let stored = self.stored_format(wanted)?;
        if let (Some(dtype), Format::Quantized(_)) = (wanted.purpose.dequantized_to(), stored) {
            return Ok(Format::Plain(dtype));
        }
        let code = self.quantize.and_then(|quantize| quantize.code(wanted, stored));
        // With four bits, rotation loses more on a block's largest weights than it gains on inputs.
        let own = |code| {
            Format::Quantized(own_scheme(code, rotates && matches!(code, Code::U8 | Code::U5)))
        };
        Ok(code.map_or(stored, own))
    }

    /// The order that a weight's inputs will have, if it is one of its own.
    pub fn order(&self, wanted: &Wanted) -> Result<Option<Vec<u32>>, ModelError> {
        if wanted.purpose.dequantized_to().is_some() {
            return Ok(None);
        }
        self.storage(wanted)?.order(&self.model)
    }

    /// The tensors that a weight accounts for.
    pub fn names(&self, wanted: &Wanted) -> Result<Vec<String>, ModelError> {
        Ok(match self.storage(wanted)? {
            Storage::Published(recipe) => recipe.names,
            _ => vec![wanted.name.clone()],
        })
    }

    /// Reads one weight, so that a checkpoint is never resident twice, and of that only the rank's part.
    pub fn load(&self, wanted: &Wanted, converter: &Converter) -> Result<Loaded, ModelError> {
        let storage = self.storage(wanted)?;
        let inputs = wanted.inputs();
        let format = storage.format();
        let order = storage.order(&self.model)?;
        let read = |[rows, columns]: [Range<usize>; 2]| match &storage {
            Storage::Plain(Entry { halves: Some(halves), .. }, dtype) => {
                joined_rows(converter.cpu()?, halves, rows, *dtype)
            }
            Storage::Plain(entry, _) => entry.map_part(rows, columns),
            Storage::Blocks(entry, blocks) => {
                let stored = entry.map_part(rows, columns)?;
                if blocks.has_nan(&stored) {
                    return Err(damaged(&entry.path, format!("{} has a NaN", wanted.name)));
                }
                Ok(Bytes::Made(blocks.rows(converter.cpu()?, &stored, inputs)))
            }
            Storage::Published(recipe) => {
                Ok(Bytes::Made(recipe.rows(converter.cpu()?, order.as_deref(), rows, columns)?))
            }
        };
        let bytes =
            Bytes::join(wanted.stored_pieces().into_iter().map(read).collect::<Result<_, _>>()?);
        let portion = wanted.portion();
        let mut loaded = Loaded { format, inputs, rows: wanted.rows(), bytes, order, portion };
        if let Dialect::Gguf(Some(dim)) = self.dialect
            && [".q_proj.", ".k_proj."].iter().any(|module| wanted.name.contains(module))
        {
            let outputs = if wanted.shape.len() == 1 { inputs } else { loaded.rows };
            loaded.bytes = Bytes::Made(unpermute(&loaded.bytes, outputs, dim));
        }
        if matches!(self.dialect, Dialect::Gguf(_)) && wanted.name.ends_with(".A_log") {
            let what = || format!("the ssm_a that stands for {} is not negative", wanted.name);
            let logs = a_log(format, &loaded.bytes, inputs)
                .ok_or_else(|| Flaw::Inconsistent(what()).of(&self.model))?;
            loaded.bytes = Bytes::Made(logs);
            loaded.format = Format::Plain(Dtype::F32);
        }
        match self.format(wanted, converter.rotates)? {
            same if same == format => {}
            Format::Plain(dtype) => loaded = loaded.dequantized(dtype),
            Format::Quantized(scheme) => {
                loaded.bytes = Bytes::Made(converter.cpu()?.quantize(loaded.host(), scheme));
                loaded.format = Format::Quantized(scheme);
            }
        }
        Ok(loaded)
    }
}
