//! Quantized safetensors checkpoints: FP8, NVFP4, MXFP4, compressed-tensors, AWQ and GPTQ.
//!
//! A module's own tensors say how it is stored, since checkpoints mix schemes. The config is read
//! for what they cannot say, and for what has to be refused.

mod exclusions;
mod grid;
mod method;

use std::ops::Range;

use tandem_kernels::cpu::Cpu;
use tandem_kernels::quant::{BLOCK, Code, Number, Part, Scheme, WHOLE_ROW};

pub use self::exclusions::Exclusions;
use self::grid::{Grid, Packing};
pub use self::method::{Method, method_name};
use crate::ModelError;
use crate::config::Flaw;
use crate::files::{Entries, Entry};
use crate::source::damaged;

/// A module's tensors that do not bear on its weights. Inputs are quantized by our own rule or not at all.
const UNUSED: [&str; 5] =
    ["weight_shape", "input_scale", "input_zero_point", "input_global_scale", "output_scale"];

/// Rows and inputs that are converted together, so that a transposed tensor is read from a cache.
const SQUARE: usize = 64;

/// How one module's tensors become rows.
pub struct Recipe<'a> {
    pub scheme: Scheme,
    /// The tensors that it accounts for.
    pub names: Vec<String>,
    codes: Grid<'a>,
    factors: Vec<(Part, Grid<'a>)>,
    /// The group of each input.
    groups: Option<&'a Entry>,
}

/// Finds one module's tensors.
struct Module<'a, 'b> {
    entries: &'a Entries,
    name: &'b str,
    shape: [usize; 2],
    used: Vec<String>,
}

impl<'a> Module<'a, '_> {
    fn find(&mut self, leaves: &[&str]) -> Option<(String, &'a Entry)> {
        let named = |leaf| {
            Some(format!("{}.{leaf}", self.name))
                .and_then(|name| Some((name.clone(), self.entries.get(&name)?)))
        };
        leaves.iter().find_map(named).inspect(|(name, _)| self.used.push(name.clone()))
    }

    fn require(&mut self, leaves: &[&str]) -> Result<(String, &'a Entry), Flaw> {
        self.find(leaves).ok_or_else(|| {
            Flaw::Inconsistent(format!("it has no tensor {}.{}", self.name, leaves[0]))
        })
    }
}

