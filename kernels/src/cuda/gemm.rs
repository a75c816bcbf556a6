//! The operations that read a weight, as launches.

use std::sync::Arc;

use super::Cuda;
use super::driver::Memory;
use super::gemm_programs;
use super::launch::{Argument, Kernel, arguments};
use super::limits::{PIECE_BYTES, TILE_OUTPUTS};
use super::matrix::{Matrix, Piece};
use super::packing::{Tiles, chunk_bytes};
use super::program::{Ending, Program};
use super::rows::{Rows, covered};
use super::splits::splits;
use super::tensor_map::{Elements, PANEL_COLUMNS, Tensor, TensorMap};
use super::tiling::{Size, Tiling, Variant};
use super::tiling_choice::Problem;
use super::variants;
use crate::{DeviceError, Dtype, Format, HostMatrix, Portion, TiledOperation, Weight};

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
    weight: &'a Tiles,
    /// The rows, in the piece's precision and order.
    x: &'a Arc<Memory>,
    /// In bytes: from one row to the next, and to the first input of the piece.
    x_stride: usize,
    x_offset: usize,
    out: Output<'a>,
}

impl Gemm<'_> {
    /// The arguments that say where the sums go.
    fn output(&self) -> [Argument<'_>; 4] {
        let Output { memory, offset, stride, dtype, ending } = self.out;
        *arguments![Argument::Memory(memory, offset), stride, dtype as usize, ending as usize]
    }

    /// The arguments that say where the rows are.
    fn inputs(&self) -> [Argument<'_>; 2] {
        *arguments![Argument::Memory(self.x, self.x_offset), self.x_stride / PIECE_BYTES]
    }
}

