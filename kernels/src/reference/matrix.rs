//! The order of a GEMM's sum.

use crate::quant::{BLOCK, Code, Scheme, quantize_inputs, unrotate};
use crate::{Dtype, Format, HostMatrix, math};

/// The weights of one output.
struct Row {
    format: Format,
    order: Option<Vec<u32>>,
    bytes: Vec<u8>,
    weights: Vec<f32>,
}

/// A weight with one row for each output.
pub struct Matrix {
    rows: Vec<Row>,
    /// Where the rows start among those of their tensor.
    first_output: usize,
    /// Whether the first half of the rows gates the second.
    pub(super) is_gated: bool,
}

impl Matrix {
    pub(super) fn new(parts: &[HostMatrix<'_>], is_gated: bool) -> Self {
        let rows = parts.iter().flat_map(|part| {
            let HostMatrix { format, inputs, order, .. } = *part;
            let row = move |bytes: &[u8]| Row {
                format,
                order: order.map(Vec::from),
                bytes: bytes.into(),
                weights: format.decode(bytes, inputs),
            };
            part.rows().map(row)
        });
        let first_output = parts.first().map_or(0, HostMatrix::first_output);
        Self { rows: rows.collect(), first_output, is_gated }
    }

    /// The weights of one of its tensor's outputs, if it has that one.
    pub(super) fn weights(&self, output: usize) -> Option<&[f32]> {
        Some(&self.rows.get(output.checked_sub(self.first_output)?)?.weights)
    }

    /// The product with one stored row, before any gating.
    pub(super) fn dot(&self, row: usize, x: &[f32]) -> f32 {
        self.rows[row].dot(x)
    }

    pub(super) fn output(&self, index: usize, x: &[f32]) -> f32 {
        let sum = self.rows[index].dot(x);
        if self.is_gated {
            math::gated(sum, self.rows[self.rows.len() / 2 + index].dot(x))
        } else {
            sum
        }
    }
}

impl Row {
    fn dot(&self, x: &[f32]) -> f32 {
        let ordered =
            self.order.as_ref().map(|order| Vec::from_iter(order.iter().map(|at| x[*at as usize])));
        let x = ordered.as_deref().unwrap_or(x);
        match self.format {
            Format::Plain(dtype) => self.in_pairs(dtype, x),
            Format::Quantized(Scheme { code: Code::E4m3, .. }) => {
                x.iter().zip(&self.weights).fold(0.0, |sum, (x, weight)| x.mul_add(*weight, sum))
            }
            Format::Quantized(scheme) => self.in_blocks(scheme, x),
        }
    }

    /// One fused multiply-add for each input, in pairs, with the odd one of a pair first. That is
    /// the order of the x86 bfloat16 dot product.
    fn in_pairs(&self, dtype: Dtype, x: &[f32]) -> f32 {
        let order = (0..x.len().next_multiple_of(2)).map(|k| k ^ 1).filter(|k| *k < x.len());
        order.fold(0.0, |sum, k| dtype.activation(x[k]).mul_add(self.weights[k], sum))
    }

    /// Each block of inputs is quantized to eight bits. Each run is then an exact sum of integers,
    /// and what the middle code stands for is added after the block's runs.
    fn in_blocks(&self, scheme: Scheme, x: &[f32]) -> f32 {
        let code = scheme.code;
        let mut runs = scheme.runs(&self.bytes, x.len());
        let mut sum = 0.0;
        for values in x.chunks(BLOCK) {
            let mut block = [0.0; BLOCK];
            block[..values.len()].copy_from_slice(values);
            if scheme.is_rotated {
                unrotate(&mut block);
            }
            let (inputs, scale) = quantize_inputs(&block, scheme.is_rotated);
            let mut offset = None;
            for (inputs, (codes, terms)) in inputs.chunks(scheme.run()).zip(&mut runs) {
                let product =
                    |(x, w): (&i8, &u8)| i32::from(*x) * (code.value(*w) / code.unit()) as i32;
                let dot: i32 = inputs.iter().zip(codes).map(product).sum();
                sum = (dot as f32).mul_add(terms.scale * (scale * code.unit()), sum);
                offset.get_or_insert(terms.weight(0.0));
            }
            if let Some(offset) = offset.filter(|_| scheme.has_offset()) {
                sum = offset
                    .mul_add(scale * inputs.into_iter().map(i32::from).sum::<i32>() as f32, sum);
            }
        }
        sum
    }
}
