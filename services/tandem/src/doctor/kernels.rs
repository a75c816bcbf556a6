//! Times each kernel alone, on random values.

use tandem_domain::{BlockId, Blocks, NoiseKey, Sampler, Sampling, TokenId};
use tandem_kernels::conformance::{Weight, noise};
use tandem_kernels::{
    Backend, Batch, DeviceError, Dtype, Feed, Format, HostMatrix, KvShape, KvStore,
};
use tandem_model::Config;

use super::yardstick::{Yardstick, seconds};
use super::{Section, Subject};

/// Calls in a row of a kernel that takes microseconds.
const CALLS: usize = 8;
/// Sequences in a busy step.
const SEQUENCES: usize = 16;

struct Timer<'a> {
    subject: &'a Subject,
    bandwidth: f64,
    section: &'a mut Section,
}

/// Returns the speed of a layer's products in prefill, as a share of the rival's.
pub fn time<B: Yardstick>(
    backend: &B,
    subject: &Subject,
    bandwidth: f64,
    section: &mut Section,
) -> Result<Option<f64>, DeviceError> {
    let mut timer = Timer { subject, bandwidth, section };
    let [layer @ .., logits] = subject.weights();
    // Each on a queue of its own, which takes its graphs and their memory with it.
    let prefills = layer.map(|weight| timer.product(&backend.fork()?, weight, true));
    let prefills = prefills.into_iter().collect::<Result<Vec<_>, _>>()?;
    timer.product(&backend.fork()?, logits, false)?;
    timer.attention(&backend.fork()?)?;
    timer.rowwise(&backend.fork()?)?;
    let sum =
        |which: usize| prefills.iter().map(|pair| Some(pair.as_ref()?[which])).sum::<Option<f64>>();
    Ok(sum(1).zip(sum(0)).map(|(rival, ours)| rival / ours))
}

fn random_rows<B: Backend>(backend: &B, rows: usize, width: usize) -> Result<B::Rows, DeviceError> {
    let values = noise(rows * width * Dtype::Bf16.bytes());
    let values = values.chunks(2).map(|value| 32.0 * Dtype::Bf16.weight(value));
    backend.upload(&Vec::from_iter(values), width)
}

/// `sequences` sequences with blocks of their own, each with `rows` rows that end at `context`.
pub fn batch(sequences: usize, rows: usize, context: usize, sampling: Sampling) -> Batch {
    let (mut batch, blocks) = (Batch::default(), Blocks::covering(context).0);
    for sequence in 0..sequences {
        let table = (sequence * blocks..).take(blocks).map(|block| BlockId(block as u32));
        let feeds = (0..rows).map(|row| Feed::Token(TokenId(row as u32 % 100)));
        batch.push(context - rows, feeds, &Vec::from_iter(table));
        let sampler = Sampler { sampling, key: NoiseKey(sequence as u64), top_logprobs: 0 };
        batch.draw(sampler, sequence * rows..(sequence + 1) * rows);
    }
    batch
}

/// Fills a pool, whose content is otherwise undefined.
pub fn fill(kv: &dyn KvStore) -> Result<(), DeviceError> {
    let blocks: Vec<_> = (0..kv.shape().blocks.0 as u32).map(BlockId).collect();
    let pages = noise(blocks.len() * kv.page_bytes());
    (0..kv.shape().layers).try_for_each(|layer| kv.write(layer, &blocks, &pages))
}

