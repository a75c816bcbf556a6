//! The arithmetic, stated as plainly as possible. The CPU backend equals it bit for bit.

mod attention;
mod experts;
mod latent;
mod matrix;
mod recurrent;
mod sample;
mod sums;

use tandem_domain::Sampled;

use self::experts::Routing;
use self::matrix::Matrix;
use self::sums::lane_sum;
use crate::host::Rows;
use crate::host_collective::HostDevice;
use crate::{
    Batch, Device, DeviceError, Epilogue, Heads, HostMatrix, KvDtype, KvShape, Ops, Queue,
};
use crate::{Router, RowSet, SlotList, Softmax, Weight, math};

/// A slow backend with no vectors, threads or packing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference(pub KvDtype);

fn normalise(x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = 1.0 / (lane_sum(x.iter().map(|x| x * x)) / x.len() as f32 + eps).sqrt();
    x.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight);
}

impl Queue for Reference {
    fn fork(&self) -> Result<Self, DeviceError> {
        Ok(*self)
    }
}

impl HostDevice for Reference {
    fn for_each_row(
        &self,
        values: &mut [f32],
        width: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        values.chunks_mut(width).enumerate().for_each(|(index, row)| task(index, row));
    }
}

impl Device for Reference {
    type Matrix = Matrix;
    type Experts = Vec<Matrix>;
    type Routing = Routing;
    type Rows = Rows;
    type Kv = attention::Kv;
    type Step = Batch;
    type SampledTokens = Vec<Sampled>;

    fn kv_dtype(&self) -> KvDtype {
        self.0
    }

    fn with_kv_dtype(self, dtype: KvDtype) -> Self {
        Self(dtype)
    }

    fn kind(&self) -> &str {
        "reference"
    }

    fn describe(&self) -> String {
        "the plain reference".into()
    }

    fn page_bytes(&self, heads: Heads) -> usize {
        attention::page_bytes(heads, self.0)
    }

