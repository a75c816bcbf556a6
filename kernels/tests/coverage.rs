//! Every operation of [`Ops`] is in the check that a GPU node runs at its start, and in the lists
//! that the GPU kit runs. The operations are read from the trait's source, so a new one fails here
//! until a check covers it.

use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_domain::Sampled;
use tandem_kernels::conformance::{self, Check};
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::{Batch, Device, DeviceError, Dtype, Epilogue, ExpertsShape, Format, Heads};
use tandem_kernels::{DeltaHeads, HostDevice, RecurrentOps, RecurrentState, Softmax, Weight};
use tandem_kernels::{HostMatrix, KvDtype, KvShape, Ops, Queue, Router, RowSet, Shapes, SlotList};
use tandem_kernels::{LatentCache, LatentHeads, LatentOps, LatentShape};

/// The methods that compute nothing that could be checked: they describe a device, or are `read_sampled` in two halves.
const DESCRIPTIONS: [&str; 10] = [
    "start_read",
    "finish_read",
    "kv_dtype",
    "with_kv_dtype",
    "kind",
    "describe",
    "page_bytes",
    "identity",
    "free_memory",
    "step_bytes",
];

/// Each other method's name, and whether it returns anything.
fn operations() -> Vec<(&'static str, bool)> {
    let methods = concat!(include_str!("../src/device.rs"), include_str!("../src/ops.rs"));
    let (_, recurrent) = include_str!("../src/recurrent.rs").split_once("pub trait").unwrap();
    let (_, latent) = include_str!("../src/latent.rs").split_once("pub trait").unwrap();
    let methods =
        [methods, recurrent, latent].into_iter().flat_map(|text| text.split("\n    fn ").skip(1));
    let signatures = methods.map(|rest| rest.split([';', '{']).next());
    let describe =
        |text: &'static str| (text.split(['(', '<']).next().unwrap(), text.contains("->"));
    signatures.flatten().map(describe).filter(|(name, _)| !DESCRIPTIONS.contains(name)).collect()
}

/// A CPU that notes the operations that it is asked for, and does nothing for one of them.
struct Spy {
    cpu: Cpu,
    calls: Arc<Mutex<BTreeSet<&'static str>>>,
    omitted: &'static str,
}

impl Spy {
    /// Notes a call, and says whether to carry it out.
    fn runs(&self, operation: &'static str) -> bool {
        self.calls.lock().insert(operation);
        self.omitted != operation
    }
}

impl Queue for Spy {
    fn fork(&self) -> Result<Self, DeviceError> {
        Ok(Self { cpu: self.cpu.fork()?, calls: Arc::clone(&self.calls), omitted: self.omitted })
    }
}

macro_rules! returning {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$result, DeviceError> {
            self.calls.lock().insert(stringify!($name));
            self.cpu.$name($($argument),*)
        }
    )*};
}

macro_rules! queued {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        fn $name(&self, $($argument: $type),*) {
            if self.runs(stringify!($name)) {
                self.cpu.$name($($argument),*);
            }
        }
    )*};
}

type Matrix = <Cpu as Device>::Matrix;
type Experts = <Cpu as Device>::Experts;
type Routing = <Cpu as Device>::Routing;
type Rows = <Cpu as Device>::Rows;
type Kv = <Cpu as Device>::Kv;
type Step = <Cpu as Device>::Step;
type LatentPlan = <Cpu as LatentOps>::LatentPlan;
type SampledTokens = <Cpu as Device>::SampledTokens;

impl Device for Spy {
    type Matrix = Matrix;
    type Experts = Experts;
    type Routing = Routing;
    type Rows = Rows;
    type Kv = Kv;
    type Step = Step;
    type SampledTokens = SampledTokens;

    fn kv_dtype(&self) -> KvDtype {
        self.cpu.kv_dtype()
    }

    fn with_kv_dtype(self, dtype: KvDtype) -> Self {
        Self { cpu: self.cpu.with_kv_dtype(dtype), ..self }
    }

    fn kind(&self) -> &str {
        self.cpu.kind()
    }

