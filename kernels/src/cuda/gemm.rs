//! The operations that read a weight, as launches.

use std::sync::Arc;

use super::Cuda;
use super::driver::Memory;
use super::launch::{Argument, Kernel, arguments};
use super::limits::TILE_OUTPUTS;
use super::matrix::{Matrix, Piece, Plain, Values};
use super::program::Ending;
use super::quantized::{Quantized, QuantizedTiles};
use super::rows::{Rows, covered};
use super::tensor_map::{DenseRows, TensorMap};
use super::tiling::{Size, Tiling, Variant, WORKSPACE_BYTES};
use super::tiling_choice::choose;
use crate::quant::BLOCK;
use crate::{DeviceError, Dtype, Format, HostMatrix};

/// Where a GEMM's sums go, and what is done with them.
#[derive(Clone, Copy)]
pub(super) struct Output<'a> {
    pub memory: &'a Arc<Memory>,
    /// In bytes.
    pub offset: usize,
    pub stride: usize,
    pub dtype: Dtype,
    pub ending: Ending,
}

/// One piece's GEMM, ready to be launched.
struct Gemm<'a> {
    variant: Variant,
    kernel: &'a Kernel,
    size: Size,
    /// The rows, in the piece's precision and order.
    x: &'a Arc<Memory>,
    x_stride: usize,
    /// The column of `x` that the piece's inputs start at.
    first_input: usize,
    out: Output<'a>,
}

impl Gemm<'_> {
    /// The arguments that say where the sums go, from this row on.
    fn output(&self, first_row: usize) -> [Argument<'_>; 4] {
        let Output { memory, offset, stride, dtype, ending } = self.out;
        let start = Argument::Memory(memory, offset + first_row * stride * dtype.bytes());
        *arguments![start, stride, dtype as usize, ending as usize]
    }

    /// Where the inputs of a row start, in values of this precision.
    fn inputs(&self, row: usize, dtype: Dtype) -> Argument<'_> {
        Argument::Memory(self.x, (row * self.x_stride + self.first_input) * dtype.bytes())
    }
}

