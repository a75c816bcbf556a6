//! The gated delta rule and its convolution, with a whole state for each token.

use tandem_domain::BlockId;

use super::sums::lane_sum;
use super::{Reference, normalise};
use crate::host::Rows;
use crate::math::{self, L2_NORM_EPS};
use crate::recurrence_plan::{RecurrencePlan, Source};
use crate::{Batch, DeltaHeads, KvStore, RecurrentOps, RecurrentState};

type State<'a> = RecurrentState<'a, Reference>;

/// A snapshot's values. Each matrix lies as `[key dim][value dim]`.
fn read_snapshot(state: &State<'_>, block: Option<BlockId>) -> Vec<f32> {
    let mut values = vec![0.0; state.heads.snapshot_bytes() / size_of::<f32>()];
    if let Some(block) = block {
        let read =
            state.snapshots.read(state.layer, &[block], bytemuck::cast_slice_mut(&mut values));
        read.expect("host memory can be read");
    }
    values
}

fn write_snapshot(state: &State<'_>, block: BlockId, values: &[f32]) {
    let written = state.snapshots.write(state.layer, &[block], bytemuck::cast_slice(values));
    written.expect("host memory can be written");
}

/// Each channel, and where a snapshot has its value for the token so many `back` from the last.
fn window_places(heads: DeltaHeads, back: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..heads.key).flat_map(move |key_head| {
        let channels = heads.channels_of(key_head).into_iter().flatten();
        channels.zip(heads.snapshot_window_at(key_head, back)..)
    })
}

/// A token's channels before the convolution.
fn channels(source: Source, projected: &[f32], initial: &[f32], state: &State<'_>) -> Vec<f32> {
    let heads = state.heads;
    match source {
        Source::Row(row) => projected[row * heads.projected_width()..][..heads.channels()].to_vec(),
        Source::Entry(entry) => state.log.entry(entry)[..heads.channels()].to_vec(),
        Source::Snapshot(back) => {
            let mut values = vec![0.0; heads.channels()];
            window_places(heads, back).for_each(|(channel, at)| values[channel] = initial[at]);
            values
        }
    }
}

/// Writes all of a stored snapshot but its matrices.
fn store_window(plan: &RecurrencePlan, projected: &[f32], state: &State<'_>) {
    let Some((tokens, block)) = plan.recurrence.stored else { return };
    let heads = state.heads;
    let initial = read_snapshot(state, plan.recurrence.initial);
    let mut stored = read_snapshot(state, Some(block));
    (0..heads.key).for_each(|key_head| stored[heads.snapshot_padding(key_head)].fill(0.0));
    let window = plan.window(tokens.checked_sub(1));
    for (back, source) in window[..heads.conv_size - 1].iter().enumerate() {
        let values = channels(*source, projected, &initial, state);
        window_places(heads, back).for_each(|(channel, at)| stored[at] = values[channel]);
    }
    write_snapshot(state, block, &stored);
}

/// What a token does to one value head's matrix. The replay log keeps it.
struct Update {
    key: Vec<f32>,
    delta: Vec<f32>,
    decay: f32,
}

impl Update {
    fn read(entry: &[f32], heads: DeltaHeads, head: usize) -> Self {
        Self {
            key: entry[heads.log_key_at(head / heads.group())..][..heads.key_dim].to_vec(),
            delta: entry[heads.log_delta_at(head)..][..heads.value_dim].to_vec(),
            decay: entry[heads.log_decay_at(head)],
        }
    }

    fn write(&self, entry: &mut [f32], heads: DeltaHeads, head: usize) {
        entry[heads.log_key_at(head / heads.group())..][..heads.key_dim].copy_from_slice(&self.key);
        entry[heads.log_delta_at(head)..][..heads.value_dim].copy_from_slice(&self.delta);
        entry[heads.log_decay_at(head)] = self.decay;
    }

    fn applied_to(&self, matrix: &[f32]) -> Vec<f32> {
        let mut next = matrix.to_vec();
        for (row, key) in next.chunks_mut(self.delta.len()).zip(&self.key) {
            for (value, delta) in row.iter_mut().zip(&self.delta) {
                *value = key.mul_add(*delta, self.decay * *value);
            }
        }
        next
    }
}

fn unit(x: &[f32]) -> Vec<f32> {
    let scale = 1.0 / (lane_sum(x.iter().map(|x| x * x)) + L2_NORM_EPS).sqrt();
    x.iter().map(|x| x * scale).collect()
}

/// `Sᵀx`. Each sum starts at zero and takes its terms in order, with one rounding for each.
fn transposed_product(matrix: &[f32], x: &[f32]) -> Vec<f32> {
    let mut sums = vec![0.0; matrix.len() / x.len()];
    for (row, x) in matrix.chunks(sums.len()).zip(x) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum = value.mul_add(*x, *sum));
    }
    sums
}

/// The inputs of the delta rule.
struct Inputs<'a> {
    heads: DeltaHeads,
    qkv: &'a Rows,
    projected: &'a Rows,
    rates: &'a Rows,
}