    fn describe(&self) -> String {
        self.cpu.describe()
    }

    fn page_bytes(&self, heads: Heads) -> usize {
        self.cpu.page_bytes(heads)
    }

    returning! {
        matrix(parts: &[HostMatrix<'_>]) -> Matrix;
        gated_matrix(gate: HostMatrix<'_>, up: HostMatrix<'_>) -> Matrix;
        experts(count: usize, weight: Weight) -> Experts;
        pack_expert(experts: &mut Experts, index: usize, parts: &[HostMatrix<'_>]) -> ();
        routing(rows: usize, router: Router) -> Routing;
        rows(capacity: usize, width: usize) -> Rows;
        operands(capacity: usize, width: usize, dtype: Dtype) -> Rows;
        upload(values: &[f32], width: usize) -> Rows;
        kv(shape: KvShape) -> Kv;
        states(shape: KvShape) -> Kv;
        step(rows: usize, context: usize, shape: KvShape) -> Step;
        sampled_tokens(slots: usize) -> SampledTokens;
        read_sampled(sampled: &SampledTokens, count: usize) -> Vec<Sampled>;
        download(rows: &Rows) -> Vec<f32>;
    }
}

impl HostDevice for Spy {
    fn for_each_row(
        &self,
        values: &mut [f32],
        width: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.cpu.for_each_row(values, width, task);
    }
}

impl LatentOps for Spy {
    type LatentPlan = LatentPlan;

    returning! {
        latent_plan(rows: usize, heads: LatentHeads) -> LatentPlan;
    }

    queued! {
        store_latents(x: &Rows, norm: &Rows, eps: f32, angles: &Rows, cache: &LatentCache<'_, Step, Kv>, plan: &LatentPlan);
        split_queries(x: &Rows, angles: &Rows, step: &Step, plan: &mut LatentPlan, unrotated: &mut Rows, rotated: &mut Rows);
        head_gemm(x: &Rows, weights: &Experts, plan: &LatentPlan, out: &mut Rows);
        attend_latents(absorbed: &Rows, rotated: &Rows, scale: f32, cache: &LatentCache<'_, Step, Kv>, plan: &LatentPlan, out: &mut Rows);
        concat_heads(x: &Rows, plan: &LatentPlan, out: &mut Rows);
    }
}

impl Ops for Spy {
    queued! {
        stage(batch: &Batch, step: &mut Step);
        embed(table: &Matrix, step: &Step, sampled: &SampledTokens, out: &mut Rows);
        rms_norm(x: &Rows, weight: &Rows, eps: f32, out: &mut Rows);
        gemm(x: &Rows, weight: &Matrix, out: &mut Rows);
        add_gemm(x: &Rows, weight: &Matrix, out: &mut Rows);
        add_bias(bias: &Rows, x: &mut Rows);
        gate(x: &Rows, out: &mut Rows);
        norm_heads(qkv: &mut Rows, heads: Heads, weights: &Rows, eps: f32);
        rope_and_store(qkv: &mut Rows, angles: Option<&Rows>, step: &Step, kv: &Kv, layer: usize);
        attend(qkv: &Rows, step: &Step, kv: &Kv, layer: usize, softmax: &Softmax<'_, Rows>, out: &mut Rows);
        scale(factor: f32, x: &mut Rows);
        add_scaled(x: &Rows, factor: f32, out: &mut Rows);
        route(logits: &Rows, bias: Option<&Rows>, step: &Step, rows: RowSet, routing: &mut Routing);
        grouped_gemm(x: &Rows, experts: &Experts, epilogue: &Epilogue<'_, Rows>, routing: &Routing, out: &mut Rows);
        move_slots(step: &Step, kv: &Kv);
        combine(x: &Rows, routing: &Routing, out: &mut Rows);
        gather(x: &Rows, step: &Step, out: &mut Rows);
        scatter_states(x: &Rows, step: &Step, states: &Kv, layer: usize);
        gather_states(states: &Kv, layer: usize, step: &Step, list: SlotList, out: &mut Rows);
        copy_columns(x: &Rows, column: usize, out: &mut Rows);
        expand_vocab(x: &Rows, columns: &Rows, out: &mut Rows);
        sample(logits: &Rows, vocab: usize, step: &Step, sampled: &mut SampledTokens);
    }
}

/// The same state, as the CPU under a spy takes it.
fn of_cpu<'a>(state: &'a mut RecurrentState<'_, Spy>) -> RecurrentState<'a, Cpu> {
    let RecurrentState { heads, snapshots, layer, .. } = *state;
    RecurrentState { heads, snapshots, layer, log: state.log }
}

impl RecurrentOps for Spy {
    fn causal_conv(
        &self,
        projected: &Rows,
        weight: &Rows,
        step: &Step,
        state: &mut RecurrentState<'_, Self>,
        out: &mut Rows,
    ) {
        if self.runs("causal_conv") {
            self.cpu.causal_conv(projected, weight, step, &mut of_cpu(state), out);
        }
    }

    fn gated_delta_rule(
        &self,
        qkv: &mut Rows,
        projected: &Rows,
        rates: &Rows,
        step: &Step,
        state: &mut RecurrentState<'_, Self>,
        out: &mut Rows,
    ) {
        if self.runs("gated_delta_rule") {
            self.cpu.gated_delta_rule(qkv, projected, rates, step, &mut of_cpu(state), out);
        }
    }

    fn store_snapshots(&self, step: &Step, state: &mut RecurrentState<'_, Self>) {
        if self.runs("store_snapshots") {
            self.cpu.store_snapshots(step, &mut of_cpu(state));
        }
    }

    queued! {
        gated_norm(x: &Rows, projected: &Rows, heads: DeltaHeads, weight: &Rows, eps: f32, out: &mut Rows);
        sigmoid_gate(x: &Rows, gate: &Rows, out: &mut Rows);
    }
}

/// Runs `checks` without the operation `omitted`. Returns whether they passed, and what they called.
fn run(checks: &[Check], omitted: &'static str) -> (bool, BTreeSet<&'static str>) {
    let spy = Spy { cpu: Cpu::new(1, Isa::best()).unwrap(), calls: Arc::default(), omitted };
    let all_pass = || checks.iter().all(|check| check.run(&spy, 0.0).is_ok());
    // The next operation may panic at the shape of an output that was never written.
    let has_passed = catch_unwind(AssertUnwindSafe(all_pass)).unwrap_or(false);
    (has_passed, spy.calls.lock().clone())
}

fn assert_covers_every_operation(checks: &[Check]) {
    let (has_passed, calls) = run(checks, "");
    assert!(has_passed);
    assert_eq!(calls, operations().into_iter().map(|(name, _)| name).collect());
    for (name, _) in operations().into_iter().filter(|(_, returns)| !returns) {
        assert!(!run(checks, name).0, "the checks pass although {name} does nothing");
    }
}

#[test]
fn a_nodes_check_at_its_start_covers_every_operation() {
    let linear = Weight::new(Format::BF16, 40, 24);
    let shapes = Shapes {
        weights: vec![linear, Weight { is_gated: true, ..linear }],
        experts: vec![ExpertsShape { router: Router::top_k(4, 2), weight: linear }],
        heads: Heads { query: 2, kv: 1, dim: 8 },
        delta_heads: Some(DeltaHeads { key: 1, value: 2, key_dim: 4, value_dim: 4, conv_size: 2 }),
        latent: None,
        hidden_size: 40,
        logits: 24,
        vocab: 24,
        rows: 8,
    };
    let heads = LatentHeads { query: 2, kv_lora_rank: 12, ..LatentHeads::DEEPSEEK_V3 };
    let latent = Some(LatentShape { heads, dtype: Dtype::Bf16 });
    let models = [Shapes { heads: heads.pool_heads(), latent, ..shapes.clone() }, shapes];
    let checks = models.map(|shapes| conformance::shape_checks(&shapes, KvDtype::Bf16));
    assert_covers_every_operation(&checks.concat());
}

#[test]
fn the_checks_of_the_gpu_kit_cover_every_operation() {
    assert_covers_every_operation(&conformance::checks());
}
