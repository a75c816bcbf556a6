//! A layer's experts on the device, and the launches of their grouped GEMM.

use std::sync::Arc;

use super::Cuda;
use super::driver::Memory;
use super::gemm_programs;
use super::launch::{Kernel, arguments};
use super::limits::{PIECE_BYTES, TILE_OUTPUTS};
use super::matrix::gated_rows;
use super::packing::Tiles;
use super::program::{Ending, Program};
use super::routing::{Routing, most_tiles};
use super::rows::{Rows, covered};
use super::tiling::{Mma, Tiling};
use super::variants::{self, Variants};
use crate::{Activation, DeviceError, Dtype, Epilogue, HostMatrix, TiledOperation, Weight};

/// A layer's experts, one after the other in one allocation.
pub struct Experts {
    count: usize,
    weight: Weight,
    tiles: Tiles,
    /// For each expert, the input that each of its weights belongs to.
    orders: Option<Arc<Memory>>,
    gemms: Variants<(Mma, Arc<Kernel>)>,
    gather: Arc<Kernel>,
}

/// The packed outputs of one expert.
fn stored_outputs(weight: Weight) -> usize {
    weight.outputs << u8::from(weight.is_gated)
}

impl Cuda {
    pub(super) fn new_experts(&self, count: usize, weight: Weight) -> Result<Experts, DeviceError> {
        let Weight { format, inputs, .. } = weight;
        let context = &self.device.context;
        let tiles = count * stored_outputs(weight).div_ceil(TILE_OUTPUTS);
        let tiles = Tiles::new(context, format, inputs, tiles)?;
        let orders =
            weight.has_act_order.then(|| Memory::new(context, count * inputs * size_of::<u32>()));
        Ok(Experts {
            count,
            weight,
            tiles,
            orders: orders.transpose()?,
            gemms: self.device.load_allowed(
                TiledOperation::GroupedGemm,
                variants::grouped_gemm(),
                |tiling| gemm_programs::grouped(tiling, format),
            )?,
            gather: self.device.kernel(Program::gather_assignments())?,
        })
    }

    pub(super) fn fill_expert(
        &self,
        experts: &Experts,
        index: usize,
        parts: &[HostMatrix<'_>],
    ) -> Result<(), DeviceError> {
        experts.weight.assert_describes(parts);
        assert!(index < experts.count);
        let rows = match *parts {
            [gate, up] => gated_rows(gate, up),
            _ => parts[0].rows().collect(),
        };
        let first_tile = index * rows.len().div_ceil(TILE_OUTPUTS);
        let stream_context = &mut *self.stream_context.lock();
        experts.tiles.fill(stream_context, first_tile, &rows)?;
        if let Some(orders) = &experts.orders {
            let in_order = || (0..experts.weight.inputs as u32).collect();
            let order = parts[0].order.map_or_else(in_order, Vec::from);
            let bytes: &[u8] = bytemuck::cast_slice(&order);
            stream_context.write_bytes_at(orders, index * bytes.len(), bytes)?;
        }
        stream_context.wait(0)
    }

    pub(super) fn launch_grouped_gemm(
        &self,
        x: &Rows,
        experts: &Experts,
        epilogue: &Epilogue<'_, Rows>,
        routing: &Routing,
        out: &mut Rows,
    ) -> Result<(), DeviceError> {
        let weight = experts.weight;
        let outputs = stored_outputs(weight);
        let active = routing.router.active;
        let mut uses = if weight.is_gated { active } else { 1 };
        assert!(x.width == weight.inputs && x.len * uses == routing.rows * active);
        assert!(
            routing.router.experts == experts.count && (weight.is_gated || out.dtype == Dtype::F32)
        );
        assert!(
            epilogue.bias.is_none_or(|bias| (bias.len, bias.width) == (experts.count, outputs))
        );
        out.resize(routing.rows * active, weight.outputs);
        let rows = covered(routing.rows);

        let dtype = weight.format.operands();
        let mut operand = &x.memory;
        if x.dtype != dtype || experts.orders.is_some() {
            operand = out.gathered(&mut self.stream_context.lock(), x.stride())?;
            let arguments = arguments![
                &routing.plan,
                &routing.assignments,
                active,
                x.fp32(),
                uses,
                experts.orders.as_ref(),
                x.width,
                operand,
                x.stride(),
                dtype as usize,
            ];
            self.launch(&experts.gather, rows * active, arguments);
            uses = 1;
        }

        let (alpha, limit) = match epilogue.activation {
            Activation::SwiGlu => (0.0, 0.0),
            Activation::ClampedSwiGlu { alpha, limit } => (alpha, limit),
        };
        let arguments = arguments![
            &experts.tiles.memory,
            experts.tiles.chunks,
            experts.tiles.row_bytes() / PIECE_BYTES,
            outputs,
            &routing.plan,
            &routing.sorted,
            operand,
            x.stride() * dtype.bytes() / PIECE_BYTES,
            uses,
            epilogue.bias.map(Rows::fp32),
            epilogue.bias.map_or(0, Rows::stride),
            &out.memory,
            out.stride(),
            out.dtype as usize,
            (if weight.is_gated { Ending::Gate } else { Ending::Set }) as usize,
            alpha,
            limit,
        ];
        let tiling = routing.tiling;
        let blocks = most_tiles(&routing.router, rows, tiling.rows)
            * outputs.div_ceil(Tiling::Mma(tiling).outputs());
        let mut loaded = experts.gemms.iter().map(|(_, loaded)| loaded);
        let (_, kernel) =
            loaded.find(|(own, _)| *own == tiling).expect("tuning comes before loading");
        self.launch(kernel, blocks, arguments);
        Ok(())
    }
}