impl Method {
    /// The recipe for a module, unless its weights are not quantized.
    pub fn recipe<'a>(
        &self,
        entries: &'a Entries,
        name: &str,
        shape: [usize; 2],
    ) -> Result<Option<Recipe<'a>>, Flaw> {
        let mut module = Module { entries, name, shape, used: Vec::new() };
        let Some(weight) = module.find(&["qweight", "weight_packed", "weight"]) else {
            return Ok(None);
        };
        let has_scale = ["weight_scale", "weight_scale_inv"]
            .iter()
            .any(|leaf| entries.contains_key(&format!("{name}.{leaf}")));
        let whole = |bits| if bits == 4 { Code::U4 } else { Code::U8 };
        let leaf = &weight.0[name.len() + 1..];
        let (code, packing, transposed) = match (leaf, &*weight.1.kind, *self) {
            ("weight", "BF16" | "F16" | "F32", _) => return Ok(None),
            ("weight", "F8_E4M3", _) if has_scale => (Code::E4m3, Packing::None, false),
            ("weight", "I8", _) if has_scale => (Code::U8, Packing::None, false),
            ("weight" | "weight_packed", "U8", _) if has_scale => {
                (Code::E2m1, Packing::Along(4), false)
            }
            ("weight_packed", "I32", _) => {
                let bits = if weight.1.shape.last() == Some(&shape[1].div_ceil(4)) { 8 } else { 4 };
                (whole(bits), Packing::Along(bits), false)
            }
            ("qweight", "I32", Self::Awq) => (Code::U4, Packing::Interleaved, true),
            ("qweight", "I32", Self::Gptq { bits, .. }) => (whole(bits), Packing::Down(bits), true),
            (_, kind, _) => return Err(Flaw::Unsupported(format!("{kind} for {}", weight.0))),
        };
        let codes = Grid::new(&weight, packing, transposed, shape)?.counting_from(code.middle());
        let (scheme, factors) = self.factors(&mut module, code, transposed)?;
        let groups = module.find(&["weight_g_idx", "g_idx"]);
        if let Some((name, entry)) = groups.as_ref().filter(|(_, entry)| {
            entry.kind != "I32" || entry.shape != [shape[1]] || code != whole(code.bits())
        }) {
            return Err(Flaw::Unsupported(format!("{} {:?} for {name}", entry.kind, entry.shape)));
        }
        UNUSED.into_iter().for_each(|leaf| drop(module.find(&[leaf])));
        Ok(Some(Recipe {
            scheme,
            names: module.used,
            codes,
            factors,
            groups: groups.map(|(_, entry)| entry),
        }))
    }

    fn factors<'a>(
        &self,
        module: &mut Module<'a, '_>,
        code: Code,
        transposed: bool,
    ) -> Result<(Scheme, Vec<(Part, Grid<'a>)>), Flaw> {
        let [outputs, inputs] = module.shape;
        let scale = module.require(if transposed {
            &["scales"]
        } else {
            &["weight_scale", "weight_scale_inv"]
        })?;
        let (grid, span) = Grid::of_factors(&scale, transposed, module.shape)?;
        if code == Code::E2m1 && ["U8", "F8_E8M0"].contains(&&*scale.1.kind) {
            let grid = Grid::new(&scale, Packing::None, false, [outputs, inputs.div_ceil(BLOCK)])?;
            return Ok((Scheme::MXFP4, vec![(Part::Scale, grid)]));
        }
        let is_fit = match code {
            Code::E2m1 => span == 16 || inputs <= 16,
            _ => span >= 32,
        };
        let number = grid.float().filter(|_| is_fit);
        let number = number.ok_or_else(|| {
            Flaw::Unsupported(format!("{} {:?} for {}", scale.1.kind, scale.1.shape, scale.0))
        })?;
        let mut scheme = Scheme::new(code, number, if code == Code::E2m1 { 16 } else { span });
        let mut factors = vec![(Part::Scale, grid)];
        if code == Code::E2m1 {
            // The two makers of NVFP4 store reciprocals of each other's.
            let global = module.require(&["weight_global_scale", "weight_scale_2"])?;
            let (grid, span) = Grid::of_factors(&global, false, module.shape)?;
            let part = if global.0.ends_with("_2") { Part::Multiplier } else { Part::Divisor };
            let number = grid.float().filter(|_| span == WHOLE_ROW);
            scheme = scheme.with(
                part,
                number.ok_or_else(|| {
                    Flaw::Unsupported(format!("{} for {}", global.1.kind, global.0))
                })?,
                span,
            );
            factors.push((part, grid));
        } else if code != Code::E4m3 {
            let zero = if transposed {
                Some(module.require(&["qzeros"])?)
            } else {
                module.find(&["weight_zero_point"])
            };
            let Some(zero) = zero else { return Ok((scheme, factors)) };
            let shape = [outputs, inputs.div_ceil(span)];
            let grid = match (*self, &*zero.1.kind) {
                (Self::Awq, "I32") => Grid::new(&zero, Packing::Interleaved, true, shape)?,
                (Self::Gptq { bits, is_first_version }, "I32") => {
                    Grid::new(&zero, Packing::Along(bits), true, shape)?
                        .plus(is_first_version.into())
                }
                (_, "I32") => Grid::new(&zero, Packing::Down(code.bits()), false, shape)?,
                (_, "I8") if zero.1.shape == scale.1.shape => {
                    Grid::of_factors(&zero, false, module.shape)?.0.counting_from(code.middle())
                }
                (_, kind) => {
                    return Err(Flaw::Unsupported(format!(
                        "{kind} {:?} for {}",
                        zero.1.shape, zero.0
                    )));
                }
            };
            scheme = scheme.with(Part::Zero, Number::U8, span);
            factors.push((Part::Zero, grid));
        }
        Ok((scheme, factors))
    }
}

