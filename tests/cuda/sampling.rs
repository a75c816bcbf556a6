//! Sampling reads only the segments of a row that can matter. These rows are made to mislead it.

#![allow(clippy::redundant_closure, reason = "a closure's type names its test")]

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, LogprobsMode, NoiseKey, Sampled, Sampler, Sampling, TokenId};
use tandem_kernels::{Batch, Edit, Feed, Heads, KvDtype, KvShape, LogitsEdits, Ops, Reference};

use crate::machine::{GPU, Machine, on, open};

/// Temperature, top-k, top-p and min-p.
const SETTINGS: [(f32, u32, f32, f32); 11] = [
    (0.0, 0, 1.0, 0.0),
    (1.0, 0, 1.0, 0.0),
    (0.6, 0, 0.9, 0.0),
    (0.7, 20, 0.8, 0.0),
    (1.5, 0, 1.0, 0.05),
    (1.0, 0, 0.05, 0.0),
    (0.8, 50, 1.0, 0.0),
    (2.0, 2500, 0.95, 0.0),
    (1e-40, 0, 0.5, 0.0),
    (0.3, 0, 1.0, 0.0),
    (1.0, 1 << 30, 0.5, 0.0),
];

#[derive(Clone, Debug)]
struct Row {
    logits: Vec<f32>,
    sampler: Sampler,
    candidates: usize,
    given: Option<TokenId>,
    repetition: f32,
    edits: Vec<Edit>,
    mask: Vec<u32>,
}

impl Row {
    fn new(logits: Vec<f32>, settings: (f32, u32, f32, f32), key: u64) -> Self {
        let (temperature, top_k, top_p, min_p) = settings;
        let sampling = Sampling { temperature, top_k, top_p, min_p };
        let sampler = Sampler { sampling, key: NoiseKey(key), ..Sampler::GREEDY };
        Self {
            logits,
            sampler,
            candidates: 0,
            given: None,
            repetition: 1.3,
            edits: Vec::new(),
            mask: Vec::new(),
        }
    }
}

fn random_logits(rng: &mut Rng, width: usize, shape: usize) -> Vec<f32> {
    let logit = |id: usize| match shape % 5 {
        // As a model gives them: a few likely tokens, most of them among the low ids.
        0 => -1.5 * (rng.f32() + 1e-9).ln() - (id as f32 + 1.0).ln(),
        1 => rng.f32(),
        // Ties at every cut, and more of them than the shortlist holds.
        2 => rng.u32(..2) as f32,
        // Whole segments of minus infinity.
        3 if id / 700 % 2 == 1 => f32::NEG_INFINITY,
        3 => 8.0 * rng.f32(),
        // The likeliest come last, in the padding if there is any.
        _ => id as f32 / 100.0,
    };
    (0..width).map(logit).collect()
}

/// The periods of the choices share no factor, so that many rows try their combinations.
fn varied_rows(count: usize, width: usize, vocab: usize) -> Vec<Row> {
    let rng = &mut Rng::with_seed(width as u64);
    let row = |index: usize| {
        let logits = random_logits(rng, width, index);
        let mut row = Row::new(logits, SETTINGS[index % SETTINGS.len()], rng.u64(..));
        match index % 7 {
            0 | 3 => row.candidates = rng.usize(2..=6),
            1 => row.sampler.top_logprobs = 20,
            4 => {
                row.sampler.top_logprobs = 5;
                row.sampler.logprobs_mode = LogprobsMode::Processed;
            }
            5 => row.given = Some(TokenId(rng.u32(..vocab as u32))),
            _ => {}
        }
        if index % 3 == 2 {
            // Both sides of the edges between segments, and so of those between blocks.
            let edges = (256..vocab as u32).step_by(256).flat_map(|id| [id - 1, id]);
            let edit = |id| Edit { token: TokenId(id), is_repeated: true, bias: 9.0 * rng.f32() };
            row.edits = edges.map(edit).collect();
        }
        if index % 4 == 3 {
            // A grammar that allows three tokens.
            row.mask = vec![0; vocab.div_ceil(32)];
            for id in [5, vocab / 2, vocab - 1] {
                row.mask[id / 32] |= 1 << (id % 32);
            }
        }
        row
    };
    (0..count).map(row).collect()
}

fn sample<B: Ops>(backend: &B, rows: &[Row], vocab: usize) -> Vec<Sampled> {
    let mut batch = Batch::default();
    for (slot, row) in rows.iter().enumerate() {
        batch.push(0, [Feed::Token(TokenId(0))], &[BlockId(0)]);
        let edits = [batch.add_edits(row.edits.iter().copied()), batch.add_edits([])];
        let mask = batch.add_words(row.mask.iter().copied());
        let request = batch.sample_row(slot, row.sampler, slot);
        request.logits_edits = LogitsEdits { repetition: row.repetition, edits, mask };
        request.candidates = row.candidates;
        request.given = row.given;
    }
    let heads = Heads { query: 1, kv: 1, dim: 16 };
    let shape = KvShape { layers: 1, heads, blocks: Blocks(1) };
    let mut step = backend.step(rows.len(), 16, shape).unwrap();
    backend.stage(&batch, &mut step);
    let logits = Vec::from_iter(rows.iter().flat_map(|row| row.logits.iter().copied()));
    let logits = backend.upload(&logits, rows[0].logits.len()).unwrap();
    let mut sampled = backend.sampled_tokens(rows.len()).unwrap();
    backend.sample(&logits, vocab, &step, &mut sampled);
    backend.read_sampled(&sampled, rows.len()).unwrap()
}

