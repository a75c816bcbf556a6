//! What the bits of a quantized weight, and of its factors, stand for.

use crate::math::from_bf16;

/// The kind of a weight's own bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Code {
    /// A whole number from −8, stored with 8 added.
    U4,
    /// A whole number from −16, stored with 16 added.
    U5,
    /// A whole number from −32, stored with 32 added.
    U6,
    /// A whole number from −128, stored with 128 added.
    U8,
    /// A float of four bits.
    E2m1,
    /// A float of eight bits. It is the one kind whose products are not summed as integers.
    E4m3,
}

impl Code {
    /// Twice each E2M1 value, with its middle added.
    pub(crate) const E2M1_LEVELS: [u8; 16] =
        [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

    /// Its size.
    pub const fn bits(self) -> usize {
        match self {
            Self::U4 | Self::E2m1 => 4,
            Self::U5 => 5,
            Self::U6 => 6,
            Self::U8 | Self::E4m3 => 8,
        }
    }

    /// What is added to a whole number so that it has no sign.
    #[inline(always)]
    pub const fn middle(self) -> u8 {
        if matches!(self, Self::E2m1) { Self::E2M1_LEVELS[0] } else { 1 << (self.bits() - 1) }
    }

    /// What all its values are whole multiples of, unless it is E4M3.
    #[inline(always)]
    pub(crate) fn unit(self) -> f32 {
        if self == Self::E2m1 { 0.5 } else { 1.0 }
    }

    /// The value of a code.
    pub fn value(self, code: u8) -> f32 {
        let level = match self {
            Self::E4m3 => return Number::E4m3.read(&[code]),
            Self::E2m1 => Self::E2M1_LEVELS[usize::from(code)],
            _ => code,
        };
        (f32::from(level) - f32::from(self.middle())) * self.unit()
    }
}

/// The type of a factor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Number {
    F32,
    F16,
    Bf16,
    U8,
    I8,
    E4m3,
    /// A power of two, as MXFP4 has for its scales.
    E8m0,
}

impl Number {
    /// Its size.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::U8 | Self::I8 | Self::E4m3 | Self::E8m0 => 1,
        }
    }

    /// The number that `bytes` begin with. E4M3's NaN reads as 480, so loaders have to refuse it.
    pub fn read(self, bytes: &[u8]) -> f32 {
        let half = || u16::from_le_bytes([bytes[0], bytes[1]]);
        match self {
            Self::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
            Self::F16 => half::f16::from_bits(half()).to_f32(),
            Self::Bf16 => from_bf16(half()),
            Self::U8 => bytes[0].into(),
            Self::I8 => (bytes[0] as i8).into(),
            Self::E8m0 => Self::e8m0_as_f32(bytes[0]),
            Self::E4m3 => {
                half::f16::from_bits(Self::e4m3_as_f16(bytes[0])).to_f32() * Self::E4M3_GAIN
            }
        }
    }

    /// The smallest, 2^−127, counts as zero. The NaN reads as infinity, so loaders have to refuse it.
    #[inline(always)]
    pub(crate) fn e8m0_as_f32(bits: u8) -> f32 {
        f32::from_bits(u32::from(bits) << 23)
    }

    /// An E4M3 value over the half-precision one with the same fields.
    pub(crate) const E4M3_GAIN: f32 = 256.0;

    #[inline(always)]
    pub(crate) fn e4m3_as_f16(bits: u8) -> u16 {
        ((i16::from(bits as i8) << 7) as u16) & 0xbf80
    }
}
