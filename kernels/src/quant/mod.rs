//! Quantized weights in one form, which every published format is reduced to without loss.
//!
//! A row holds one byte for the code of each input, padded to whole blocks, and then each of its
//! scheme's factors in turn. A weight is `(value of its code − shift) × scale − minimum`. Backends
//! pack the codes to their true size.

mod activations;
mod code;

pub use self::activations::BLOCK;
pub use self::activations::{quantize_head, quantize_inputs, rotate, unrotate};
pub use self::code::{Code, Number};
use std::ops::Range;

/// The span of a factor that a row has only one of.
pub const WHOLE_ROW: usize = 1 << 30;

/// A number that a row has for every `span` inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Factor {
    /// How it is stored.
    pub number: Number,
    /// A power of two: at least 16 for [`Part::Scale`], and otherwise at least a block.
    pub span: usize,
}

/// What a factor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Every scheme has it.
    Scale,
    /// Multiplies the scale.
    Multiplier,
    /// Divides it.
    Divisor,
    /// The code that means zero, in place of the middle one.
    Zero,
    /// Is subtracted, and codes then count from their lowest.
    Minimum,
    /// Multiplies the minimum.
    MinimumMultiplier,
}

impl Part {
    /// In the order in which a row has them.
    pub const ALL: [Self; 6] = [
        Self::Scale,
        Self::Multiplier,
        Self::Divisor,
        Self::Zero,
        Self::Minimum,
        Self::MinimumMultiplier,
    ];
}

/// How a weight is quantized.
#[derive(Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Scheme {
    /// What its bits mean.
    pub code: Code,
    factors: [Option<Factor>; 6],
    /// Whether each block was [`rotate`]d first, so that its inputs have to be as well. They
    /// then have a third of a bit to spare, and are quantized in pairs: two products with whole bytes
    /// add up within 16 bits, which AVX2 needs for its quickest sum.
    pub is_rotated: bool,
}

impl std::fmt::Debug for Scheme {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?}", if self.is_rotated { "rotated " } else { "" }, self.code)?;
        self.parts().try_for_each(|(part, Factor { number, span })| {
            write!(f, ", {part:?} {number:?}/{span}")
        })
    }
}

/// What turns the codes at some place into weights.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The step between two codes.
    pub scale: f32,
    shift: f32,
    minimum: f32,
}

impl Terms {
    /// From each factor that the scheme has.
    fn new(
        code: Code,
        [scale, multiplier, divisor, zero, minimum, of_minimum]: [Option<f32>; 6],
    ) -> Self {
        let scale = scale.unwrap_or(1.0) * multiplier.unwrap_or(1.0);
        Self {
            scale: divisor.map_or(scale, |divisor| scale / divisor),
            shift: zero
                .or(minimum.map(|_| 0.0))
                .map_or(0.0, |zero| zero - f32::from(code.middle())),
            minimum: minimum.unwrap_or(0.0) * of_minimum.unwrap_or(1.0),
        }
    }

    /// The weight of a code that has this value.
    #[inline(always)]
    pub fn weight(self, value: f32) -> f32 {
        (value - self.shift) * self.scale - self.minimum
    }
}

impl Scheme {
    /// The OCP microscaling format of four bits.
    pub const MXFP4: Self = Self::new(Code::E2m1, Number::E8m0, BLOCK);

    /// With only a scale.
    pub const fn new(code: Code, number: Number, span: usize) -> Self {
        Self { code, factors: [None; 6], is_rotated: false }.with(Part::Scale, number, span)
    }

    /// With one more factor.
    pub const fn with(mut self, part: Part, number: Number, span: usize) -> Self {
        assert!(
            span.is_power_of_two() && span >= if matches!(part, Part::Scale) { 16 } else { BLOCK }
        );
        self.factors[part as usize] = Some(Factor { number, span });
        self
    }

    /// The factor for `part`, if there is one.
    #[inline(always)]
    pub fn factor(&self, part: Part) -> Option<Factor> {
        self.factors[part as usize]
    }

    /// The factors that it has.
    pub fn parts(&self) -> impl Iterator<Item = (Part, Factor)> + use<> {
        Part::ALL.into_iter().zip(self.factors).filter_map(|(part, factor)| Some((part, factor?)))
    }