impl Cuda {
    /// Packs the `rows` of some `parts` that are stored alike.
    pub(super) fn pack(
        &self,
        parts: &[HostMatrix<'_>],
        rows: &[&[u8]],
    ) -> Result<Piece, DeviceError> {
        let like = parts[0];
        let variants = Variant::all(like.format, self.gpu().capability);
        let programs = variants.iter().map(|variant| variant.tiling.program(like.format));
        let kernels = self.device.kernels(&Vec::from_iter(programs))?;
        let stream_context = &mut *self.stream_context.lock();
        let values = match like.format {
            Format::Plain(dtype) => {
                let tiles = rows.len().div_ceil(TILE_OUTPUTS);
                let plain = Plain::new(&self.device.context, dtype, like.inputs, tiles)?;
                plain.fill(stream_context, 0, rows)?;
                Values::Plain(plain)
            }
            Format::Quantized(scheme) => Values::Quantized(Quantized::pack(
                &self.device,
                stream_context,
                scheme,
                like,
                rows,
            )?),
        };
        stream_context.wait(0)?;
        Ok(Piece {
            outputs: rows.len(),
            whole_outputs: parts.iter().map(HostMatrix::whole_outputs).sum(),
            values,
            gemms: variants.into_iter().zip(kernels).collect(),
        })
    }

    /// The rows of `x` in the precision and the order that a piece takes.
    fn operand<'a>(&self, x: &'a Rows, piece: &Piece) -> Result<&'a Arc<Memory>, DeviceError> {
        let (dtype, order) = match &piece.values {
            Values::Plain(plain) => (plain.dtype, None),
            Values::Quantized(quantized) => (Dtype::Bf16, quantized.order.as_ref()),
        };
        if x.dtype == dtype && order.is_none() {
            return Ok(&x.memory);
        }
        let converted = x.converted(&mut self.stream_context.lock())?;
        let rows = covered(x.len);
        match order {
            Some((order, kernel)) => self.launch(
                kernel,
                rows,
                arguments![x.fp32(), order, x.width, converted, x.stride()],
            ),
            None => self.launch(
                &self.common.convert,
                rows,
                arguments![x.fp32(), converted, x.stride(), dtype as usize],
            ),
        }
        Ok(converted)
    }

    pub(super) fn multiply(&self, x: &Rows, weight: &Matrix, out: &mut Rows, ending: Ending) {
        assert!(x.width == weight.inputs && (weight.is_gated || out.dtype == Dtype::F32));
        let rows = out.resize(x.len, weight.outputs() >> u8::from(weight.is_gated));
        if rows > 0 {
            let Rows { memory, dtype, .. } = &*out;
            let out = Output { memory, offset: 0, stride: out.stride(), dtype: *dtype, ending };
            self.defer(self.multiply_pieces(x, 0, weight, out));
        }
    }

    /// Multiplies the columns of `x` from `first_input` on.
    pub(super) fn multiply_pieces(
        &self,
        x: &Rows,
        first_input: usize,
        weight: &Matrix,
        out: Output<'_>,
    ) -> Result<(), DeviceError> {
        let mut first_column = 0;
        for piece in &weight.pieces {
            assert!(first_column % 2 == 0, "outputs are written in pairs");
            let size = weight.size(piece, covered(x.len));
            let forced = self.forced_tiling.lock().and_then(|index| piece.gemms.get(index));
            let (variant, kernel) = forced.unwrap_or_else(|| {
                let variants = piece.gemms.iter().map(|(variant, _)| *variant);
                &piece.gemms[choose(variants, size, self.gpu().multiprocessors)]
            });
            let gemm = Gemm {
                variant: *variant,
                kernel,
                size,
                x: self.operand(x, piece)?,
                x_stride: x.stride(),
                first_input,
                out: Output { offset: out.offset + first_column * out.dtype.bytes(), ..out },
            };
            match &piece.values {
                Values::Plain(plain) => self.launch_plain(&gemm, plain)?,
                Values::Quantized(quantized) => self.launch_quantized(&gemm, quantized)?,
            }
            first_column += piece.outputs;
        }
        Ok(())
    }

    fn launch_plain(&self, gemm: &Gemm<'_>, weight: &Plain) -> Result<(), DeviceError> {
        let Size { rows, outputs, slabs, splits } = gemm.size;
        let tiling = gemm.variant.tiling;
        if let Tiling::Wgmma { .. } = tiling {
            let x = DenseRows {
                memory: gemm.x,
                rows,
                width: gemm.x_stride,
                first_column: gemm.first_input,
            };
            return self.launch_wgmma(gemm, arguments![&weight.memory, slabs, splits], x, 0);
        }
        let pitch = gemm.x_stride * weight.dtype.bytes() / 16;
        let mut arguments = arguments![
            &weight.memory,
            outputs,
            slabs,
            splits,
            gemm.inputs(0, weight.dtype),
            pitch,
            rows
        ]
        .to_vec();
        arguments.extend(gemm.output(0));
        let blocks_per_place = gemm.variant.blocks_per_place(gemm.size);
        if let Tiling::Tiled { .. } = tiling {
            arguments.extend(arguments![blocks_per_place, &self.workspace, &self.arrivals]);
        }
        self.launch(gemm.kernel, tiling.places(gemm.size) * blocks_per_place, &arguments);
        Ok(())
    }

    fn launch_quantized(&self, gemm: &Gemm<'_>, weight: &Quantized) -> Result<(), DeviceError> {
        let Size { rows, outputs, slabs: blocks, .. } = gemm.size;
        let tiling = gemm.variant.tiling;
        let QuantizedTiles { codes, factors, factor_bytes, .. } = &weight.tiles;
        let of_weight = arguments![codes, factors, *factor_bytes, blocks];
        let (Tiling::Wgmma { .. }, Some(interleave)) = (tiling, &weight.interleave) else {
            let of_rows = arguments![outputs, gemm.inputs(0, Dtype::Bf16), gemm.x_stride / 8, rows];
            let arguments = [*of_weight, *of_rows, gemm.output(0)].concat();
            self.launch(gemm.kernel, tiling.places(gemm.size), &arguments);
            return Ok(());
        };
        // The rows pass through the workspace, a power of two at a time so that blocks stay full.
        let width = blocks.next_multiple_of(4) * BLOCK;
        let batch = 1 << (WORKSPACE_BYTES / (width * size_of::<u16>())).ilog2();
        for first_row in (0..rows).step_by(batch) {
            let rows = batch.min(rows - first_row);
            let from = gemm.inputs(first_row, Dtype::Bf16);
            self.launch(
                interleave,
                (rows * width / 8).div_ceil(interleave.threads as usize),
                arguments![from, gemm.x_stride, rows, blocks, &self.workspace],
            );
            let x = DenseRows { memory: &self.workspace, rows, width, first_column: 0 };
            self.launch_wgmma(gemm, of_weight, x, first_row)?;
        }
        Ok(())
    }

    /// Multiplies `x`, which has the GEMM's rows from `first_row` on.
    fn launch_wgmma(
        &self,
        gemm: &Gemm<'_>,
        of_weight: &[Argument<'_>],
        x: DenseRows<'_>,
        first_row: usize,
    ) -> Result<(), DeviceError> {
        let tiling = gemm.variant.tiling;
        let size = Size { rows: x.rows, ..gemm.size };
        let map = TensorMap::new(&self.device.context, x, tiling.rows())?;
        let mut arguments = of_weight.to_vec();
        arguments.extend(arguments![size.outputs, size.rows]);
        arguments.extend(gemm.output(first_row));
        arguments.push(Argument::TensorMap(&map));
        self.launch(gemm.kernel, tiling.places(size), &arguments);
        Ok(())
    }

    /// `fed` are the step's records and the sampled tokens.
    pub(super) fn launch_embedding(
        &self,
        table: &Matrix,
        fed: [&Arc<Memory>; 2],
        rows: usize,
        out: &Rows,
    ) {
        let [piece] = &table.pieces[..] else { panic!("an embedding table is one piece") };
        let [records, sampled] = fed;
        let to = out.fp32();
        let first = table.portion.first_output();
        match &piece.values {
            Values::Plain(Plain { memory, dtype, slabs }) => {
                let arguments = arguments![
                    records,
                    sampled,
                    first,
                    piece.outputs,
                    memory,
                    *dtype as usize,
                    *slabs,
                    to,
                    out.stride()
                ];
                self.launch(&self.common.embed, rows, arguments);
            }
            Values::Quantized(Quantized { tiles, order, embedding, .. }) => {
                let QuantizedTiles { codes, factors, factor_bytes, .. } = tiles;
                assert!(order.is_none(), "an embedding table has its inputs in order");
                let arguments = arguments![
                    records,
                    sampled,
                    first,
                    piece.outputs,
                    codes,
                    factors,
                    *factor_bytes,
                    table.inputs,
                    to,
                    out.stride()
                ];
                self.launch(embedding, rows, arguments);
            }
        }
    }
}
