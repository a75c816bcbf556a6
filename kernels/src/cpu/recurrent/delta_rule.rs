//! The gated delta rule. A task takes one strip of one value head through all tokens of one recurrence.
//!
//! A token's update waits for the pass of the next row, so a row costs one pass however many entries are replayed
//! before it, and a leaf of a tree is never applied.

use std::cell::RefCell;
use std::ops::Range;

use super::layer::Layer;
use super::snapshots::Snapshots;
use super::strip::{COLUMNS, Line, Pass, Products, Update};
use crate::MAX_DELTA_DIM;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::{Simd, prefetch, vectorised};
use crate::cpu::{Cpu, rowwise};
use crate::host::Rows;
use crate::math::{self, L2_NORM_EPS, LANES};
use crate::recurrence_plan::RecurrencePlan;

/// Rows lie too far apart for the hardware to prefetch them, so a task does, so many ahead.
const ROWS_AHEAD: usize = 2;

/// What a row has for one value head.
#[derive(Clone, Copy, Default)]
struct Gates {
    decay: f32,
    strength: f32,
    /// The product of its query and its key.
    overlap: f32,
}

/// The step's rows, with their queries and keys normalised.
#[derive(Default)]
pub struct Inputs<'a> {
    qkv: &'a [f32],
    /// For each row and value head.
    gates: Vec<Gates>,
}

#[inline(always)]
fn normalise(x: &mut [f32], factor: f32) {
    let scale = 1.0 / (rowwise::lane_sum(x, |x| x * x) + L2_NORM_EPS).sqrt();
    for x in x {
        *x = *x * scale * factor;
    }
}

impl<'a> Inputs<'a> {
    /// Also logs the keys and the decays.
    pub fn prepare(
        cpu: &Cpu,
        layer: &Layer<'_>,
        qkv: &'a mut Rows,
        projected: &Rows,
        rates: &Rows,
    ) -> Self {
        let heads = layer.heads;
        let mut gates = vec![Gates::default(); qkv.len * heads.value];
        let rows = Disjoint::new(qkv.resize(qkv.len));
        cpu.pool.for_chunks(&mut gates, heads.value, |row, gates| {
            // SAFETY: each row belongs to one task.
            let qkv = unsafe { rows.get(row * heads.channels()..(row + 1) * heads.channels()) };
            let projected = projected.row(row);
            vectorised!(cpu.vectors, |simd| prepare_row(layer, qkv, projected, rates, gates));
            let plan = &layer.step.recurrences[layer.step.recurrence_of_row[row]];
            let Some(entry) = plan.entry(plan.token(row)) else { return };
            let at = entry * heads.log_width();
            // SAFETY: each logged entry belongs to one row.
            let entry = unsafe { layer.log.get(at..at + heads.log_width()) };
            let keys = &qkv[heads.key_width()..][..heads.key_width()];
            entry[heads.log_key_at(0)..][..keys.len()].copy_from_slice(keys);
            for (head, gates) in gates.iter().enumerate() {
                entry[heads.log_decay_at(head)] = gates.decay;
            }
        });
        Self { qkv: qkv.values(), gates }
    }
}

#[inline(always)]
fn prepare_row(
    layer: &Layer<'_>,
    qkv: &mut [f32],
    projected: &[f32],
    rates: &Rows,
    gates: &mut [Gates],
) {
    let heads = layer.heads;
    let (queries, keys) = qkv.split_at_mut(heads.key_width());
    let pairs = queries.chunks_mut(heads.key_dim).zip(keys.chunks_mut(heads.key_dim));
    for ((query, key), gates) in pairs.zip(gates.chunks_mut(heads.group())) {
        normalise(query, heads.query_scale());
        normalise(key, 1.0);
        let overlap = rowwise::dot(query, key);
        gates.iter_mut().for_each(|gates| gates.overlap = overlap);
    }
    for (head, gates) in gates.iter_mut().enumerate() {
        let time_step = projected[heads.time_step_at(head)] + rates.row(1)[head];
        gates.decay = math::delta_decay(rates.row(0)[head], time_step);
        gates.strength = math::sigmoid(projected[heads.strength_at(head)]);
    }
}

/// Room for a task's two strips.
#[repr(align(64))]
struct Scratch([Line; 2 * MAX_DELTA_DIM]);

thread_local! {
    static SCRATCH: RefCell<Box<Scratch>> = RefCell::new(Box::new(Scratch([[0.0; COLUMNS]; _])));
}

pub struct DeltaRule<'a> {
    pub layer: &'a Layer<'a>,
    pub inputs: Inputs<'a>,
    pub out: Disjoint<'a, f32>,
}

