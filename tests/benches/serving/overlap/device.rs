//! A backend with a queue that computes nothing, takes a fixed time for a step, and samples scripted texts.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tandem_domain::{Sampled, TokenId};
use tandem_kernels::cpu::Cpu;
use tandem_kernels::{Batch, Device, DeviceError, Epilogue, Heads, HostDevice, HostMatrix};
use tandem_kernels::{DeltaHeads, RecurrentOps, RecurrentState, Softmax, Weight};
use tandem_kernels::{KvDtype, KvShape, Ops, Queue, Router, RowSet, SampleRequest, SlotList};
use tandem_kernels::{LatentCache, LatentHeads, LatentOps};

use super::timeline::{QueueKind, Timeline};

/// The target's layers, which take nine tenths of a step. Its logits and sampling take the rest.
pub const LAYERS: usize = 32;
/// Every prompt has this length, so that a position says where in its script an answer is.
pub const PROMPT_TOKENS: usize = 64;
/// How often the draft's first choice is right, as for the default pair of models.
const ACCEPTANCE: f32 = 0.77;

type Matrix = <Cpu as Device>::Matrix;
type Experts = <Cpu as Device>::Experts;
type Routing = <Cpu as Device>::Routing;
type Rows = <Cpu as Device>::Rows;
type Kv = <Cpu as Device>::Kv;

#[derive(Clone)]
pub struct Simulated {
    /// Allocates the buffers, which are never touched.
    cpu: Cpu,
    step: Duration,
    /// An answer's noise key chooses its script.
    scripts: Arc<[Vec<TokenId>]>,
    timeline: Arc<Mutex<Timeline>>,
    kind: QueueKind,
}

impl Simulated {
    pub fn new(cpu: Cpu, step: Duration, scripts: Arc<[Vec<TokenId>]>, timeline: Timeline) -> Self {
        let timeline = Arc::new(Mutex::new(timeline));
        Self { cpu, step, scripts, timeline, kind: QueueKind::Target }
    }

    pub fn timeline(&self) -> MutexGuard<'_, Timeline> {
        self.timeline.lock().expect("nothing panics under this lock")
    }

    fn sample_one(&self, request: &SampleRequest) -> Sampled {
        let key = request.sampler.key.0;
        let script = &self.scripts[key as usize % self.scripts.len()];
        let right = script[request.position - PROMPT_TOKENS];
        if request.candidates == 0 {
            return Sampled { token: right, ..Sampled::default() };
        }
        let mut rng = fastrand::Rng::with_seed(key ^ request.position as u64);
        let mut tokens = [right, script[rng.usize(..script.len())]];
        tokens.rotate_left(usize::from(rng.f32() > ACCEPTANCE));
        let top = vec![(tokens[0], ACCEPTANCE.ln()), (tokens[1], (1.0 - ACCEPTANCE).ln())];
        Sampled { token: tokens[0], logprob: top[0].1, top, rank: 0 }
    }
}

impl Queue for Simulated {
    const LEAD: usize = 1;

    fn fork(&self) -> Result<Self, DeviceError> {
        Ok(self.clone())
    }

    fn fork_urgent(&self) -> Result<Self, DeviceError> {
        Ok(Self { kind: QueueKind::Draft, ..self.clone() })
    }

    /// As on a GPU, a larger pass is paced layer by layer.
    fn graph_rows(&self) -> &'static [usize] {
        &[256]
    }

    fn submit(&self) {
        self.timeline().submit(self.kind);
    }

    fn wait(&self, unfinished: usize) -> Result<(), DeviceError> {
        self.submit();
        let wait = self.timeline().retire(self.kind, unfinished);
        std::thread::sleep(wait);
        Ok(())
    }

    fn build_graph(&self) -> Result<(), DeviceError> {
        self.timeline().discard(self.kind);
        Ok(())
    }

    fn device_time(&self) -> Option<Duration> {
        Some(self.timeline().finished(self.kind))
    }

    fn now(&self) -> Instant {
        self.timeline().now()
    }
}

macro_rules! from_the_cpu {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$result, DeviceError> {
            self.cpu.$name($($argument),*)
        }
    )*};
}

impl Device for Simulated {
    type Matrix = Matrix;
    type Experts = Experts;
    type Routing = Routing;
    type Rows = Rows;
    type Kv = Kv;
    type Step = Batch;
    type SampledTokens = Vec<Sampled>;

    fn kv_dtype(&self) -> KvDtype {
        self.cpu.kv_dtype()
    }

    fn with_kv_dtype(self, dtype: KvDtype) -> Self {
        Self { cpu: self.cpu.with_kv_dtype(dtype), ..self }
    }

    fn kind(&self) -> &str {
        "simulated"
    }

    fn describe(&self) -> String {
        format!("a simulated device of {:?} a step", self.step)
    }

    fn page_bytes(&self, heads: Heads) -> usize {
        self.cpu.page_bytes(heads)
    }