/// Returns what the GPU gave.
fn assert_agrees_with_the_reference(rows: &[Row], vocab: usize) -> Vec<Sampled> {
    let reported =
        |sampled: &Sampled| [vec![(sampled.token, sampled.logprob)], sampled.top.clone()];
    let is_close = |(got, want): (&(TokenId, f32), &(TokenId, f32))| {
        let is_same = got.1 == want.1 || (got.1.is_nan() && want.1.is_nan());
        // The reference adds a long row in 16 lanes, which costs it a few digits.
        got.0 == want.0 && (is_same || (got.1 - want.1).abs() < 3e-4)
    };
    let sampled = sample(&open(0), rows, vocab);
    let wanted = sample(&Reference(KvDtype::Bf16), rows, vocab);
    for (index, (got, want)) in sampled.iter().zip(&wanted).enumerate() {
        assert!(
            (got.rank, got.top.len()) == (want.rank, want.top.len())
                && reported(got).concat().iter().zip(&reported(want).concat()).all(is_close),
            "row {index} is {got:?}, but the reference gives {want:?}"
        );
    }
    sampled
}

/// With one row each segment has a warp of its own. With many, a warp takes several.
fn assert_varied_rows_are_right_alone_and_together(count: usize, width: usize, vocab: usize) {
    let rows = varied_rows(count, width, vocab);
    let together = assert_agrees_with_the_reference(&rows, vocab);
    let gpu = open(0);
    for (row, together) in rows.iter().zip(together).take(SETTINGS.len()) {
        let alone = sample(&gpu, std::slice::from_ref(row), vocab).remove(0);
        assert!(alone == together, "{alone:?}, but the row gave {together:?} in another step");
    }
}

/// Each token is a 32nd of the mass, so top-p's edge is closer to some token than any estimate can tell.
fn assert_top_p_is_exact_at_its_edge() {
    let logits = Vec::from_iter((0..1024).map(|id| if id % 32 == 7 { 0.0 } else { -99.0 }));
    let edges = [(0.125f32, 4), (0.125f32.next_up(), 5)];
    for (top_p, kept) in edges {
        let row =
            |key| Row { candidates: 8, ..Row::new(logits.clone(), (1.0, 0, top_p, 0.0), key) };
        let sampled = assert_agrees_with_the_reference(&[row(1), row(2)], 1024);
        assert!(sampled.iter().all(|sampled| sampled.top.len() == kept));
    }
}

/// Every segment's bound comes from tokens that min-p drops, so no kept token reaches the first threshold.
fn assert_a_winner_below_the_threshold_is_found() {
    let logits = Vec::from_iter((0..8192).map(|id| if id % 256 == 9 { 0.0 } else { -0.2 }));
    let rows = (0..8).map(|key| Row::new(logits.clone(), (1.0, 0, 1.0, 0.9), key));
    assert_agrees_with_the_reference(&Vec::from_iter(rows), 8192);
}

/// Every other segment has one likely token. The rest have many unlikely ones, which mostly win by their noise.
fn assert_segments_of_unlikely_tokens_compete() {
    let logit = |id: usize| match id % 512 {
        0 => 0.0,
        1..256 => -99.0,
        _ => -4.0,
    };
    let logits = Vec::from_iter((0..32_768).map(logit));
    let rows = (0..8).map(|key| Row::new(logits.clone(), (1.0, 0, 1.0, 0.0), key));
    let sampled = assert_agrees_with_the_reference(&Vec::from_iter(rows), logits.len());
    assert!(sampled.iter().any(|sampled| sampled.token.0 % 512 >= 256));
}

fn assert_logits_that_are_not_finite_are_handled() {
    let with = |id: usize, logit: f32| {
        let mut row = Row::new(vec![0.5; 900], (1.0, 0, 0.9, 0.0), 1);
        row.logits[id] = logit;
        row
    };
    let impossible = Row { logits: vec![f32::NEG_INFINITY; 900], ..with(0, 0.0) };
    // The penalty overflows, and the bias then gives NaN.
    let ruled_out = Edit { token: TokenId(0), is_repeated: true, bias: f32::NEG_INFINITY };
    let overflowing = Row { repetition: 1e-45, edits: vec![ruled_out], ..with(0, 9.0) };
    let all_masked = Row { candidates: 2, mask: vec![0; 29], ..with(0, 0.0) };
    let rows = [with(600, f32::NAN), with(899, f32::INFINITY), impossible, overflowing, all_masked];
    let sampled = sample(&open(0), &rows, 890);
    let wrong = format!("the reference gives otherwise than {sampled:?}");
    assert!(sampled[..3].iter().all(|sampled| sampled.logprob.is_nan()), "{wrong}");
    assert!((1..890).contains(&sampled[3].token.0) && sampled[3].logprob.is_finite(), "{wrong}");
    assert!(sampled[4].token == TokenId(0) && sampled[4].top.is_empty(), "{wrong}");
}

/// All that the planted faults of `mutations.rs` have to get past.
pub fn check() {
    assert_top_p_is_exact_at_its_edge();
    assert_logits_that_are_not_finite_are_handled();
    assert_a_winner_below_the_threshold_is_found();
    assert_segments_of_unlikely_tokens_compete();
    assert_varied_rows_are_right_alone_and_together(77, 9300, 9001);
}

#[test]
fn rows_of_many_segments_give_the_references_tokens_in_steps_of_any_size() {
    on(|| Machine::new(GPU), || check());
}

/// Gemma's has more segments than a block has threads.
#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn so_do_rows_of_real_vocabularies() {
    on(
        || Machine::new("90:132:4096"),
        || {
            assert_varied_rows_are_right_alone_and_together(35, 151_936, 151_669);
            assert_varied_rows_are_right_alone_and_together(22, 262_208, 262_145);
        },
    );
}