impl DeltaRule<'_> {
    pub fn run(&self, cpu: &Cpu) {
        let Layer { heads, step, snapshots, .. } = self.layer;
        let strips = heads.value_dim.div_ceil(COLUMNS);
        let recurrences = step.recurrences.len();
        // Heads vary slowest, so that each thread's share has long and short sequences alike.
        cpu.pool.for_each(heads.value * recurrences * strips, |index| {
            let first_column = index % strips * COLUMNS;
            let recurrence = index / strips % recurrences;
            let task = Task {
                rule: self,
                plan: &step.recurrences[recurrence],
                snapshots: &snapshots[recurrence],
                head: index / strips / recurrences,
                columns: first_column..heads.value_dim.min(first_column + COLUMNS),
            };
            SCRATCH.with_borrow_mut(|scratch| {
                vectorised!(cpu.vectors, |simd| task.run(simd, scratch))
            });
        });
    }
}

/// A strip's state: the one at `start`, with the `pending` updates applied.
struct State<'a> {
    start: Start<'a>,
    pending: Vec<Update<'a>>,
    /// What the latest pass wrote.
    working: &'a mut [Line],
    /// The state after the plan's trunk, once that has passed.
    trunk: &'a mut [Line],
}

#[derive(Clone, Copy)]
enum Start<'a> {
    Snapshot(&'a [Line]),
    Working,
    Trunk,
}

impl State<'_> {
    /// Brings `working` up to date, and multiplies it by `key` and `query`.
    #[inline(always)]
    fn pass<S: Simd>(&mut self, simd: S, key: &[f32], query: &[f32]) -> Products<Line> {
        let from = match self.start {
            Start::Snapshot(lines) => Some(lines),
            Start::Working => None,
            Start::Trunk => Some(&*self.trunk),
        };
        let products =
            Pass { from, to: self.working, updates: &self.pending, key, query }.run(simd);
        self.start = Start::Working;
        self.pending.clear();
        products
    }
}

struct Task<'a> {
    rule: &'a DeltaRule<'a>,
    plan: &'a RecurrencePlan,
    snapshots: &'a Snapshots<'a>,
    head: usize,
    columns: Range<usize>,
}

/// A strip's values, with zeros for the columns that a narrow one lacks.
#[inline(always)]
fn padded(values: &[f32]) -> Line {
    values.try_into().unwrap_or_else(|_| {
        let mut line = [0.0; COLUMNS];
        line[..values.len()].copy_from_slice(values);
        line
    })
}

/// The inverse of [`padded`]. A whole line's length is a constant, which spares it a call.
#[inline(always)]
fn write_line(line: &Line, to: &mut [f32]) {
    match <&mut Line>::try_from(&mut *to) {
        Ok(to) => *to = *line,
        Err(_) => to.copy_from_slice(&line[..to.len()]),
    }
}