    from_the_cpu! {
        matrix(parts: &[HostMatrix<'_>]) -> Matrix;
        gated_matrix(gate: HostMatrix<'_>, up: HostMatrix<'_>) -> Matrix;
        experts(count: usize, weight: Weight) -> Experts;
        pack_expert(experts: &mut Experts, index: usize, parts: &[HostMatrix<'_>]) -> ();
        routing(rows: usize, router: Router) -> Routing;
        rows(capacity: usize, width: usize) -> Rows;
        upload(values: &[f32], width: usize) -> Rows;
        kv(shape: KvShape) -> Kv;
        states(shape: KvShape) -> Kv;
        sampled_tokens(slots: usize) -> Vec<Sampled>;
        download(rows: &Rows) -> Vec<f32>;
    }

    fn step(&self, _: usize, _: usize, _: KvShape) -> Result<Batch, DeviceError> {
        Ok(Batch::default())
    }

    fn read_sampled(
        &self,
        sampled: &Vec<Sampled>,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError> {
        self.wait(0).map(|()| sampled[..count].to_vec())
    }

    fn start_read(&self, _: &Vec<Sampled>, _: usize) {
        let mut timeline = self.timeline();
        timeline.start_read(self.kind);
        timeline.usage.steps += 1;
    }

    fn finish_read(
        &self,
        sampled: &Vec<Sampled>,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError> {
        let later = self.timeline().pieces_after_read(self.kind);
        self.wait(later).map(|()| sampled[..count].to_vec())
    }
}

impl HostDevice for Simulated {
    fn for_each_row(
        &self,
        values: &mut [f32],
        width: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.cpu.for_each_row(values, width, task);
    }
}

macro_rules! taking_no_time {
    ($($name:ident($($type:ty),*);)*) => {$(
        fn $name(&self, $(_: $type),*) {}
    )*};
}

impl RecurrentOps for Simulated {
    taking_no_time! {
        causal_conv(&Rows, &Rows, &Batch, &mut RecurrentState<'_, Self>, &mut Rows);
        gated_delta_rule(&mut Rows, &Rows, &Rows, &Batch, &mut RecurrentState<'_, Self>, &mut Rows);
        store_snapshots(&Batch, &mut RecurrentState<'_, Self>);
        gated_norm(&Rows, &Rows, DeltaHeads, &Rows, f32, &mut Rows);
        sigmoid_gate(&Rows, &Rows, &mut Rows);
    }
}

impl LatentOps for Simulated {
    type LatentPlan = ();

    fn latent_plan(&self, _: usize, _: LatentHeads) -> Result<(), DeviceError> {
        Ok(())
    }

    taking_no_time! {
        store_latents(&Rows, &Rows, f32, &Rows, &LatentCache<'_, Batch, Kv>, &());
        split_queries(&Rows, &Rows, &Batch, &mut (), &mut Rows, &mut Rows);
        head_gemm(&Rows, &Experts, &(), &mut Rows);
        attend_latents(&Rows, &Rows, f32, &LatentCache<'_, Batch, Kv>, &(), &mut Rows);
        concat_heads(&Rows, &(), &mut Rows);
    }
}

impl Ops for Simulated {
    /// The copy stands for the one that a GPU's host makes into page-locked memory.
    fn stage(&self, batch: &Batch, step: &mut Batch) {
        step.clone_from(batch);
    }

    fn attend(&self, _: &Rows, _: &Batch, _: &Kv, _: usize, _: &Softmax<'_, Rows>, _: &mut Rows) {
        self.timeline().record(self.kind, self.step * 9 / 10 / LAYERS as u32);
    }

    fn sample(&self, _: &Rows, _: usize, step: &Batch, sampled: &mut Vec<Sampled>) {
        // The passes for graphs are at positions that no answer has.
        let requests = step.sample_requests().iter();
        for request in requests.filter(|request| request.position >= PROMPT_TOKENS) {
            sampled[request.slot] = self.sample_one(request);
        }
        let part = if self.kind == QueueKind::Target { 10 } else { 40 };
        self.timeline().record(self.kind, self.step / part);
    }

    taking_no_time! {
        embed(&Matrix, &Batch, &Vec<Sampled>, &mut Rows);
        rms_norm(&Rows, &Rows, f32, &mut Rows);
        gemm(&Rows, &Matrix, &mut Rows);
        add_gemm(&Rows, &Matrix, &mut Rows);
        add_bias(&Rows, &mut Rows);
        gate(&Rows, &mut Rows);
        norm_heads(&mut Rows, Heads, &Rows, f32);
        rope_and_store(&mut Rows, Option<&Rows>, &Batch, &Kv, usize);
        scale(f32, &mut Rows);
        add_scaled(&Rows, f32, &mut Rows);
        route(&Rows, Option<&Rows>, &Batch, RowSet, &mut Routing);
        grouped_gemm(&Rows, &Experts, &Epilogue<'_, Rows>, &Routing, &mut Rows);
        move_slots(&Batch, &Kv);
        combine(&Rows, &Routing, &mut Rows);
        gather(&Rows, &Batch, &mut Rows);
        scatter_states(&Rows, &Batch, &Kv, usize);
        gather_states(&Kv, usize, &Batch, SlotList, &mut Rows);
        copy_columns(&Rows, usize, &mut Rows);
        expand_vocab(&Rows, &Rows, &mut Rows);
    }
}
