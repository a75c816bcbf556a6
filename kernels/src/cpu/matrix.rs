//! Weights packed for the GEMM, in one piece for each run of outputs that are stored alike.
//!
//! A panel holds 32 outputs, one to a lane. Its inputs are dealt out to four planes, each of which
//! runs through all panels, because a core draws more from memory along several streams than
//! along one.

use std::ops::Range;

use super::layout::{PANEL, Source};
use super::panels::Panels;
use super::plain::Plain;
use super::pool::Pool;
use super::quantized::Quantized;
use crate::math::LANES;
use crate::{DeviceError, Format, HostMatrix};

/// A packed weight.
pub struct Matrix {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// Whether each panel holds 16 gate outputs, then the 16 outputs that they gate.
    pub(super) is_gated: bool,
    /// Each with the outputs that it gives.
    pub(super) pieces: Vec<(Range<usize>, Box<dyn Panels>)>,
}

fn pack(
    pool: &Pool,
    like: HostMatrix<'_>,
    rows: Vec<&[u8]>,
) -> Result<Box<dyn Panels>, DeviceError> {
    let source = &Source { inputs: like.inputs, order: like.order, rows };
    Ok(match like.format {
        Format::Plain(dtype) => Box::new(Plain::new(pool, dtype, source)?),
        Format::Quantized(scheme) => Box::new(Quantized::new(pool, scheme, source)?),
    })
}

impl Matrix {
    pub(super) fn stack(pool: &Pool, parts: &[HostMatrix<'_>]) -> Result<Self, DeviceError> {
        let inputs = parts[0].inputs;
        let mut outputs = 0;
        let mut pieces = Vec::new();
        for alike in parts.chunk_by(HostMatrix::is_like) {
            assert_eq!(alike[0].inputs, inputs);
            let rows = Vec::from_iter(alike.iter().flat_map(HostMatrix::rows));
            let first = outputs;
            outputs += rows.len();
            pieces.push((first..outputs, pack(pool, alike[0], rows)?));
        }
        Ok(Self { inputs, outputs, is_gated: false, pieces })
    }

    pub(super) fn gated(pool: &Pool, parts: [HostMatrix<'_>; 2]) -> Result<Self, DeviceError> {
        let outputs = parts[0].rows().len();
        assert!(parts[0].is_like(&parts[1]) && outputs == parts[1].rows().len());
        let row = |column: usize| {
            parts[column / LANES % 2].rows().nth(column / PANEL * LANES + column % LANES)
        };
        let rows =
            (0..outputs.div_ceil(LANES) * PANEL).map(|column| row(column).unwrap_or_default());
        let pieces = vec![(0..outputs, pack(pool, parts[0], rows.collect())?)];
        Ok(Self { inputs: parts[0].inputs, outputs, is_gated: true, pieces })
    }

    /// Unpacks the weights of one output, so that tied embeddings need no second copy.
    pub(super) fn unpack_row(&self, output: usize, into: &mut [f32]) {
        assert!(!self.is_gated && into.len() == self.inputs);
        let piece = self.pieces.iter().find(|(outputs, _)| outputs.contains(&output));
        let (outputs, piece) = piece.expect("the weight has that output");
        piece.unpack_row(output - outputs.start, into);
    }
}
