//! The [`Device`] methods: what is allocated on a GPU, and what is read back.

use bytemuck::Zeroable;
use tandem_domain::Sampled;

use super::grouped_gemm::Experts;
use super::kv::{self, Kv};
use super::matrix::{Matrix, gated_rows};
use super::routing::Routing;
use super::rows::Rows;
use super::sampling::SampledTokens;
use super::step::{Room, SampledToken, Step};
use super::variants;
use super::{Cuda, tiling};
use crate::TiledOperation;
use crate::{Device, DeviceError, Dtype, Heads, HostMatrix, KvDtype, KvShape, Router, Weight};

impl Cuda {
    fn room(&self, rows: usize, context: usize, heads: Heads) -> Room {
        Room { rows, context, heads, device_memory: self.gpu().memory }
    }
}

impl Device for Cuda {
    type Matrix = Matrix;
    type Experts = Experts;
    type Routing = Routing;
    type Rows = Rows;
    type Kv = Kv;
    type Step = Step;
    type SampledTokens = SampledTokens;

    const ROTATES: bool = false;

    fn kv_dtype(&self) -> KvDtype {
        self.kv_dtype
    }

    fn with_kv_dtype(self, kv_dtype: KvDtype) -> Self {
        Self { kv_dtype, ..self }
    }

    fn kind(&self) -> &str {
        &self.device.kind
    }

    fn describe(&self) -> String {
        self.gpu().to_string()
    }

    fn page_bytes(&self, heads: Heads) -> usize {
        kv::page_bytes(heads, self.kv_dtype)
    }

    fn identity(&self) -> Option<(String, u64)> {
        Some((self.gpu().uuid.clone(), self.gpu().memory))
    }

    fn free_memory(&self) -> Result<Option<u64>, DeviceError> {
        self.device.context.free_memory().map(Some)
    }

    fn step_bytes(&self, rows: usize, context: usize, heads: Heads, vocab: usize) -> u64 {
        // For graphs, code, and the rounding of allocations.
        const UNSEEN: usize = 64 << 20;
        let angles = context * super::rows::stride(heads.dim) * size_of::<f32>();
        let sampling = SampledTokens::scratch_bytes(rows, vocab);
        let room = self.room(rows, context, heads).bytes();
        (room + angles + sampling + tiling::WORKSPACE_BYTES + UNSEEN) as u64
    }

    fn matrix(&self, parts: &[HostMatrix<'_>]) -> Result<Matrix, DeviceError> {
        let pack = |alike: &[HostMatrix<'_>]| {
            self.pack(alike, &Vec::from_iter(alike.iter().flat_map(HostMatrix::rows)), false)
        };
        let pieces = parts.chunk_by(HostMatrix::is_like).map(pack).collect::<Result<_, _>>()?;
        Ok(Matrix { inputs: parts[0].inputs, portion: parts[0].portion, is_gated: false, pieces })
    }

    fn gated_matrix(&self, gate: HostMatrix, up: HostMatrix) -> Result<Matrix, DeviceError> {
        let pieces = vec![self.pack(&[gate, up], &gated_rows(gate, up), true)?];
        Ok(Matrix { inputs: gate.inputs, portion: gate.portion, is_gated: true, pieces })
    }

    fn experts(&self, count: usize, weight: Weight) -> Result<Experts, DeviceError> {
        self.new_experts(count, weight)
    }

    fn pack_expert(
        &self,
        experts: &mut Experts,
        index: usize,
        parts: &[HostMatrix<'_>],
    ) -> Result<(), DeviceError> {
        self.fill_expert(experts, index, parts)
    }

    fn routing(&self, rows: usize, router: Router) -> Result<Routing, DeviceError> {
        self.new_routing(rows, router)
    }

    fn rows(&self, capacity: usize, width: usize) -> Result<Rows, DeviceError> {
        self.operands(capacity, width, Dtype::F32)
    }

    fn operands(&self, capacity: usize, width: usize, dtype: Dtype) -> Result<Rows, DeviceError> {
        Rows::new(&mut self.stream_context.lock(), capacity, width, dtype)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Rows, DeviceError> {
        Rows::upload(&mut self.stream_context.lock(), values, width)
    }

    fn kv(&self, shape: KvShape) -> Result<Kv, DeviceError> {
        Kv::new(&self.device, shape, self.kv_dtype)
    }

    fn states(&self, shape: KvShape) -> Result<Kv, DeviceError> {
        Kv::new(&self.device, shape, KvDtype::Bf16)
    }

    fn step(&self, rows: usize, context: usize, shape: KvShape) -> Result<Step, DeviceError> {
        let tilings = variants::attention(shape.heads.dim, self.gpu().capability);
        let tilings = self.device.allowed(TiledOperation::Attention, tilings);
        Step::new(&self.device.context, self.room(rows, context, shape.heads), shape, tilings)
    }

    fn sampled_tokens(&self, slots: usize) -> Result<SampledTokens, DeviceError> {
        self.stream_context.lock().reserve_readback(slots * size_of::<SampledToken>())?;
        let memory = self.stream_context.lock().zeroed(slots * size_of::<SampledToken>())?;
        Ok(SampledTokens::new(memory, slots))
    }

    fn read_sampled(
        &self,
        sampled: &SampledTokens,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError> {
        let mut read = vec![SampledToken::zeroed(); count];
        self.stream_context.lock().read(&sampled.memory, bytemuck::cast_slice_mut(&mut read))?;
        Ok(read.iter().map(Sampled::from).collect())
    }

    fn start_read(&self, sampled: &SampledTokens, count: usize) {
        let bytes = count * size_of::<SampledToken>();
        self.defer(self.stream_context.lock().start_read(&sampled.memory, bytes));
    }

    fn finish_read(&self, _: &SampledTokens, count: usize) -> Result<Vec<Sampled>, DeviceError> {
        let mut read = vec![SampledToken::zeroed(); count];
        self.stream_context.lock().finish_read(bytemuck::cast_slice_mut(&mut read))?;
        Ok(read.iter().map(Sampled::from).collect())
    }

    fn download(&self, rows: &Rows) -> Result<Vec<f32>, DeviceError> {
        rows.download(&mut self.stream_context.lock())
    }
}
