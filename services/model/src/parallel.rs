//! Tensor parallelism as the layers see it: a rank computes some columns, and all ranks then have them all.

use tandem_checkpoint::Rank;
use tandem_kernels::{CommunicatorOf, DeviceError, Dtype, Ops, Partition, Shard, ShardShape};

/// Allocates one rank's buffers.
pub struct Allocator<'a, B: Ops> {
    pub backend: &'a B,
    /// Absent in a group of one rank.
    pub communicator: Option<&'a CommunicatorOf<B>>,
    pub rank: Rank,
    /// The most rows in a step.
    pub rows: usize,
}

impl<B: Ops> Allocator<'_, B> {
    /// A row of `width` fp32 values for each row of a step.
    pub fn rows(&self, width: usize) -> Result<B::Rows, DeviceError> {
        self.backend.rows(self.rows, width)
    }

    /// This rank's part of fp32 rows that are divided as a matrix's outputs are.
    pub fn output_columns(&self, total: usize) -> Result<OwnColumns<B>, DeviceError> {
        self.own_columns(self.rank.sharding.columns(total), 1, Dtype::F32)
    }

    /// This rank's part of the columns of stored hidden states.
    pub fn state_columns(&self, hidden_size: usize) -> Result<OwnColumns<B>, DeviceError> {
        match self.rank.sharding.state_columns(hidden_size) {
            Some(columns) => self.own_columns(columns, 1, Dtype::F32),
            None => Ok(OwnColumns::ALL),
        }
    }

    fn own_columns(
        &self,
        columns: Partition,
        uses: usize,
        dtype: Dtype,
    ) -> Result<OwnColumns<B>, DeviceError> {
        let shape = ShardShape { rows: self.rows, uses, columns, dtype };
        let shard = self.communicator.map(|communicator| self.backend.shard(communicator, shape));
        Ok(OwnColumns(shard.transpose()?))
    }

    /// The inputs of a projection into the residual stream, with `uses` rows for each row of a step.
    pub fn projection_inputs(
        &self,
        columns: Partition,
        uses: usize,
        dtype: Dtype,
    ) -> Result<ProjectionInputs<B>, DeviceError> {
        let rows = |width| self.backend.operands(self.rows * uses, width, dtype);
        if self.rank.sharding.sums_partials() {
            let rows = rows(columns.part(self.rank.index).len())?;
            return Ok(ProjectionInputs { rows, own: OwnColumns::ALL });
        }
        Ok(ProjectionInputs {
            rows: rows(columns.total())?,
            own: self.own_columns(columns, uses, dtype)?,
        })
    }
}

/// The columns of some rows that this rank works on. With all of them, it works on the rows themselves.
pub struct OwnColumns<B: Ops>(Option<Shard<B>>);

impl<B: Ops> OwnColumns<B> {
    pub const ALL: Self = Self(None);

    /// Has `compute` write this rank's columns, and gathers those of all ranks into `whole`.
    pub fn compute(
        &mut self,
        backend: &B,
        whole: &mut B::Rows,
        compute: impl FnOnce(&mut B::Rows),
    ) {
        let Some(shard) = &mut self.0 else { return compute(whole) };
        compute(&mut shard.rows);
        backend.all_gather(shard, whole);
    }

    /// Has `change` alter this rank's columns of `whole`, and gathers those of all ranks.
    pub fn update(&mut self, backend: &B, whole: &mut B::Rows, change: impl FnOnce(&mut B::Rows)) {
        self.slice(backend, whole);
        self.compute(backend, whole, change);
    }

    /// This rank's columns of `whole`.
    pub fn slice<'a>(&'a mut self, backend: &B, whole: &'a B::Rows) -> &'a B::Rows {
        let Some(shard) = &mut self.0 else { return whole };
        backend.slice(whole, shard);
        &shard.rows
    }
}

/// What a projection into the residual stream reads: all ranks' columns, or in a tree of partial sums only
/// this rank's.
pub struct ProjectionInputs<B: Ops> {
    rows: B::Rows,
    own: OwnColumns<B>,
}

impl<B: Ops> ProjectionInputs<B> {
    /// Has `compute` write this rank's columns, and returns the inputs.
    pub fn compute(&mut self, backend: &B, compute: impl FnOnce(&mut B::Rows)) -> &B::Rows {
        self.own.compute(backend, &mut self.rows, compute);
        &self.rows
    }
}
