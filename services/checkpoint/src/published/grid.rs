//! A tensor as a table of small numbers, however it is packed and turned.

use std::ops::Range;

use tandem_kernels::quant::{Number, WHOLE_ROW};

use crate::ModelError;
use crate::config::Flaw;
use crate::files::{Bytes, Entry};

/// How numbers share the elements of a tensor, the first in the lowest bits.
#[derive(Clone, Copy)]
pub enum Packing {
    None,
    /// So many bits each, along the last dimension.
    Along(usize),
    /// So many bits each, along the first dimension, in 32-bit words.
    Down(usize),
    /// AWQ's: four bits each along the last, the even ones of a word before the odd.
    Interleaved,
}

pub struct Grid<'a> {
    pub entry: &'a Entry,
    packing: Packing,
    /// Whether outputs are the last dimension.
    is_transposed: bool,
    /// The logarithm of the outputs that share a number.
    sharing: u32,
    bits: usize,
    row_bytes: usize,
    addend: u32,
}

fn element_bits(kind: &str) -> usize {
    match kind {
        "I32" | "F32" => 32,
        "F16" | "BF16" => 16,
        _ => 8,
    }
}

/// The power of two that divides `len` into `count` spans.
fn span(len: usize, count: usize) -> Option<usize> {
    let span = if count == 1 { WHOLE_ROW } else { len.div_ceil(count.max(1)).next_power_of_two() };
    (len.div_ceil(span) == count).then_some(span)
}

impl<'a> Grid<'a> {
    /// A tensor with `counts[1]` numbers for each of `counts[0]` outputs.
    pub fn new(
        (name, entry): &(String, &'a Entry),
        packing: Packing,
        is_transposed: bool,
        counts: [usize; 2],
    ) -> Result<Self, Flaw> {
        let element = element_bits(&entry.kind);
        let [rows, columns] = if is_transposed { [counts[1], counts[0]] } else { counts };
        let (bits, shape) = match packing {
            Packing::None => (element, [rows, columns]),
            Packing::Along(bits) => (bits, [rows, columns.div_ceil(element / bits)]),
            Packing::Interleaved => (4, [rows, columns.div_ceil(8)]),
            Packing::Down(bits) => (bits, [rows.div_ceil(element / bits), columns]),
        };
        // A single row or column may lack its other dimension.
        let long = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|len| *len != 1));
        if long(&entry.shape) != long(&shape) {
            return Err(Flaw::Inconsistent(format!(
                "{name} is {:?}, but its config makes it {shape:?}",
                entry.shape
            )));
        }
        Ok(Self {
            entry,
            packing,
            is_transposed,
            sharing: 0,
            bits,
            row_bytes: shape[1] * element / 8,
            addend: 0,
        })
    }

    /// A tensor with a number for each rectangle of a weight. Also returns the inputs in one.
    pub fn of_factors(
        named: &(String, &'a Entry),
        is_transposed: bool,
        [outputs, inputs]: [usize; 2],
    ) -> Result<(Self, usize), Flaw> {
        let counts = match named.1.shape[..] {
            [] => [1, 1],
            [count] => [count, 1],
            [across, down] if is_transposed => [down, across],
            [down, across] => [down, across],
            _ => [0, 0],
        };
        let spans = span(outputs, counts[0]).zip(span(inputs, counts[1]));
        let (down, across) = spans.ok_or_else(|| {
            Flaw::Unsupported(format!("the shape {:?} for {}", named.1.shape, named.0))
        })?;
        Ok((
            Self {
                sharing: down.ilog2(),
                ..Self::new(named, Packing::None, is_transposed, counts)?
            },
            across,
        ))
    }

    /// Adds to each number, within its bits.
    pub fn plus(self, addend: u8) -> Self {
        Self { addend: addend.into(), ..self }
    }

    /// Adds `middle` if the numbers have signs.
    pub fn counting_from(self, middle: u8) -> Self {
        if self.entry.kind == "I8" { self.plus(middle) } else { self }
    }

    /// The type of its numbers, if they are floats that a factor can be.
    pub fn float(&self) -> Option<Number> {
        let known = [
            ("F32", Number::F32),
            ("F16", Number::F16),
            ("BF16", Number::Bf16),
            ("F8_E4M3", Number::E4m3),
        ];
        known.into_iter().find(|(kind, _)| self.entry.kind == *kind).map(|(_, number)| number)
    }

    /// The tensor's bytes, of which only those of some outputs will be read.
    pub fn map_for(&self, outputs: Range<usize>) -> Result<Bytes, ModelError> {
        let is_row_by_row =
            !self.is_transposed && self.sharing == 0 && !matches!(self.packing, Packing::Down(_));
        if is_row_by_row { self.entry.map_for(outputs) } else { self.entry.map() }
    }

    /// The bits of an output's number `index`. `bytes` are the tensor's.
    #[inline]
    pub fn get(&self, bytes: &[u8], output: usize, index: usize) -> u32 {
        let (row, column) = if self.is_transposed {
            (index, output >> self.sharing)
        } else {
            (output >> self.sharing, index)
        };
        let (row, bit) = match self.packing {
            Packing::None | Packing::Along(_) => (row, column * self.bits),
            Packing::Interleaved => (row, column / 8 * 32 + column % 2 * 16 + column % 8 / 2 * 4),
            Packing::Down(bits) => (row * bits / 32, column * 32 + row * bits % 32),
        };
        let bytes = &bytes[row * self.row_bytes + bit / 8..];
        if self.bits > 8 {
            return bytes[..self.bits / 8]
                .iter()
                .rev()
                .fold(0, |all, byte| all << 8 | u32::from(*byte));
        }
        (u32::from(bytes[0] >> (bit % 8)) + self.addend) & ((1 << self.bits) - 1)
    }
}
