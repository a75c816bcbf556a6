//! A GEMM as a fixed tree of partial sums. Each rank adds up its own leaves, and the ranks' sums are the
//! inner nodes of the same tree.

use std::sync::Arc;

use super::Cuda;
use super::driver::Memory;
use super::gemm::Output;
use super::launch::{Kernel, arguments};
use super::link::Link;
use super::matrix::Matrix;
use super::nccl::Kind;
use super::program::{Ending, Program};
use super::rows::{Rows, covered, stride};
use crate::{Communicator, DeviceError, Dtype, FEW_SUMMED_ROWS, LEAF_UNIT, LEAVES};

const SIZE: usize = Dtype::Bf16.bytes();

/// Room for the partials, in bfloat16.
pub struct PartialSums {
    /// The rows of each of this rank's leaves. The first also takes their sum.
    own: Arc<Memory>,
    /// With room for what the other ranks send.
    group: Option<(Communicator<Link>, Arc<Memory>)>,
    rows: usize,
    width: usize,
    kernel: Arc<Kernel>,
}

impl PartialSums {
    pub(super) fn new(
        cuda: &Cuda,
        communicator: Option<&Communicator<Link>>,
        rows: usize,
        width: usize,
    ) -> Result<Self, DeviceError> {
        let ranks = communicator.map_or(1, Communicator::width);
        assert!(LEAVES.is_multiple_of(ranks));
        let kernel = cuda.device.kernel(Program::sum_partials())?;
        let stream_context = &mut *cuda.stream_context.lock();
        let row_bytes = stride(width) * SIZE;
        let own = stream_context.zeroed(LEAVES / ranks * covered(rows) * row_bytes)?;
        let received_rows = covered(rows).max(ranks * covered(rows).min(FEW_SUMMED_ROWS));
        let group = match communicator {
            Some(communicator) => {
                Some((communicator.clone(), stream_context.zeroed(received_rows * row_bytes)?))
            }
            None => None,
        };
        Ok(Self { own, group, rows, width, kernel })
    }

    pub(super) fn add(
        &self,
        cuda: &Cuda,
        x: &Rows,
        leaves: &[Matrix],
        out: &Rows,
    ) -> Result<(), DeviceError> {
        let ranks = self.group.as_ref().map_or(1, |(communicator, _)| communicator.width());
        assert!(leaves.len() * ranks == LEAVES && x.len == out.len);
        assert!(x.len <= self.rows && out.width == self.width);
        assert_eq!(x.width, leaves.iter().map(|leaf| leaf.inputs).sum());
        if x.len == 0 {
            return Ok(());
        }
        let bytes = covered(x.len) * stride(self.width) * SIZE;
        let mut first_input = 0_usize;
        for (index, leaf) in leaves.iter().enumerate() {
            assert!(first_input.is_multiple_of(LEAF_UNIT) && leaf.outputs() == self.width);
            let to = Output {
                memory: &self.own,
                offset: index * bytes,
                stride: stride(self.width),
                dtype: Dtype::Bf16,
                ending: Ending::Set,
            };
            cuda.multiply_pieces(x, first_input, leaf, to)?;
            first_input += leaf.inputs;
        }

        let sum = |parts, count, bytes, residual| self.sum(cuda, parts, count, bytes, residual);
        let Some((communicator, received)) = &self.group else {
            sum(&self.own, LEAVES, bytes, Some(out.fp32()));
            return Ok(());
        };
        if leaves.len() > 1 {
            sum(&self.own, leaves.len(), bytes, None);
        }
        let from_others = (ranks - 1) * x.len * self.width * SIZE;
        if x.len <= FEW_SUMMED_ROWS {
            communicator.count(from_others);
            cuda.collective(communicator, Kind::AllGather, &self.own, received, bytes);
            sum(received, ranks, bytes, Some(out.fp32()));
        } else {
            let part = bytes / ranks;
            communicator.count(from_others / ranks);
            cuda.collective(communicator, Kind::AllToAll, &self.own, received, part);
            sum(received, ranks, part, None);
            communicator.count(from_others / ranks);
            cuda.collective(communicator, Kind::AllGather, received, &self.own, part);
            sum(&self.own, 1, bytes, Some(out.fp32()));
        }
        Ok(())
    }

    /// Sums `count` parts of so many bytes. The sum is added to the residual, or else replaces the first part.
    fn sum(
        &self,
        cuda: &Cuda,
        parts: &Arc<Memory>,
        count: usize,
        bytes: usize,
        residual: Option<&Arc<Memory>>,
    ) {
        let size = bytes / 16;
        let blocks = size.div_ceil(self.kernel.threads as usize);
        cuda.launch(&self.kernel, blocks, arguments![parts, count, size, residual]);
    }
}