impl<'a> Task<'a> {
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, scratch: &'a mut Scratch) {
        let plan = self.plan;
        let mut state = self.initial_state(scratch);
        self.store_if_due(simd, 0, &mut state);
        for token in 0..plan.row_tokens().end {
            let update = match plan.recurrence.replayed.get(token) {
                Some(entry) => self.logged_update(*entry),
                None => self.evaluate(simd, token, &mut state),
            };
            state.pending.push(update);
            self.store_if_due(simd, token + 1, &mut state);
        }
    }

    /// Where the strip lies in a snapshot.
    fn snapshot_range(&self) -> Range<usize> {
        let heads = self.rule.layer.heads;
        let matrix = heads.snapshot_matrix(self.head).start;
        matrix + self.columns.start * heads.key_dim..matrix + self.columns.end * heads.key_dim
    }

    #[inline(always)]
    fn initial_state(&self, scratch: &'a mut Scratch) -> State<'a> {
        let lines = self.rule.layer.heads.key_dim;
        let (working, trunk) = scratch.0[..2 * lines].split_at_mut(lines);
        let mut start = Start::Working;
        // SAFETY: this task alone has the strip, and its first pass ends this use before it stores the strip.
        match unsafe { self.snapshots.initial(self.snapshot_range()) } {
            Some(values) if self.columns.len() == COLUMNS => {
                start = Start::Snapshot(values.as_chunks().0)
            }
            Some(values) => {
                let narrow = values.chunks(self.columns.len());
                working.iter_mut().zip(narrow).for_each(|(line, values)| *line = padded(values));
            }
            None => working.fill([0.0; COLUMNS]),
        }
        let pending = Vec::with_capacity(self.plan.recurrence.replayed.len() + 1);
        State { start, pending, working, trunk }
    }

    /// Stores the strip if the snapshot takes in just so many `tokens`.
    #[inline(always)]
    fn store_if_due<S: Simd>(&self, simd: S, tokens: usize, state: &mut State<'a>) {
        if self.plan.stored_tokens() != Some(tokens) {
            return;
        }
        let unused = &[0.0; MAX_DELTA_DIM];
        state.pass(simd, unused, unused);
        // SAFETY: this task alone has the strip, and no longer reads the initial one.
        let stored = unsafe { self.snapshots.stored(self.snapshot_range()) };
        for (line, to) in state.working.iter().zip(stored.chunks_mut(self.columns.len())) {
            write_line(line, to);
        }
    }

    /// Where the log has the strip's deltas of an entry.
    #[inline(always)]
    fn delta_range(&self, entry: usize) -> Range<usize> {
        let heads = self.rule.layer.heads;
        let at = entry * heads.log_width() + heads.log_delta_at(self.head);
        at + self.columns.start..at + self.columns.end
    }

    #[inline(always)]
    fn logged_update(&self, entry: usize) -> Update<'a> {
        let Layer { heads, log, .. } = self.rule.layer;
        let key_at = entry * heads.log_width() + heads.log_key_at(self.head / heads.group());
        let decay_at = entry * heads.log_width() + heads.log_decay_at(self.head);
        // SAFETY: these tasks write only deltas, and each only those of its own strip.
        let read = |range| unsafe { log.read(range) };
        let key = read(key_at..key_at + heads.key_dim);
        let delta = read(self.delta_range(entry));
        // The log has left the caches since the last step, and the next tasks want the next strip and the next head.
        prefetch_ahead(delta, 2 * COLUMNS);
        if self.columns.start == 0 {
            prefetch_ahead(key, heads.key_dim);
        }
        Update { key, delta: padded(delta), decay: read(decay_at..decay_at + 1)[0] }
    }

    /// Writes a row's output, and returns its update.
    #[inline(always)]
    fn evaluate<S: Simd>(&self, simd: S, token: usize, state: &mut State<'a>) -> Update<'a> {
        let DeltaRule { layer, inputs, out } = self.rule;
        let heads = layer.heads;
        let plan = self.plan;
        let row = plan.row(token);
        let qkv = &inputs.qkv[row * heads.channels()..];
        let [query, key, _] = heads.channels_of(self.head / heads.group());
        let query = &qkv[query];
        let key = &qkv[key];
        let value = &qkv[heads.value_at(self.head)..][self.columns.clone()];
        let at = row * heads.value_width() + self.head * heads.value_dim;
        // SAFETY: this task alone has these columns of its recurrence's rows.
        let out = unsafe { out.get(at + self.columns.start..at + self.columns.end) };
        if token + ROWS_AHEAD < plan.row_tokens().end {
            for values in [query, key, value] {
                prefetch_ahead(values, ROWS_AHEAD * heads.channels());
            }
            prefetch_ahead(out, ROWS_AHEAD * heads.value_width());
        }

        if plan.starts_branch(token) {
            state.start = Start::Trunk;
            state.pending.clear();
            let entries = plan.branch(token).filter_map(|ancestor| plan.entry(ancestor));
            state.pending.extend(entries.map(|entry| self.logged_update(entry)));
            state.pending.reverse();
        }
        let Products { by_key, by_query } = state.pass(simd, key, query);
        if token == plan.trunk {
            std::mem::swap(&mut state.working, &mut state.trunk);
            state.start = Start::Trunk;
        }

        let Gates { decay, strength, overlap } = inputs.gates[row * heads.value + self.head];
        let value = padded(value);
        let mut delta = [0.0; COLUMNS];
        let mut output = [0.0; COLUMNS];
        for column in 0..COLUMNS {
            delta[column] = strength * (-decay).mul_add(by_key[column], value[column]);
            output[column] = overlap.mul_add(delta[column], decay * by_query[column]);
        }
        write_line(&output, out);
        if let Some(entry) = plan.entry(token) {
            // SAFETY: this task alone has these columns of its recurrence's entries.
            write_line(&delta, unsafe { layer.log.get(self.delta_range(entry)) });
        }
        Update { key, delta, decay }
    }
}

/// Asks for what lies `distance` values after each of the `values`.
#[inline(always)]
fn prefetch_ahead(values: &[f32], distance: usize) {
    for vector in values.chunks(LANES) {
        prefetch(vector.as_ptr().wrapping_add(distance).cast());
    }
}