impl Recipe<'_> {
    /// The inputs, sorted so that each group's are neighbours, unless they are already.
    pub fn order(&self, model: &str) -> Result<Option<Vec<u32>>, ModelError> {
        let Some(entry) = self.groups else { return Ok(None) };
        let groups =
            Vec::from_iter(entry.map()?.as_chunks().0.iter().copied().map(i32::from_le_bytes));
        let span = self.scheme.factor(Part::Scale).map_or(WHOLE_ROW, |scale| scale.span);
        let mut order = Vec::from_iter(0..groups.len() as u32);
        order.sort_by_key(|input| groups[*input as usize]);
        // compressed-tensors marks an order that it never set with −1.
        let is_even = order
            .iter()
            .enumerate()
            .all(|(at, input)| groups[*input as usize] == (at / span) as i32);
        if !is_even && groups.iter().any(|group| *group != -1) {
            return Err(Flaw::Unsupported(format!("groups of uneven sizes for {}", self.names[0]))
                .of(model));
        }
        Ok((!order.is_sorted()).then_some(order))
    }

    /// Some `outputs` in the recipe's scheme, with some of their `inputs`. Those start where a scale does.
    pub fn rows(
        &self,
        cpu: &Cpu,
        order: Option<&[u32]>,
        outputs: Range<usize>,
        inputs: Range<usize>,
    ) -> Result<Vec<u8>, ModelError> {
        let scheme = self.scheme;
        let map = |grid: &Grid<'_>| grid.map_for(outputs.clone());
        let codes = map(&self.codes)?;
        let factors =
            self.factors.iter().map(|(_, grid)| map(grid)).collect::<Result<Vec<_>, _>>()?;
        let count = inputs.len();
        let row_bytes = scheme.row_bytes(count);
        let mut all = vec![0; outputs.len() * row_bytes];
        cpu.for_chunks(&mut all, SQUARE * row_bytes, |chunk, rows| {
            let first_output = outputs.start + chunk * SQUARE;
            for first in (0..count).step_by(SQUARE) {
                for (output, row) in (first_output..).zip(rows.chunks_mut(row_bytes)) {
                    let square = &mut row[first..count.min(first + SQUARE)];
                    for (at, code) in (inputs.start + first..).zip(square) {
                        let input = order.map_or(at, |order| order[at] as usize);
                        *code = self.codes.get(&codes, output, input) as u8;
                    }
                }
            }
            for (output, row) in (first_output..).zip(rows.chunks_mut(row_bytes)) {
                let columns = scheme.split(row, count).1;
                for ((part, grid), bytes) in self.factors.iter().zip(&factors) {
                    let Some(factor) = scheme.factor(*part) else { continue };
                    let numbers = columns[*part as usize].chunks_mut(factor.number.bytes());
                    // Padding may have a factor that the checkpoint lacks.
                    let stored = inputs.start / factor.span..inputs.end.div_ceil(factor.span);
                    for (at, to) in stored.zip(numbers) {
                        to.copy_from_slice(&grid.get(bytes, output, at).to_le_bytes()[..to.len()]);
                    }
                }
            }
        });
        self.refuse_nan(&all, count).map(|()| all)
    }

    /// Refuses a NaN of eight bits, which the scheme would read as a number.
    fn refuse_nan(&self, rows: &[u8], inputs: usize) -> Result<(), ModelError> {
        let scheme = self.scheme;
        let start = inputs.next_multiple_of(BLOCK);
        let columns = scheme.columns(inputs).map(|column| start + column.start..start + column.end);
        let factors =
            self.factors.iter().map(|(part, grid)| (grid, columns[*part as usize].clone()));
        for (grid, place) in factors.chain([(&self.codes, 0..inputs)]) {
            let is_scale = place.start > 0;
            let nan = match &*grid.entry.kind {
                "F8_E4M3" => 0x7f,
                _ if is_scale && scheme == Scheme::MXFP4 => 0xff,
                _ => continue,
            };
            let has_nan = |row: &[u8]| {
                row[place.clone()].iter().fold(false, |has, byte| has | (byte & nan == nan))
            };
            if rows.chunks(scheme.row_bytes(inputs)).any(has_nan) {
                return Err(damaged(&grid.entry.path, format!("{} has a NaN", self.names[0])));
            }
        }
        Ok(())
    }
}
