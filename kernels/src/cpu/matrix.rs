//! Weights packed for the GEMM, in one piece for each run of outputs that are stored alike.
//!
//! A panel holds 32 outputs, one to a lane. Its inputs are dealt out to four planes, each of which
//! runs through all panels, because a core draws more from memory along several streams than
//! along one.

use std::ops::Range;

use super::layout::Source;
use super::panels::Panels;
use super::plain::Plain;
use super::pool::Pool;
use super::quantized::Quantized;
use crate::{DeviceError, Format, HostMatrix};

/// A packed weight.
pub struct Matrix {
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// Where the outputs start among those of their tensor.
    first_output: usize,
    /// Whether each panel holds 16 gate outputs, then the 16 outputs that they gate.
    pub(super) is_gated: bool,
    pub(super) pieces: Vec<Piece>,
}

/// A run of outputs that are stored alike.
pub(super) struct Piece {
    pub outputs: Range<usize>,
    pub panels: Box<dyn Panels>,
    /// The input that each weight of a row belongs to, unless they are in order.
    pub order: Option<Vec<u32>>,
}

/// Room for so many panels of a format.
pub(super) fn allocate(
    format: Format,
    inputs: usize,
    panels: usize,
) -> Result<Box<dyn Panels>, DeviceError> {
    Ok(match format {
        Format::Plain(dtype) => Box::new(Plain::new(dtype, inputs, panels)?),
        Format::Quantized(scheme) => Box::new(Quantized::new(scheme, inputs, panels)?),
    })
}

impl Piece {
    fn new(
        pool: &Pool,
        like: HostMatrix<'_>,
        source: &Source<'_>,
        outputs: Range<usize>,
    ) -> Result<Self, DeviceError> {
        let mut panels = allocate(like.format, like.inputs, source.panels())?;
        panels.fill(pool, 0, source);
        Ok(Self { outputs, panels, order: like.order.map(Vec::from) })
    }
}

impl Matrix {
    pub(super) fn stack(pool: &Pool, parts: &[HostMatrix<'_>]) -> Result<Self, DeviceError> {
        let inputs = parts[0].inputs;
        let mut outputs = 0;
        let mut pieces = Vec::new();
        for alike in parts.chunk_by(HostMatrix::is_like) {
            assert_eq!(alike[0].inputs, inputs);
            let first = outputs;
            outputs += alike.iter().map(|part| part.rows().len()).sum::<usize>();
            pieces.push(Piece::new(pool, alike[0], &Source::stacked(alike), first..outputs)?);
        }
        Ok(Self { inputs, outputs, first_output: parts[0].first_output(), is_gated: false, pieces })
    }

    pub(super) fn gated(
        pool: &Pool,
        gate: HostMatrix<'_>,
        up: HostMatrix<'_>,
    ) -> Result<Self, DeviceError> {
        let outputs = gate.rows().len();
        let pieces = vec![Piece::new(pool, gate, &Source::gated(gate, up), 0..outputs)?];
        Ok(Self {
            inputs: gate.inputs,
            outputs,
            first_output: gate.first_output(),
            is_gated: true,
            pieces,
        })
    }

    /// Unpacks the weights of one of its tensor's outputs, so that tied embeddings need no second copy.
    /// Another rank's output gives zeros.
    pub(super) fn unpack_row(&self, output: usize, into: &mut [f32]) {
        assert!(!self.is_gated && into.len() == self.inputs);
        let output = output.wrapping_sub(self.first_output);
        let Some(piece) = self.pieces.iter().find(|piece| piece.outputs.contains(&output)) else {
            return into.fill(0.0);
        };
        assert!(piece.order.is_none());
        piece.panels.unpack_row(output - piece.outputs.start, into);
    }
}