impl Inputs<'_> {
    /// A row's update of `matrix`, which is its parent's. The output is `decay × Sᵀq + (q·k) × delta`, which is what
    /// the query would read after the update, so that one pass over the matrix serves both products.
    fn evaluate(&self, row: usize, head: usize, matrix: &[f32], out: &mut [f32]) -> Update {
        let heads = self.heads;
        let qkv = self.qkv.row(row);
        let [query, key, _] = heads.channels_of(head / heads.group()).map(|at| &qkv[at]);
        let value = &qkv[heads.value_at(head)..][..heads.value_dim];
        let query = Vec::from_iter(unit(query).iter().map(|x| x * heads.query_scale()));
        let key = unit(key);
        let overlap = lane_sum(query.iter().zip(&key).map(|(query, key)| query * key));

        let projected = self.projected.row(row);
        let strength = math::sigmoid(projected[heads.strength_at(head)]);
        let time_step = projected[heads.time_step_at(head)] + self.rates.row(1)[head];
        let decay = math::delta_decay(self.rates.row(0)[head], time_step);

        let by_key = transposed_product(matrix, &key);
        let by_query = transposed_product(matrix, &query);
        let mut delta = vec![0.0; heads.value_dim];
        for column in 0..heads.value_dim {
            delta[column] = strength * (-decay).mul_add(by_key[column], value[column]);
            out[column] = overlap.mul_add(delta[column], decay * by_query[column]);
        }
        Update { key, delta, decay }
    }
}

/// Applies a recurrence's tokens to each of its matrices. `evaluate` gives the update of a row and a value head.
fn run_recurrence(
    plan: &RecurrencePlan,
    state: &mut State<'_>,
    mut evaluate: impl FnMut(usize, usize, &[f32]) -> Update,
) {
    let heads = state.heads;
    let initial = read_snapshot(state, plan.recurrence.initial);
    let mut stored = read_snapshot(state, plan.recurrence.stored.map(|(_, block)| block));
    for head in 0..heads.value {
        // The initial matrix, and then the one after each token.
        let mut matrices = vec![initial[heads.snapshot_matrix(head)].to_vec()];
        for token in 0..plan.row_tokens().end {
            let matrix = &matrices[plan.parent(token).map_or(0, |parent| parent + 1)];
            let update = match plan.recurrence.replayed.get(token) {
                Some(entry) => Update::read(state.log.entry(*entry), heads, head),
                None => evaluate(plan.row(token), head, matrix),
            };
            if let Some(entry) = plan.entry(token) {
                update.write(state.log.entry_mut(entry), heads, head);
            }
            matrices.push(update.applied_to(matrix));
        }
        if let Some(tokens) = plan.stored_tokens() {
            stored[heads.snapshot_matrix(head)].copy_from_slice(&matrices[tokens]);
        }
    }
    if let Some((_, block)) = plan.recurrence.stored {
        write_snapshot(state, block, &stored);
    }
}

impl RecurrentOps for Reference {
    fn causal_conv(
        &self,
        projected: &Rows,
        weight: &Rows,
        step: &Batch,
        state: &mut State<'_>,
        out: &mut Rows,
    ) {
        let heads = state.heads;
        out.resize(projected.len).fill(0.0);
        for plan in RecurrencePlan::all(step) {
            let initial = read_snapshot(state, plan.recurrence.initial);
            for token in plan.row_tokens() {
                let row = plan.row(token);
                let sums = out.entry_mut(row);
                let window = plan.window(Some(token));
                for (tap, source) in window[..heads.conv_size].iter().rev().enumerate() {
                    let values = channels(*source, projected.values(), &initial, state);
                    for (channel, sum) in sums.iter_mut().enumerate() {
                        *sum = weight.row(tap)[channel].mul_add(values[channel], *sum);
                    }
                }
                sums.iter_mut().for_each(|sum| *sum = math::silu(*sum));
                if let Some(entry) = plan.entry(token) {
                    let own = &projected.row(row)[..heads.channels()];
                    state.log.entry_mut(entry)[..own.len()].copy_from_slice(own);
                }
            }
            store_window(&plan, projected.values(), state);
        }
    }

    fn gated_delta_rule(
        &self,
        qkv: &mut Rows,
        projected: &Rows,
        rates: &Rows,
        step: &Batch,
        state: &mut State<'_>,
        out: &mut Rows,
    ) {
        let heads = state.heads;
        let inputs = Inputs { heads, qkv, projected, rates };
        out.resize(qkv.len);
        for plan in RecurrencePlan::all(step) {
            run_recurrence(&plan, state, |row, head, matrix| {
                inputs.evaluate(
                    row,
                    head,
                    matrix,
                    &mut out.entry_mut(row)[head * heads.value_dim..],
                )
            });
        }
    }

    fn store_snapshots(&self, step: &Batch, state: &mut State<'_>) {
        for plan in RecurrencePlan::all(step) {
            store_window(&plan, &[], state);
            run_recurrence(&plan, state, |_, _, _| panic!("the recurrences have no rows"));
        }
    }

    fn gated_norm(
        &self,
        x: &Rows,
        projected: &Rows,
        heads: DeltaHeads,
        weight: &Rows,
        eps: f32,
        out: &mut Rows,
    ) {
        for (row, out) in out.resize_rows(x.len).enumerate() {
            out.copy_from_slice(x.row(row));
            out.chunks_mut(heads.value_dim).for_each(|head| normalise(head, weight.row(0), eps));
            let gates = &projected.row(row)[heads.channels()..];
            out.iter_mut().zip(gates).for_each(|(out, gate)| *out = math::gated(*gate, *out));
        }
    }

    fn sigmoid_gate(&self, x: &Rows, gate: &Rows, out: &mut Rows) {
        for (at, out) in out.resize(x.len).iter_mut().enumerate() {
            *out = x.values()[at] * math::sigmoid(gate.values()[at]);
        }
    }
}
