//! The operations between the ranks of a tensor-parallel group.
//!
//! None changes a bit with the width. A gather only moves values, and a sum of partials has one tree
//! of additions, whichever rank holds each leaf.

use std::ops::Range;

use crate::quant::WHOLE_ROW;
use crate::weight::Format;
use crate::{Communicator, Device, DeviceError, Dtype, Partition, Transport};

/// The parts of a weight's inputs that a [tree of partial sums](Collective::add_partial_sums) has.
pub const LEAVES: usize = 8;

/// The edges of leaves are multiples of this.
pub const LEAF_UNIT: usize = 64;

/// Up to so many rows, ranks sum their partials after one all-gather. More rows move fewer bytes with an
/// all-to-all first.
pub const FEW_SUMMED_ROWS: usize = 32;

/// What the edges of leaves in this format have to be multiples of, so that none cuts the inputs that share a scale.
pub fn leaf_unit_of(format: Format) -> usize {
    let Format::Quantized(scheme) = format else { return LEAF_UNIT };
    let spans = scheme.parts().map(|(_, factor)| factor.span);
    spans.filter(|span| *span != WHOLE_ROW).fold(LEAF_UNIT, usize::max)
}

/// A rank's communicator on a backend.
pub type CommunicatorOf<B> = Communicator<<B as Collective>::Transport>;

/// The dimensions of rows whose columns are divided among ranks.
#[derive(Clone, Debug)]
pub struct ShardShape {
    /// The most rows in a step.
    pub rows: usize,
    /// Rows of the shard for each row of a step: one, or a row's experts.
    pub uses: usize,
    /// Each rank's columns.
    pub columns: Partition,
    /// That of the whole rows, as [`Device::operands`] takes it.
    pub dtype: Dtype,
}

/// One rank's columns of some rows.
pub struct Shard<B: Collective> {
    /// Operations read and write these.
    pub rows: B::Rows,
    pub(crate) shape: ShardShape,
    pub(crate) communicator: CommunicatorOf<B>,
    pub(crate) staging: B::Staging,
}

impl<B: Collective> Shard<B> {
    pub(crate) fn own_columns(&self) -> Range<usize> {
        self.shape.columns.part(self.communicator.rank())
    }

    /// Counts a gather of so many rows, at `size` bytes a value.
    pub(crate) fn count_gather(&self, rows: usize, size: usize) {
        let others = self.shape.columns.total() - self.own_columns().len();
        self.communicator.count(rows * others * size);
    }
}

/// Collectives are queued in order with [operations](crate::Ops). Once a group is aborted they return at
/// once and leave their outputs undefined, so [check](Communicator::check) before a result is used.
pub trait Collective: Device {
    /// What carries a group's data.
    type Transport: Transport;
    /// Where a gather's parts arrive.
    type Staging: Send;
    /// The buffers of a tree of partial sums.
    type PartialSums: Send;

    /// Whether it has trees of partial sums. Where ranks share memory, a gather costs too little for one to pay.
    const SUMS_PARTIALS: bool;

    /// Device memory that a group takes on each rank. One rank needs no communicator.
    fn communicator_bytes(width: usize, sums_partials: bool) -> u64;
    /// Makes a group of two or more queues. Only one that `sums_partials` may add partial sums.
    fn connect(
        ranks: &[Self],
        sums_partials: bool,
    ) -> Result<Vec<CommunicatorOf<Self>>, DeviceError>;

    /// Allocates this rank's shard.
    fn shard(
        &self,
        communicator: &CommunicatorOf<Self>,
        shape: ShardShape,
    ) -> Result<Shard<Self>, DeviceError>;
    /// Copies this rank's columns of `whole` into its shard.
    fn slice(&self, whole: &Self::Rows, shard: &mut Shard<Self>);
    /// Sets `whole` to all ranks' shards, side by side.
    fn all_gather(&self, shard: &Shard<Self>, whole: &mut Self::Rows);
    /// Gives every rank each row that one of them has. The others hold zeros in that row.
    fn merge(&self, communicator: &CommunicatorOf<Self>, rows: &mut Self::Rows);

    /// Allocates room for the partials of up to `rows` rows of `width` outputs, if it [has](Self::SUMS_PARTIALS)
    /// such trees. The group's width divides [`LEAVES`].
    fn partial_sums(
        &self,
        communicator: Option<&CommunicatorOf<Self>>,
        rows: usize,
        width: usize,
    ) -> Result<Self::PartialSums, DeviceError>;
    /// Adds to `out` a product with a weight whose inputs are divided into [`LEAVES`]. This rank has some
    /// `leaves`, and `x` has their inputs. Each leaf's product is rounded to bfloat16, and so is each sum of
    /// two neighbours in the binary tree over them.
    fn add_partial_sums(
        &self,
        x: &Self::Rows,
        leaves: &[Self::Matrix],
        partials: &Self::PartialSums,
        out: &mut Self::Rows,
    );
}
