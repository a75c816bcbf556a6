//! ggml's tensor types, and how the blocks of the quantized ones become rows.

use tandem_kernels::cpu::Cpu;
use tandem_kernels::quant::{Code, Number, Part, Scheme};

/// Each type's name, by its number.
const NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS \
    IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4 NVFP4";

pub fn type_name(number: u32) -> String {
    let name = NAMES.split_whitespace().nth(number as usize).filter(|name| *name != "-");
    name.map_or_else(|| format!("the type {number}"), String::from)
}

/// The weights in a block of the named type and its bytes, if the type is supported.
pub fn block_size(name: &str) -> Option<[usize; 2]> {
    match name {
        "F32" => Some([1, 4]),
        "F16" | "BF16" => Some([1, 2]),
        _ => Blocks::named(name).map(Blocks::size),
    }
}

/// A quantized type.
#[derive(Clone, Copy)]
pub enum Blocks {
    /// Of 32 weights, with a half-precision scale and perhaps an offset.
    Short { code: Code, has_offset: bool },
    /// Of 256, with small scales under one of half precision.
    Long(Code),
    /// Of 32 four-bit floats, with a power of two for their scale.
    Mxfp4,
}

impl Blocks {
    pub fn named(name: &str) -> Option<Self> {
        let code = match name.get(..3)? {
            _ if name == "MXFP4" => return Some(Self::Mxfp4),
            "Q4_" => Code::U4,
            "Q5_" => Code::U5,
            "Q6_" => Code::U6,
            "Q8_" => Code::U8,
            _ => return None,
        };
        match (&name[3..], code) {
            ("0", Code::U4 | Code::U5 | Code::U8) => Some(Self::Short { code, has_offset: false }),
            ("1", Code::U4 | Code::U5) => Some(Self::Short { code, has_offset: true }),
            ("K", Code::U4 | Code::U5 | Code::U6) => Some(Self::Long(code)),
            _ => None,
        }
    }

    fn size(self) -> [usize; 2] {
        match self {
            Self::Short { code, has_offset } => {
                [32, 2 + 2 * usize::from(has_offset) + 4 * code.bits()]
            }
            Self::Mxfp4 => [32, 17],
            Self::Long(Code::U6) => [256, 210],
            Self::Long(code) => [256, 16 + 32 * code.bits()],
        }
    }

    pub fn scheme(self) -> Scheme {
        use Number::{F16, I8, U8};
        match self {
            Self::Short { code, has_offset: false } => Scheme::new(code, F16, 32),
            Self::Short { code, has_offset: true } => {
                Scheme::new(code, F16, 32).with(Part::Minimum, F16, 32)
            }
            Self::Mxfp4 => Scheme::MXFP4,
            Self::Long(Code::U6) => Scheme::new(Code::U6, I8, 16).with(Part::Multiplier, F16, 256),
            Self::Long(code) => {
                let scaled = Scheme::new(code, U8, 32).with(Part::Multiplier, F16, 256);
                scaled.with(Part::Minimum, U8, 32).with(Part::MinimumMultiplier, F16, 256)
            }
        }
    }

    /// Whether a scale is a NaN that the [`scheme`](Self::scheme) would read as a number.
    pub fn has_nan(self, stored: &[u8]) -> bool {
        matches!(self, Self::Mxfp4)
            && stored.iter().step_by(self.size()[1]).any(|scale| *scale == 0xff)
    }

    /// A tensor's rows in the [`scheme`](Self::scheme). `inputs` are whole blocks.
    pub fn rows(self, cpu: &Cpu, stored: &[u8], inputs: usize) -> Vec<u8> {
        const ROWS: usize = 32;
        let scheme = self.scheme();
        let [weights, bytes] = self.size();
        let from_bytes = inputs / weights * bytes;
        let row_bytes = scheme.row_bytes(inputs);
        let mut all = vec![0; stored.len() / from_bytes * row_bytes];
        cpu.for_chunks(&mut all, ROWS * row_bytes, |chunk, rows| {
            for (row, from) in
                rows.chunks_mut(row_bytes).zip(stored.chunks(from_bytes).skip(chunk * ROWS))
            {
                let (codes, mut columns) = scheme.split(row, inputs);
                let mut put = |part: Part, bytes: &[u8]| {
                    columns[part as usize]
                        .split_off_mut(..bytes.len())
                        .expect("the scheme has room")
                        .copy_from_slice(bytes);
                };
                codes
                    .chunks_mut(weights)
                    .zip(from.chunks(bytes))
                    .for_each(|(codes, block)| self.read(block, codes, &mut put));
            }
        });
        all
    }

    /// Sets one block's codes, and passes its factors to `put`.
    fn read(self, block: &[u8], codes: &mut [u8], put: &mut impl FnMut(Part, &[u8])) {
        let each = codes.iter_mut().enumerate();
        match self {
            Self::Short { code, has_offset } => {
                put(Part::Scale, &block[..2]);
                if has_offset {
                    // The offset is added, and a minimum subtracted.
                    put(Part::Minimum, &[block[2], block[3] ^ 0x80]);
                }
                let stored = &block[block.len() - 4 * code.bits()..];
                let low = |i: usize| stored[stored.len() - 16 + i % 16] >> (i / 16 * 4) & 15;
                match code {
                    Code::U8 => each.for_each(|(i, to)| *to = stored[i] ^ 0x80),
                    Code::U5 => {
                        each.for_each(|(i, to)| *to = low(i) | (stored[i / 8] >> (i % 8) & 1) << 4)
                    }
                    _ => each.for_each(|(i, to)| *to = low(i)),
                }
            }
            Self::Mxfp4 => {
                put(Part::Scale, &block[..1]);
                each.for_each(|(i, to)| *to = block[1 + i % 16] >> (i / 16 * 4) & 15);
            }
            Self::Long(Code::U6) => {
                put(Part::Scale, &block[192..208]);
                put(Part::Multiplier, &block[208..]);
                for (i, to) in each {
                    let half = i / 128;
                    let within = i % 128;
                    let low = block[64 * half + within % 64] >> (within / 64 * 4) & 15;
                    *to =
                        low | (block[128 + 32 * half + within % 32] >> (within / 32 * 2) & 3) << 4;
                }
            }
            Self::Long(code) => {
                // Eight scales and eight minimums of six bits. The last four of each are scattered.
                let six = |of: usize, j: usize| match j {
                    0..4 => block[4 + 4 * of + j] & 63,
                    _ => block[8 + j] >> (4 * of) & 15 | block[4 * of + j] >> 6 << 4,
                };
                for (of, [small, whole]) in
                    [[Part::Scale, Part::Multiplier], [Part::Minimum, Part::MinimumMultiplier]]
                        .into_iter()
                        .enumerate()
                {
                    put(small, &std::array::from_fn::<_, 8, _>(|j| six(of, j)));
                    put(whole, &block[2 * of..2 * of + 2]);
                }
                let low = &block[block.len() - 128..];
                let fifth = u8::from(code == Code::U5);
                for (i, to) in each {
                    *to = low[i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4) & 15
                        | (block[16 + i % 32] >> (i / 32) & fifth) << 4;
                }
            }
        }
    }
}

/// Puts the first of each rotated pair of rows in the first half of its head, and the second in the other.
pub fn unpermute(bytes: &[u8], rows: usize, dim: usize) -> Vec<u8> {
    let size = bytes.len() / rows;
    let half = dim / 2;
    let source = |row: usize| row - row % dim + row % half * 2 + row % dim / half;
    Vec::from_iter((0..rows).map(|row| &bytes[source(row) * size..][..size])).concat()
}
