//! Sampling in two launches, whatever the requests ask for. `scan_logits.cu` spreads each row over
//! many blocks, and `sample.cu` draws from what they found.

use std::sync::Arc;

use super::Cuda;
use super::driver::Memory;
use super::launch::arguments;
use super::limits::{SEGMENT_BYTES, SEGMENT_LOGITS};
use super::rows::{Rows, covered, stride};
use super::step::Step;
use super::stream_context::StreamContext;
use crate::{DeviceError, Dtype};

/// Blocks of the scan for each multiprocessor: several waves, so that the last one leaves little idle.
/// More would only repeat the reading of a request's edits, which each of its blocks does.
const SCAN_BLOCKS: usize = 32;

/// Slots for sampled tokens.
pub struct SampledTokens {
    pub(super) memory: Arc<Memory>,
    pub(super) slots: usize,
    /// A row of changed logits for each slot, made for the first sample requests.
    shaped: Option<Rows>,
    /// A row of segments for each slot, made for the first logits of each width. A draft's may be
    /// wider than the target's, whose graphs have to stay valid.
    segments: Vec<Rows>,
}

/// The 32-bit words that the segments of a row of logits take.
fn segment_words(logits: usize) -> usize {
    logits.div_ceil(SEGMENT_LOGITS) * SEGMENT_BYTES / size_of::<u32>()
}

impl SampledTokens {
    pub(super) fn new(memory: Arc<Memory>, slots: usize) -> Self {
        Self { memory, slots, shaped: None, segments: Vec::new() }
    }

    /// What the first sample requests allocate.
    pub(super) fn scratch_bytes(slots: usize, logits: usize) -> usize {
        covered(slots) * (stride(logits) + stride(segment_words(logits))) * size_of::<f32>()
    }

    /// The rows for shaped logits, and those for segments.
    fn scratch(
        &mut self,
        stream_context: &mut StreamContext,
        logits: usize,
        vocab: usize,
    ) -> Result<[&Rows; 2], DeviceError> {
        let mut rows = |width| Rows::new(stream_context, self.slots, width, Dtype::F32);
        let kept = self.shaped.take().filter(|shaped| shaped.width >= vocab);
        let shaped = self.shaped.insert(kept.map_or_else(|| rows(vocab), Ok)?);
        let words = segment_words(logits);
        let fitting = self.segments.iter().position(|segments| segments.width >= words);
        let index = fitting.unwrap_or(self.segments.len());
        if fitting.is_none() {
            self.segments.push(rows(words)?);
        }
        Ok([shaped, &self.segments[index]])
    }
}

impl Cuda {
    pub(super) fn launch_sampling(
        &self,
        logits: &Rows,
        vocab: usize,
        step: &Step,
        sampled: &mut SampledTokens,
    ) -> Result<(), DeviceError> {
        assert!(
            step.requests <= logits.len.min(sampled.slots) && step.limits.slot <= sampled.slots
        );
        assert!((1..=logits.width).contains(&vocab) && step.limits.given <= vocab);
        let mut stream_context = self.stream_context.lock();
        let tokens = Arc::clone(&sampled.memory);
        let [shaped, segments] = sampled.scratch(&mut stream_context, logits.width, vocab)?;
        let segments_stride = segments.stride() * size_of::<u32>() / SEGMENT_BYTES;
        let rows = covered(step.requests);
        let row_segments = logits.width.div_ceil(SEGMENT_LOGITS);

        let scan = &self.common.scan_logits;
        let warps = row_segments.min(scan.threads as usize / 32);
        let most_blocks = SCAN_BLOCKS * self.gpu().multiprocessors;
        let warp_segments = (rows * row_segments).div_ceil(most_blocks * warps).max(1);
        let row_blocks = row_segments.div_ceil(warps * warp_segments);
        let arguments = arguments![
            &step.records,
            &step.logits_edit_lists,
            row_blocks,
            logits.fp32(),
            logits.stride(),
            logits.width,
            vocab,
            shaped.fp32(),
            shaped.stride(),
            segments.fp32(),
            segments_stride,
        ];
        stream_context.record(scan, [rows * row_blocks, 32 * warps], arguments);

        // The threads fix the order of a row's sums, so they depend on its width alone.
        let threads = (32 * row_segments).min(self.common.sample.threads as usize);
        let arguments = arguments![
            &step.records,
            logits.fp32(),
            logits.stride(),
            logits.width,
            vocab,
            shaped.fp32(),
            shaped.stride(),
            segments.fp32(),
            segments_stride,
            &tokens,
        ];
        stream_context.record(&self.common.sample, [rows, threads], arguments);
        Ok(())
    }
}