    fn matrix(&self, parts: &[HostMatrix<'_>]) -> Result<Matrix, DeviceError> {
        Ok(Matrix::new(parts, false))
    }

    fn gated_matrix(&self, gate: HostMatrix, up: HostMatrix) -> Result<Matrix, DeviceError> {
        Ok(Matrix::new(&[gate, up], true))
    }

    fn experts(&self, count: usize, weight: Weight) -> Result<Vec<Matrix>, DeviceError> {
        Ok((0..count).map(|_| Matrix::new(&[], weight.is_gated)).collect())
    }

    fn pack_expert(
        &self,
        experts: &mut Vec<Matrix>,
        index: usize,
        parts: &[HostMatrix<'_>],
    ) -> Result<(), DeviceError> {
        experts[index] = Matrix::new(parts, experts[index].is_gated);
        Ok(())
    }

    fn routing(&self, _rows: usize, router: Router) -> Result<Routing, DeviceError> {
        Ok(Routing::new(router))
    }

    fn rows(&self, capacity: usize, width: usize) -> Result<Rows, DeviceError> {
        Rows::new(capacity, width)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Rows, DeviceError> {
        Rows::from_values(values, width)
    }

    fn kv(&self, shape: KvShape) -> Result<Self::Kv, DeviceError> {
        Ok(attention::Kv::new(shape, self.0))
    }

    fn states(&self, shape: KvShape) -> Result<Self::Kv, DeviceError> {
        Ok(attention::Kv::new(shape, KvDtype::Bf16))
    }

    fn step(&self, _rows: usize, _context: usize, _shape: KvShape) -> Result<Batch, DeviceError> {
        Ok(Batch::default())
    }

    fn sampled_tokens(&self, slots: usize) -> Result<Vec<Sampled>, DeviceError> {
        Ok(vec![Sampled::default(); slots])
    }

    fn read_sampled(
        &self,
        sampled: &Vec<Sampled>,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError> {
        Ok(sampled[..count].to_vec())
    }

    fn download(&self, rows: &Rows) -> Result<Vec<f32>, DeviceError> {
        Ok(rows.values().to_vec())
    }
}

impl Ops for Reference {
    fn stage(&self, batch: &Batch, step: &mut Batch) {
        step.clone_from(batch);
    }

    fn embed(&self, table: &Matrix, step: &Batch, sampled: &Vec<Sampled>, out: &mut Rows) {
        for (out, feed) in out.resize_rows(step.feeds().len()).zip(step.feeds()) {
            match table.weights(feed.token(sampled)) {
                Some(weights) => out.copy_from_slice(weights),
                None => out.fill(0.0),
            }
        }
    }

    fn rms_norm(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        for (row, out) in out.resize_rows(x.len).enumerate() {
            out.copy_from_slice(x.row(row));
            normalise(out, weight.row(0), eps);
        }
    }

    fn gemm(&self, x: &Rows, weight: &Matrix, out: &mut Rows) {
        for (row, out) in out.resize_rows(x.len).enumerate() {
            out.iter_mut().enumerate().for_each(|(i, out)| *out = weight.output(i, x.row(row)));
        }
    }

    fn add_gemm(&self, x: &Rows, weight: &Matrix, out: &mut Rows) {
        for (row, out) in out.resize_rows(x.len).enumerate() {
            out.iter_mut().enumerate().for_each(|(i, out)| *out += weight.output(i, x.row(row)));
        }
    }

    fn add_bias(&self, bias: &Rows, x: &mut Rows) {
        for row in x.resize_rows(x.len) {
            row.iter_mut().zip(bias.row(0)).for_each(|(x, bias)| *x += bias);
        }
    }

    fn scale(&self, factor: f32, x: &mut Rows) {
        x.resize(x.len).iter_mut().for_each(|x| *x *= factor);
    }

    fn add_scaled(&self, x: &Rows, factor: f32, out: &mut Rows) {
        out.resize(x.len).iter_mut().zip(x.values()).for_each(|(out, x)| *out += x * factor);
    }

    fn gate(&self, x: &Rows, out: &mut Rows) {
        for (row, out) in out.resize_rows(x.len).enumerate() {
            let (gate, up) = x.row(row).split_at(out.len());
            out.iter_mut().enumerate().for_each(|(i, out)| *out = math::gated(gate[i], up[i]));
        }
    }

    fn norm_heads(&self, qkv: &mut Rows, heads: Heads, weights: &Rows, eps: f32) {
        for row in qkv.resize_rows(qkv.len) {
            for (index, head) in row[..heads.value_at(0)].chunks_mut(heads.dim).enumerate() {
                normalise(head, weights.row(usize::from(index >= heads.query)), eps);
            }
        }
    }

    fn rope_and_store(
        &self,
        qkv: &mut Rows,
        angles: Option<&Rows>,
        step: &Batch,
        kv: &Self::Kv,
        layer: usize,
    ) {
        attention::rope_and_store(qkv, angles, step, kv, layer);
    }

    fn attend(
        &self,
        qkv: &Rows,
        step: &Batch,
        kv: &Self::Kv,
        layer: usize,
        softmax: &Softmax<'_, Rows>,
        out: &mut Rows,
    ) {
        attention::attend(qkv, step, kv, layer, softmax, out);
    }

    fn move_slots(&self, step: &Batch, kv: &Self::Kv) {
        step.moves().for_each(|(from, to)| kv.move_slot(from, to));
    }

    fn route(
        &self,
        logits: &Rows,
        selection_bias: Option<&Rows>,
        _step: &Batch,
        _rows: RowSet,
        routing: &mut Routing,
    ) {
        routing.route(logits, selection_bias);
    }

    fn grouped_gemm(
        &self,
        x: &Rows,
        experts: &Vec<Matrix>,
        epilogue: &Epilogue<'_, Rows>,
        routing: &Routing,
        out: &mut Rows,
    ) {
        routing.grouped_gemm(x, experts, epilogue, out);
    }

    fn combine(&self, x: &Rows, routing: &Routing, out: &mut Rows) {
        routing.combine(x, out);
    }

    fn gather(&self, x: &Rows, step: &Batch, out: &mut Rows) {
        out.gather(x, step);
    }

    fn scatter_states(&self, x: &Rows, step: &Batch, states: &Self::Kv, layer: usize) {
        for (row, state_slot) in step.state_slots(SlotList::Kept).iter().enumerate() {
            state_slot.inspect(|state_slot| states.scatter_states(layer, *state_slot, x.row(row)));
        }
    }

    fn gather_states(
        &self,
        states: &Self::Kv,
        layer: usize,
        step: &Batch,
        list: SlotList,
        out: &mut Rows,
    ) {
        for (row, out) in out.resize_rows(step.feeds().len()).enumerate() {
            match step.state_slots(list).get(row) {
                Some(Some(state_slot)) => states.gather_states(layer, *state_slot, out),
                _ => out.fill(0.0),
            }
        }
    }

    fn copy_columns(&self, x: &Rows, column: usize, out: &mut Rows) {
        out.copy_columns(x, column);
    }

    fn expand_vocab(&self, x: &Rows, columns: &Rows, out: &mut Rows) {
        out.resize_rows(x.len).enumerate().for_each(|(row, out)| x.expand_vocab(row, columns, out));
    }

    fn sample(&self, logits: &Rows, vocab: usize, step: &Batch, sampled: &mut Vec<Sampled>) {
        for (row, request) in step.sample_requests().iter().enumerate() {
            sampled[request.slot] = sample::sample(logits.row(row), vocab, request, step.words());
        }
    }
}