impl Timer<'_> {
    fn streaming(&mut self, label: &str, seconds: f64, bytes: usize, more: &str) {
        let share = 100.0 * bytes as f64 / seconds / self.bandwidth;
        self.section
            .line(label, format!("{:9.1} us  {share:3.0}% of bandwidth{more}", seconds * 1e6));
    }

    fn computing(&mut self, label: &str, seconds: f64, operations: usize, more: &str) {
        let rate = operations as f64 / seconds / 1e12;
        self.section.line(label, format!("{:9.1} us  {rate:.2} TFLOP/s{more}", seconds * 1e6));
    }

    /// With `prefills`, returns its seconds for a prefill's rows and the rival's, if it has one.
    fn product<B: Yardstick>(
        &mut self,
        backend: &B,
        (name, Weight { format, inputs, outputs, is_gated }): (&str, Weight),
        prefills: bool,
    ) -> Result<Option<[f64; 2]>, DeviceError> {
        let (values, dtype) = (noise(outputs * format.row_bytes(inputs)), format.operands());
        let part = HostMatrix::new(format, inputs, &values);
        let parts = vec![part; 1 + usize::from(is_gated)];
        let bytes = values.len() * parts.len();
        // Copies take turns, so that none is read from a cache.
        let pack =
            |_| if is_gated { backend.gated_matrix(part, part) } else { backend.matrix(&parts) };
        let copies =
            (0..self.subject.uncached.div_ceil(bytes)).map(pack).collect::<Result<Vec<_>, _>>()?;
        let (prefill, norm) = (self.subject.prefill, random_rows(backend, 1, inputs)?);
        let mut compared = None;
        for rows in
            [1, 8, (prefill / 8).max(16), prefill].into_iter().take(if prefills { 4 } else { 2 })
        {
            let mut x = backend.operands(rows, inputs, dtype)?;
            let mut out =
                backend.operands(rows, outputs, if is_gated { dtype } else { Dtype::F32 })?;
            backend.rms_norm(&random_rows(backend, rows, inputs)?, &norm, 1e-5, &mut x);
            let mut time =
                || seconds(backend, copies.len(), |i| backend.product(&x, &copies[i], &mut out));
            let (ours, mut more) = (time()?, String::new());
            let mut best = 0.9 * ours;
            for (way, name) in backend.ways().into_iter().enumerate() {
                backend.force(Some(way));
                let forced = time()?;
                if forced < best {
                    (best, more) = (forced, format!(" (as {name}: {:.1} us)", forced * 1e6));
                }
            }
            backend.force(None);

            let label = format!("{name}, {rows} row{}", if rows == 1 { "" } else { "s" });
            if rows < prefill {
                self.streaming(&label, ours, bytes, &more);
                continue;
            }
            let result = (!is_gated).then(|| backend.download(&out)).transpose()?;
            if let Some(rival) = backend.best_product((&x, rows), &parts, result.as_deref())? {
                more = format!(", {:.0}% of {}{more}", 100.0 * rival / ours, B::RIVAL);
                compared = Some([ours, rival]);
            }
            self.computing(&label, ours, 2 * rows * bytes / dtype.bytes(), &more);
        }
        Ok(compared)
    }

    fn attention<B: Backend>(&mut self, backend: &B) -> Result<(), DeviceError> {
        let (Config { heads, context, .. }, prefill) =
            (self.subject.config.clone(), self.subject.prefill);
        let blocks = Blocks(SEQUENCES * Blocks::covering(context).0);
        let (shape, queries) = (KvShape { layers: 2, heads, blocks }, heads.query * heads.dim);
        let (kv, angles) = (backend.kv(shape)?, random_rows(backend, context, heads.dim)?);
        fill(&kv)?;
        let mut step = backend.step(prefill, context, shape)?;
        let mut out = backend.operands(prefill, queries, Dtype::Bf16)?;
        for (sequences, rows) in [(1, 1), (SEQUENCES, 1), (1, prefill)] {
            let mut qkv = random_rows(backend, sequences * rows, heads.qkv_width())?;
            backend.stage(&batch(sequences, rows, context, Sampling::GREEDY), &mut step);
            let time = seconds(backend, 2, |layer| {
                backend.attend(&qkv, &step, &kv, layer, None, &mut out)
            })?;
            let label = format!("attention, {sequences} x {rows} at {context}");
            if rows == 1 {
                self.streaming(
                    &label,
                    time,
                    sequences * kv.page_bytes() * blocks.0 / SEQUENCES,
                    "",
                );
                continue;
            }
            self.computing(&label, time, 4 * rows * (context - rows / 2) * queries, "");
            let store = |_| backend.rope_and_store(&mut qkv, &angles, &step, &kv, 0);
            let time = format!("{:9.1} us", seconds(backend, CALLS, store)? * 1e6);
            self.section.line(&format!("RoPE and KV write, {rows} rows"), time);
        }
        Ok(())
    }

    /// The kernels that take one row each, at one row, where they are all latency.
    fn rowwise<B: Backend>(&mut self, backend: &B) -> Result<(), DeviceError> {
        let Config { width, heads, embeddings, .. } = self.subject.config;
        let mut step = backend.step(1, 16, KvShape { layers: 1, heads, blocks: Blocks(1) })?;
        let (mut picks, bytes) = (backend.picks(1)?, &noise(2 * width));
        let table = backend.matrix(&[HostMatrix::new(Format::BF16, width, bytes)])?;
        let (x, logits) = (random_rows(backend, 1, width)?, random_rows(backend, 1, embeddings)?);
        let mut out = backend.rows(1, width)?;
        let mut line =
            |label: &str, time: f64| self.section.line(label, format!("{:9.1} us", time * 1e6));

        backend.stage(&batch(1, 1, 1, Sampling::GREEDY), &mut step);
        line(
            "embedding, 1 row",
            seconds(backend, CALLS, |_| backend.embed(&table, &step, &picks, &mut out))?,
        );
        line("norm, 1 row", seconds(backend, CALLS, |_| backend.rms_norm(&x, &x, 1e-5, &mut out))?);
        line("gather, 1 row", seconds(backend, CALLS, |_| backend.gather(&x, &step, &mut out))?);
        let cut = Sampling { temperature: 0.8, top_k: 50, top_p: 0.9, min_p: 0.0 };
        for (label, sampling) in
            [("sampling, greedy", Sampling::GREEDY), ("sampling, top-k and top-p", cut)]
        {
            backend.stage(&batch(1, 1, 1, sampling), &mut step);
            line(
                label,
                seconds(backend, CALLS, |_| {
                    backend.sample(&logits, embeddings, &step, &mut picks)
                })?,
            );
        }
        Ok(())
    }
}
