//! Random weights in every kind of scheme that a loader gives.

use fastrand::Rng;

use crate::cpu::own_scheme;
use crate::math::to_bf16;
use crate::quant::{Code, Number, Part, Scheme, WHOLE_ROW};

/// Between them they have every code with each length of run, every part and every number.
pub fn schemes() -> [Scheme; 8] {
    use {Number::*, Part::*};
    [
        own_scheme(Code::U4, false),
        Scheme::new(Code::U4, Bf16, 64).with(Zero, U8, 64),
        Scheme::new(Code::U5, U8, 32).with(Multiplier, F16, 256).with(Minimum, U8, 32).with(
            MinimumMultiplier,
            F16,
            256,
        ),
        own_scheme(Code::U6, false),
        Scheme::new(Code::U6, I8, 16).with(Multiplier, F16, 256),
        Scheme::new(Code::U8, F32, WHOLE_ROW),
        Scheme::new(Code::E2m1, E4m3, 16).with(Divisor, F32, WHOLE_ROW),
        Scheme::new(Code::E4m3, F32, 128),
    ]
}

/// Rows whose weights are at most about `size`. The first has only the highest code and the second
/// only the lowest, which is where an integer sum would overflow.
pub fn random_rows(
    rng: &mut Rng,
    scheme: Scheme,
    [outputs, inputs]: [usize; 2],
    size: f32,
) -> Vec<u8> {
    let code = scheme.code;
    let mut rows = vec![0; outputs * scheme.row_bytes(inputs)];
    let (highest, step) = match code {
        Code::E4m3 => (0x7e, size / 448.0),
        Code::E2m1 => (7, size / 6.0),
        _ => (code.middle() - 1 + code.middle(), size / f32::from(code.middle())),
    };
    for (index, row) in rows.chunks_mut(scheme.row_bytes(inputs)).enumerate() {
        let (codes, columns) = scheme.split(row, inputs);
        codes.fill_with(|| match (index, code) {
            (0, _) => highest,
            (1, _) => 0,
            (_, Code::E4m3) => rng.u8(..0x7f) | rng.u8(..) & 0x80,
            _ => rng.u8(..) >> (8 - code.bits()),
        });
        // Whole numbers and E4M3 factors are about 32, and the factor beside them makes up for that.
        let beside = |part| {
            if scheme.factor(part).is_some_and(|f| f.number.bytes() == 1) { 32.0 } else { 1.0 }
        };
        for (part, factor) in scheme.parts() {
            for to in columns[part as usize].chunks_mut(factor.number.bytes()) {
                let x = rng.u32(500..1000) as f32 / 1000.0
                    * match part {
                        Part::Divisor => beside(Part::Scale) / step,
                        Part::Multiplier => step / beside(Part::Scale),
                        Part::Minimum | Part::MinimumMultiplier => size / beside(Part::Minimum),
                        Part::Scale | Part::Zero => step,
                    };
                match factor.number {
                    _ if part == Part::Zero => to[0] = code.middle() - 2 + rng.u8(..4),
                    Number::F32 => to.copy_from_slice(&x.to_le_bytes()),
                    Number::F16 => to.copy_from_slice(&half::f16::from_f32(x).to_le_bytes()),
                    Number::Bf16 => to.copy_from_slice(&to_bf16(x).to_le_bytes()),
                    Number::U8 => to[0] = rng.u8(16..40),
                    Number::I8 => to[0] = (rng.i8(16..40) * if rng.bool() { 1 } else { -1 }) as u8,
                    Number::E8m0 => to[0] = (x.to_bits() >> 23) as u8 - rng.u8(..2),
                    Number::E4m3 => to[0] = rng.u8(0x58..0x62),
                }
            }
        }
    }
    rows
}