impl Cuda {
    /// Packs the `rows` of some `parts` that are stored alike.
    pub(super) fn pack(
        &self,
        parts: &[HostMatrix<'_>],
        rows: &[&[u8]],
        is_gated: bool,
    ) -> Result<Piece, DeviceError> {
        let HostMatrix { format, inputs, order, portion, .. } = parts[0];
        let context = &self.device.context;
        let tiles = Tiles::new(context, format, inputs, rows.len().div_ceil(TILE_OUTPUTS))?;
        let whole_outputs: usize = parts.iter().map(HostMatrix::whole_outputs).sum();
        let outputs = rows.len() >> u8::from(is_gated);
        let is_leaf = portion == Portion::Leaf;
        let portion = Portion::of_shape(is_leaf, outputs, whole_outputs >> u8::from(is_gated));
        let shape = Weight { is_gated, portion, ..Weight::new(format, inputs, outputs) };
        let splits = splits(shape);

        let variants = variants::gemm(format, self.gpu().capability);
        let program = |variant: Variant| gemm_programs::dense(variant.tiling, format, splits);
        let gemms = self.device.load_allowed(TiledOperation::Gemm(format), variants, program)?;
        let embedding = matches!(format, Format::Quantized(_))
            .then(|| self.device.kernel(gemm_programs::embedding(format)));
        let stream_context = &mut *self.stream_context.lock();
        tiles.fill(stream_context, 0, rows)?;
        let order = order.map(|order| {
            let bytes: &[u8] = bytemuck::cast_slice(order);
            let memory = Memory::new(context, bytes.len())?;
            stream_context.write_bytes(&memory, bytes)?;
            Ok::<_, DeviceError>((memory, self.device.kernel(Program::reorder())?))
        });
        stream_context.wait(0)?;
        Ok(Piece {
            outputs: rows.len(),
            whole_outputs,
            shape,
            tiles,
            splits,
            order: order.transpose()?,
            embedding: embedding.transpose()?,
            gemms,
        })
    }

    /// The rows of `x` in the precision and the order that a piece takes.
    fn operand<'a>(&self, x: &'a Rows, piece: &Piece) -> Result<&'a Arc<Memory>, DeviceError> {
        let dtype = piece.tiles.format.operands();
        let order = piece.order.as_ref();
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
        let is_operand = out.dtype == weight.pieces[0].shape.format.operands();
        assert!(x.width == weight.inputs);
        assert!(out.dtype == Dtype::F32 || (weight.is_gated && is_operand));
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
            let size = piece.size(covered(x.len));
            let own = Problem::Gemm(piece.shape);
            let (variant, kernel) =
                self.choose_variant(&piece.gemms, |tuned| *tuned == own, size.rows, size.rows);
            let input_bytes = piece.tiles.format.operands().bytes();
            let gemm = Gemm {
                variant: *variant,
                kernel,
                size,
                weight: &piece.tiles,
                x: self.operand(x, piece)?,
                x_stride: x.stride() * input_bytes,
                x_offset: first_input * input_bytes,
                out: Output { offset: out.offset + first_column * out.dtype.bytes(), ..out },
            };
            match variant.tiling {
                Tiling::Mma(_) => self.launch_mma(&gemm),
                Tiling::Tiled(_) => self.launch_tiled(&gemm),
                Tiling::Wgmma(_) => self.launch_wgmma(&gemm)?,
            }
            first_column += piece.outputs;
        }
        Ok(())
    }

    fn launch_mma(&self, gemm: &Gemm<'_>) {
        let Size { rows, outputs, chunks, splits } = gemm.size;
        let mut arguments = arguments![&gemm.weight.memory, outputs, chunks, splits].to_vec();
        arguments.extend(gemm.inputs());
        arguments.extend(arguments![gemm.weight.row_bytes() / PIECE_BYTES, rows]);
        arguments.extend(gemm.output());
        self.launch(gemm.kernel, gemm.variant.tiling.places(gemm.size), &arguments);
    }

    fn launch_tiled(&self, gemm: &Gemm<'_>) {
        let Size { rows, outputs, chunks, splits } = gemm.size;
        let blocks_per_place = gemm.variant.blocks_per_place(gemm.size);
        let mut arguments = arguments![&gemm.weight.memory, outputs, chunks, splits].to_vec();
        arguments.extend(gemm.inputs());
        arguments.push(rows.into());
        arguments.extend(gemm.output());
        arguments.extend(arguments![blocks_per_place, &self.workspace, &self.arrivals]);
        let blocks = gemm.variant.tiling.places(gemm.size) * blocks_per_place;
        self.launch(gemm.kernel, blocks, &arguments);
    }

    fn launch_wgmma(&self, gemm: &Gemm<'_>) -> Result<(), DeviceError> {
        let Size { rows, outputs, chunks, splits } = gemm.size;
        let tiling = gemm.variant.tiling;
        let half_chunk = chunk_bytes(gemm.weight.format) / 2;
        let words = half_chunk / size_of::<u64>();
        let weight = Tensor {
            memory: &gemm.weight.memory,
            offset: 0,
            elements: Elements::Words,
            sizes: [words, 2 * chunks, outputs.div_ceil(TILE_OUTPUTS)],
            strides: [half_chunk, gemm.weight.tile_bytes()],
            box_sizes: [words, 2, tiling.outputs() / TILE_OUTPUTS],
        };
        let x = Tensor {
            memory: gemm.x,
            offset: gemm.x_offset,
            elements: Elements::Swizzled,
            sizes: [gemm.weight.row_bytes() / size_of::<u16>(), rows, 1],
            strides: [gemm.x_stride, rows * gemm.x_stride],
            box_sizes: [PANEL_COLUMNS, tiling.rows(), 1],
        };
        let context = &self.device.context;
        let maps = [TensorMap::new(context, weight)?, TensorMap::new(context, x)?];
        let mut arguments = arguments![outputs, chunks, splits, rows].to_vec();
        arguments.extend(gemm.output());
        arguments.push(Argument::TensorMaps(&maps));
        // Blocks stay, and take one place after another.
        let resident = gemm.kernel.resident_blocks * self.gpu().multiprocessors;
        let blocks = tiling.places(gemm.size).min(resident);
        self.launch(gemm.kernel, blocks, &arguments);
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
        assert!(piece.order.is_none(), "an embedding table has its inputs in order");
        let [records, sampled] = fed;
        let first = table.portion.first_output();
        let Tiles { memory, format, chunks, .. } = &piece.tiles;
        let mut arguments = arguments![records, sampled, first, piece.outputs, memory].to_vec();
        match format {
            Format::Plain(dtype) => arguments.extend(arguments![*dtype as usize, *chunks]),
            Format::Quantized(_) => arguments.push(table.inputs.into()),
        }
        arguments.extend(arguments![out.fp32(), out.stride()]);
        self.launch(piece.embedding.as_ref().unwrap_or(&self.common.embed), rows, &arguments);
    }
}
