//! The gated delta rule on the emulated GPU: in CUDA graphs, and at the shapes of Qwen3.5.

use tandem_domain::{BlockId, Blocks, TokenId};
use tandem_kernels::conformance::{head_checks, recurrent_check};
use tandem_kernels::cuda::TOLERANCE;
use tandem_kernels::{Batch, DeltaHeads, Feed, Heads, KvDtype, KvShape, Ops};
use tandem_kernels::{Recurrence, RecurrentState, Reference};

use crate::machine::{GPU, Machine, Trace, on, open};

const HEADS: DeltaHeads = DeltaHeads { key: 1, value: 2, key_dim: 8, value_dim: 8, conv_size: 4 };
/// One graph covers steps of five to eight rows.
const ROWS: usize = 8;

/// Steps that differ in their rows, their sequences, and what those replay and store.
fn steps() -> Vec<Vec<Recurrence>> {
    let block = BlockId(0);
    let logging = |rows: std::ops::Range<usize>, first_entry: usize| Recurrence {
        logged: (first_entry..first_entry + rows.len()).collect(),
        rows,
        ..Recurrence::default()
    };
    vec![
        vec![logging(0..8, 0)],
        vec![
            logging(0..2, 8),
            Recurrence {
                rows: 2..5,
                replayed: (0..8).collect(),
                stored: Some((11, block)),
                ..Recurrence::default()
            },
        ],
        vec![
            Recurrence { initial: Some(block), ..logging(0..1, 0) },
            logging(1..2, 1),
            Recurrence { replayed: vec![8, 9], ..logging(2..6, 2) },
        ],
    ]
}

/// The outputs of all [`steps`]. A graph is built from the first, and `after_step` follows each.
fn run_steps<B: Ops>(backend: &B, mut after_step: impl FnMut()) -> Vec<f32> {
    let rng = &mut fastrand::Rng::with_seed(1);
    let mut random = |rows: usize, width: usize| {
        backend.upload(&Vec::from_iter((0..rows * width).map(|_| rng.f32())), width).unwrap()
    };
    let weight = random(HEADS.conv_size, HEADS.channels());
    let rates = random(2, HEADS.value);
    let snapshots = &backend.states(HEADS.snapshot_pool(1, Blocks(1))).unwrap();
    let log = &mut backend.rows(10, HEADS.log_width()).unwrap();
    let state = &mut RecurrentState { heads: HEADS, snapshots, layer: 0, log };
    let pool = KvShape { layers: 1, heads: Heads { query: 1, kv: 1, dim: 16 }, blocks: Blocks(1) };
    let mut step = backend.step(ROWS, ROWS, pool).unwrap();
    let mut projected = backend.rows(ROWS, HEADS.projected_width()).unwrap();
    let mut qkv = backend.rows(ROWS, HEADS.channels()).unwrap();
    let mut out = backend.rows(ROWS, HEADS.value_width()).unwrap();
    let mut outputs = Vec::new();
    for recurrences in steps() {
        let mut batch = Batch::default();
        for recurrence in recurrences {
            batch.push(0, recurrence.rows.clone().map(|_| Feed::Token(TokenId(0))), &[BlockId(0)]);
            batch.push_recurrence(recurrence);
        }
        backend.copy_columns(
            &random(batch.feeds().len(), HEADS.projected_width()),
            0,
            &mut projected,
        );
        backend.wait(0).unwrap();
        backend.stage(&batch, &mut step);
        let mut queue = || {
            backend.causal_conv(&projected, &weight, &step, state, &mut qkv);
            backend.gated_delta_rule(&mut qkv, &projected, &rates, &step, state, &mut out);
        };
        if outputs.is_empty() && !backend.graph_rows().is_empty() {
            queue();
            backend.build_graph().unwrap();
        }
        queue();
        outputs.extend(backend.download(&out).unwrap());
        after_step();
    }
    outputs
}

#[test]
fn one_graph_serves_steps_with_other_rows_sequences_and_snapshots() {
    on(
        || Machine::new(GPU),
        || {
            let gpu = open(0);
            let mut trace = Trace::here();
            let got = run_steps(&gpu, || assert_eq!(trace.calls().count("cuGraphLaunch"), 1));
            let wanted = run_steps(&Reference::default(), || ());
            assert_eq!(got.len(), wanted.len());
            for (got, want) in got.into_iter().zip(wanted) {
                assert!((got - want).abs() < 1e-5, "{got} against {want}");
            }
        },
    );
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn the_check_at_the_start_passes_with_the_heads_of_qwen3_5() {
    on(
        || Machine::new("90:132:81920"),
        || {
            // The key heads of one rank in eight.
            let delta_heads =
                DeltaHeads { key: 2, value: 6, key_dim: 128, value_dim: 128, conv_size: 4 };
            let mut checks = vec![recurrent_check(delta_heads)];
            checks.extend(head_checks(Heads { query: 16, kv: 2, dim: 256 }, KvDtype::Bf16));
            checks.extend(head_checks(Heads { query: 8, kv: 2, dim: 256 }, KvDtype::Int8));
            let gpu = open(0);
            checks.iter().for_each(|check| check.run(&gpu, TOLERANCE).unwrap());
        },
    );
}