    /// Inputs whose products are summed as integers before a scale is applied.
    pub fn run(&self) -> usize {
        // A whole block of E2M1 products would not fit in the 16 bits that AVX2 sums them in.
        if self.code == Code::E2m1 {
            return BLOCK / 2;
        }
        self.factor(Part::Scale).map_or(BLOCK, |scale| scale.span.min(BLOCK))
    }

    /// Whether the middle code may mean something other than zero.
    pub fn has_offset(&self) -> bool {
        self.factor(Part::Zero).or(self.factor(Part::Minimum)).is_some()
    }

    /// Where each part's numbers lie among the factors of a row of so many inputs.
    pub fn columns(&self, inputs: usize) -> [Range<usize>; 6] {
        let inputs = inputs.next_multiple_of(BLOCK);
        let mut end = 0;
        self.factors.map(|factor| {
            let start = end;
            end += factor.map_or(0, |factor| inputs.div_ceil(factor.span) * factor.number.bytes());
            start..end
        })
    }

    /// Bytes in a row's factors.
    pub fn factor_bytes(&self, inputs: usize) -> usize {
        self.columns(inputs)[5].end
    }

    /// Bytes in a row.
    pub fn row_bytes(&self, inputs: usize) -> usize {
        inputs.next_multiple_of(BLOCK) + self.factor_bytes(inputs)
    }

    /// Bytes in a row once its codes are packed.
    pub fn packed_bytes(&self, inputs: usize) -> usize {
        inputs.next_multiple_of(BLOCK) * self.code.bits() / 8 + self.factor_bytes(inputs)
    }

    /// A row's codes, and its numbers for each part.
    pub fn split<'a>(&self, row: &'a mut [u8], inputs: usize) -> (&'a mut [u8], [&'a mut [u8]; 6]) {
        let (codes, mut rest) = row.split_at_mut(inputs.next_multiple_of(BLOCK));
        (
            codes,
            self.columns(inputs)
                .map(|column| rest.split_off_mut(..column.len()).expect("the row is whole")),
        )
    }

    /// Each [`run`](Self::run) of a row's codes, with its terms.
    pub fn runs<'a>(
        &self,
        row: &'a [u8],
        inputs: usize,
    ) -> impl Iterator<Item = (&'a [u8], Terms)> + use<'a> {
        let (codes, factors) = row.split_at(inputs.next_multiple_of(BLOCK));
        let scheme = *self;
        let columns = self.columns(inputs);
        let run = self.run();
        codes.chunks(run).enumerate().map(move |(index, codes)| {
            let read = |part: Part| {
                let Factor { number, span } = scheme.factor(part)?;
                Some(number.read(
                    &factors[columns[part as usize].start + index * run / span * number.bytes()..],
                ))
            };
            (codes, Terms::new(scheme.code, Part::ALL.map(read)))
        })
    }

    /// The weights of a row.
    pub fn decode(&self, row: &[u8], inputs: usize) -> Vec<f32> {
        let mut weights = Vec::with_capacity(inputs.next_multiple_of(BLOCK));
        for (codes, terms) in self.runs(row, inputs) {
            weights.extend(codes.iter().map(|code| terms.weight(self.code.value(*code))));
        }
        weights.as_chunks_mut().0.iter_mut().filter(|_| self.is_rotated).for_each(unrotate);
        weights.truncate(inputs);
        weights
    }

    /// Where each number of a row's factors starts, and its size.
    pub(crate) fn numbers(&self, inputs: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let columns = self.columns(inputs);
        self.parts().flat_map(move |(part, Factor { number, .. })| {
            columns[part as usize]
                .clone()
                .step_by(number.bytes())
                .map(move |at| (at, number.bytes()))
        })
    }

    /// Lays the factors of some rows side by side: what lay at `at` in row `lane` goes to
    /// `at × rows + lane × size`. An empty row repeats the first, so that nothing divides by zero.
    pub(crate) fn interleave(&self, rows: &[&[u8]], inputs: usize, to: &mut [u8]) {
        let start = inputs.next_multiple_of(BLOCK);
        for (at, size) in self.numbers(inputs) {
            for (to, row) in to[at * rows.len()..].chunks_mut(size).zip(rows) {
                let from = &(if row.is_empty() { rows[0] } else { row })[start + at..];
                to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
            }
        }
    }
}
