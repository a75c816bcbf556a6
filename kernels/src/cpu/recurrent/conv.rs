//! The causal convolution, and the latest tokens' channels that a snapshot keeps for it.

use super::layer::Layer;
use crate::cpu::Cpu;
use crate::cpu::pool::Disjoint;
use crate::cpu::simd::vectorised;
use crate::host::Rows;
use crate::math;
use crate::recurrence_plan::Source;

/// Queries, keys and values.
const PARTS: usize = 3;

/// The channels of one key head in one of the [`PARTS`].
#[derive(Clone, Copy)]
struct Segment {
    key_head: usize,
    first_channel: usize,
    /// Where they start among all of the key head's channels.
    offset: usize,
    len: usize,
}

pub struct Conv<'a> {
    layer: &'a Layer<'a>,
    projected: &'a [f32],
    /// Stands for a segment of a snapshot that is absent.
    zeros: Vec<f32>,
}

impl<'a> Conv<'a> {
    pub fn new(layer: &'a Layer<'a>, projected: &'a [f32]) -> Self {
        Self { layer, projected, zeros: vec![0.0; layer.heads.head_channels()] }
    }

    #[inline(always)]
    fn segment(&self, key_head: usize, part: usize) -> Segment {
        let heads = self.layer.heads;
        let channels = &heads.channels_of(key_head)[part];
        let offset = part * heads.key_dim;
        Segment { key_head, first_channel: channels.start, offset, len: channels.len() }
    }

    /// A token's values before the convolution.
    ///
    /// # Safety
    /// No task may be writing them.
    #[inline(always)]
    unsafe fn values(&self, recurrence: usize, source: Source, segment: Segment) -> &[f32] {
        let Layer { heads, snapshots, log, .. } = self.layer;
        let Segment { key_head, first_channel, offset, len } = segment;
        match source {
            Source::Row(row) => {
                &self.projected[row * heads.projected_width() + first_channel..][..len]
            }
            Source::Entry(entry) => {
                let at = entry * heads.log_width() + first_channel;
                // SAFETY: the caller vouches that nothing writes them.
                unsafe { log.read(at..at + len) }
            }
            Source::Snapshot(back) => {
                let at = heads.snapshot_window_at(key_head, back) + offset;
                // SAFETY: as above.
                unsafe { snapshots[recurrence].initial(at..at + len) }.unwrap_or(&self.zeros[..len])
            }
        }
    }

    /// Sets the rows of `out`, and logs their channels.
    pub fn convolve(&self, cpu: &Cpu, weight: &Rows, out: &mut [f32]) {
        let rows = out.len() / self.layer.heads.channels();
        let out = &Disjoint::new(out);
        cpu.pool.for_each(rows * PARTS, |task| {
            vectorised!(cpu.vectors, |simd| self.convolve_part(
                task / PARTS,
                task % PARTS,
                weight,
                out
            ));
        });
    }

    #[inline(always)]
    fn convolve_part(&self, row: usize, part: usize, weight: &Rows, out: &Disjoint<'_, f32>) {
        let Layer { heads, step, log, .. } = self.layer;
        let recurrence = step.recurrence_of_row[row];
        let plan = &step.recurrences[recurrence];
        let token = plan.token(row);
        let window = plan.window(Some(token));
        for key_head in 0..heads.key {
            let segment = self.segment(key_head, part);
            let at = row * heads.channels() + segment.first_channel;
            // SAFETY: each part of each row belongs to one task.
            let sums = unsafe { out.get(at..at + segment.len) };
            sums.fill(0.0);
            let mut values = &[][..];
            for (tap, source) in window[..heads.conv_size].iter().rev().enumerate() {
                // SAFETY: these tasks write no snapshot, and no entry that is replayed.
                values = unsafe { self.values(recurrence, *source, segment) };
                let weights = &weight.row(tap)[segment.first_channel..];
                for (sum, (weight, value)) in sums.iter_mut().zip(weights.iter().zip(values)) {
                    *sum = weight.mul_add(*value, *sum);
                }
            }
            for sum in sums {
                *sum = math::silu(*sum);
            }
            if let Some(entry) = plan.entry(token) {
                let at = entry * heads.log_width() + segment.first_channel;
                // SAFETY: each logged entry belongs to one row, and none is replayed.
                unsafe { log.get(at..at + segment.len) }.copy_from_slice(values);
            }
        }
    }

    /// Writes all of each stored snapshot but its matrices. No row reads the initial ones any more.
    pub fn store_windows(&self, cpu: &Cpu) {
        let Layer { heads, step, .. } = self.layer;
        let stores = step.recurrences.iter().enumerate();
        let stores = stores.filter_map(|(index, plan)| Some((index, plan.stored_tokens()?)));
        let stores = Vec::from_iter(stores);
        cpu.pool.for_each(stores.len() * heads.key, |task| {
            let (recurrence, tokens) = stores[task / heads.key];
            self.store_window(recurrence, tokens, task % heads.key);
        });
    }

    fn store_window(&self, recurrence: usize, tokens: usize, key_head: usize) {
        let Layer { heads, step, snapshots, .. } = self.layer;
        let window = step.recurrences[recurrence].window(tokens.checked_sub(1));
        // The page may be the initial one, so all is read before any is written.
        let mut values = Vec::with_capacity(heads.conv_size * heads.head_channels());
        for source in &window[..heads.conv_size - 1] {
            for part in 0..PARTS {
                // SAFETY: this task alone has the key head's part of the snapshots, and none writes the log.
                values.extend(unsafe {
                    self.values(recurrence, *source, self.segment(key_head, part))
                });
            }
        }
        let range = heads.snapshot_window_at(key_head, 0)..heads.snapshot_padding(key_head).end;
        values.resize(range.len(), 0.0);
        // SAFETY: as above.
        unsafe { snapshots[recurrence].stored(range) }.copy_from_slice(&values);
    }
}
