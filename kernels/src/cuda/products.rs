//! The operations that read a weight, as launches.

use std::sync::Arc;

use super::Cuda;
use super::driver::Memory;
use super::launch::{Argument, arguments};
use super::matrix::{Matrix, Piece, Plain};
use super::program::Ending;
use super::quantized::{BLOCKS, Quantized};
use super::rows::{Rows, covered};
use super::tiling::{self, TILE_OUTPUTS, TILINGS, Way};
use crate::quant::BLOCK;
use crate::{DeviceError, Dtype, Format, HostMatrix};

impl Cuda {
    /// Packs rows that are all stored as those of `like` are.
    pub(super) fn pack(
        &self,
        like: HostMatrix<'_>,
        rows: &[&[u8]],
        is_gated: bool,
    ) -> Result<(usize, Piece), DeviceError> {
        let lane = &mut *self.lane.lock();
        let piece = match like.format {
            Format::Plain(dtype) => {
                let kernels = self.device.kernels(&TILINGS.map(|tiling| tiling.program(dtype)))?;
                Piece::Plain(Plain::pack(lane, (dtype, like.inputs), rows, is_gated, kernels)?)
            }
            Format::Quantized(scheme) => {
                Piece::Quantized(Quantized::pack((&self.device, lane), scheme, like, rows)?)
            }
        };
        lane.wait(0).map(|()| (rows.len(), piece))
    }

    /// The rows of `x` in the precision and the order that a piece takes.
    fn operand<'a>(&self, x: &'a Rows, piece: &Piece) -> Result<&'a Arc<Memory>, DeviceError> {
        let (dtype, order) = match piece {
            Piece::Plain(plain) => (plain.dtype, None),
            Piece::Quantized(quantized) => (Dtype::Bf16, quantized.order.as_ref()),
        };
        if x.dtype == dtype && order.is_none() {
            return Ok(&x.memory);
        }
        let (narrowed, rows) = (x.narrowed(&mut self.lane.lock())?, covered(x.len));
        match order {
            Some((order, kernel)) => self.launch(
                kernel,
                rows,
                arguments![x.wide(), order, x.width, narrowed, x.stride()],
            ),
            None => self.launch(
                &self.common.narrow,
                rows,
                arguments![x.wide(), narrowed, x.stride(), dtype as usize],
            ),
        }
        Ok(narrowed)
    }

    pub(super) fn multiply(&self, x: &Rows, weight: &Matrix, out: &mut Rows, ending: Ending) {
        assert!(x.width == weight.inputs && (weight.is_gated || out.dtype == Dtype::F32));
        let (rows, mut first) =
            (out.resize(x.len, weight.outputs() >> u8::from(weight.is_gated)), 0);
        for (outputs, piece) in &weight.pieces {
            let operand = match self.operand(x, piece) {
                Ok(operand) => operand,
                Err(error) => return self.defer(Err(error)),
            };
            assert!(first % 2 == 0, "outputs are written in pairs");
            let to = Argument::Memory(&out.memory, first * size_of::<f32>());
            let to = arguments![to, out.stride(), out.dtype as usize, ending as usize];
            match piece {
                Piece::Plain(plain) => self.multiply_plain(plain, (operand, rows), to),
                Piece::Quantized(piece) => {
                    let is_wide = self.forced.lock().map_or(rows > 2 * BLOCKS[0][1], Way::is_wide);
                    let [tiles, block_rows] = BLOCKS[usize::from(is_wide)];
                    let from = arguments![
                        &piece.codes,
                        &piece.factors,
                        piece.factor_bytes,
                        x.width.div_ceil(BLOCK),
                        *outputs,
                        operand,
                        x.stride() / 8,
                        rows
                    ];
                    let blocks = outputs.div_ceil(tiles * TILE_OUTPUTS) * rows.div_ceil(block_rows);
                    self.launch(
                        &piece.kernels[usize::from(is_wide)],
                        blocks,
                        &[&from[..], to].concat(),
                    );
                }
            }
            first += outputs;
        }
    }

    fn multiply_plain(
        &self,
        weight: &Plain,
        (operand, rows): (&Arc<Memory>, usize),
        to: &[Argument<'_>],
    ) {
        let size = weight.size(rows);
        let chosen = || Way::choose(size, self.gpu().multiprocessors);
        let way = self.forced.lock().unwrap_or_else(chosen);
        let pitch = size.slabs * tiling::SLAB_BYTES / 16;
        let from =
            arguments![&weight.memory, size.outputs, size.slabs, size.splits, operand, pitch, rows];
        let spreading = arguments![way.spread(size), &self.partials, &self.arrivals];
        let arguments = [&from[..], to, if way.is_wide() { spreading } else { &[] }].concat();
        self.launch(&weight.kernels[way.tiling], way.places(size) * way.spread(size), &arguments);
    }

    /// `fed` are the step's records and the picks.
    pub(super) fn look_up(&self, table: &Matrix, fed: [&Arc<Memory>; 2], rows: usize, out: &Rows) {
        let (to, stride) = (out.wide(), out.stride());
        match &table.pieces[..] {
            [(_, Piece::Plain(plain))] => {
                let (dtype, slabs) = (plain.dtype as usize, plain.size(rows).slabs);
                self.launch(
                    &self.common.embed,
                    rows,
                    arguments![fed[0], fed[1], &plain.memory, dtype, slabs, to, stride],
                );
            }
            [
                (
                    _,
                    Piece::Quantized(Quantized {
                        codes,
                        factors,
                        factor_bytes,
                        order: None,
                        kernels,
                    }),
                ),
            ] => {
                self.launch(
                    &kernels[BLOCKS.len()],
                    rows,
                    arguments![
                        fed[0],
                        fed[1],
                        codes,
                        factors,
                        *factor_bytes,
                        table.inputs,
                        to,
                        stride
                    ],
                );
            }
            _ => panic!("an embedding table is one piece, in order"),
        }
    }
}
