//! The emulation has to notice a broken kernel. Each change here is made to the source on its way
//! to the compiler, and the checks then have to fail for the reason given.

#![allow(clippy::redundant_closure, reason = "a closure's type names its test")]

use tandem_kernels::conformance::{
    attention_checks, latent_checks, recurrent_check, schemes, shape_checks,
};
use tandem_kernels::cuda::TOLERANCE;
use tandem_kernels::{DeltaHeads, Dtype, LatentHeads, LatentShape};
use tandem_kernels::{ExpertsShape, Format, Heads, KvDtype, Router, Shapes, Weight};

use crate::machine::{Machine, inside, on, open, repository};
use crate::sampling;

/// One multiprocessor, so that a block of attention takes one task after another.
const HOPPER: &str = "90:1:4096";
/// It multiplies with `mma` where Hopper has `wgmma`.
const AMPERE: &str = "80:1:4096";

/// A block of it has several warps, and a key head has several blocks.
const DELTA_HEADS: DeltaHeads =
    DeltaHeads { key: 1, value: 2, key_dim: 128, value_dim: 32, conv_size: 4 };

const BOUNDS: &str = "out of bounds";
const RACE: &str = "race";
const UNWRITTEN: &str = "unwritten";
const DEADLOCK: &str = "an mbarrier that never ends";
const EARLY: &str = "kernel before";
const WRONG: &str = "the reference gives";
const VARIES: &str = "in another step";

/// The start of the name of each check that comes after the GEMMs, with its kernels.
const CHECKS_OF_FILES: [(&str, &[&str]); 11] = [
    ("attention", &["attention", "attention_merge", "attention_wgmma", "rope_store"]),
    ("attention in trees", &["move_slots"]),
    ("latent attention", &["latent_attention", "latent_store"]),
    ("latent projections", &["concat_heads", "split_queries"]),
    ("bias", &["add_bias", "gate", "norm_heads"]),
    ("sampling", &["gather", "sample", "scan_logits"]),
    ("hidden states", &["copy_columns", "expand_vocab", "gather_states", "scatter_states"]),
    ("KV pages", &["hash_pages", "move_pages"]),
    ("routing", &["route"]),
    ("grouped GEMM", &["gemm_grouped", "sort_by_expert"]),
    ("the gated delta rule", &["causal_conv", "gated_delta_rule", "gated_norm", "sigmoid_gate"]),
];

/// What a GPU node runs before it joins, at small shapes that reach every line with a barrier.
fn check() {
    let quantized = Weight::new(Format::Quantized(schemes()[2]), 320, 17);
    let weights = vec![
        Weight::new(Format::BF16, 3072, 17),
        quantized,
        Weight { has_act_order: true, ..quantized },
    ];
    let heads = Heads { query: 2, kv: 2, dim: 20 };
    let weight = Weight { is_gated: true, ..Weight::new(Format::BF16, 320, 17) };
    let experts = vec![ExpertsShape { router: Router::top_k(5, 2), weight }];
    let shapes = Shapes {
        weights,
        experts,
        heads,
        delta_heads: Some(DELTA_HEADS),
        latent: None,
        hidden_size: 70,
        logits: 1100,
        vocab: 1000,
        rows: 5,
    };
    let mut checks = shape_checks(&shapes, KvDtype::Bf16);
    checks.extend(attention_checks(Heads { dim: 32, ..heads }, KvDtype::Int8));
    let heads = LatentHeads {
        query: 2,
        kv_lora_rank: 40,
        nope_dim: 8,
        rope_dim: 8,
        value_dim: 8,
        is_interleaved: true,
    };
    let latent = LatentShape { heads, dtype: Dtype::Bf16 };
    checks.extend(latent_checks(latent, KvDtype::Bf16));
    checks.extend(&latent_checks(latent, KvDtype::Int8)[1..]);
    if let Some(name) = likeliest_check() {
        checks.sort_by_key(|check| !check.to_string().starts_with(name));
    }
    let gpu = open(0);
    for check in checks {
        check.run(&gpu, TOLERANCE).unwrap_or_else(|failure| panic!("{failure}"));
    }
}

/// The check that runs the changed file's kernel. It goes first, which saves the time of the others.
fn likeliest_check() -> Option<&'static str> {
    let find = std::env::var("STAND_IN_FIND").ok()?;
    let is_changed = |file: &&str| {
        let path = repository().join(format!("kernels/cuda/{file}.cu"));
        std::fs::read_to_string(path).unwrap().contains(&find)
    };
    let mut checks = CHECKS_OF_FILES.into_iter();
    checks.find(|(_, files)| files.iter().any(is_changed)).map(|(name, _)| name)
}

fn sources() -> Vec<String> {
    let files = std::fs::read_dir(repository().join("kernels/cuda")).unwrap();
    files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()).collect()
}

/// Runs `test` with each change. Returns those that did not fail it for one of their reasons.
fn survivors(gpu: &str, test: &str, changes: &[(&str, &str, &[&str])]) -> Vec<String> {
    let sources = sources().concat();
    let survives = |(find, replace, reasons): &(&str, &str, &[&str])| {
        assert_eq!(sources.matches(find).count(), 1, "{find}");
        let machine =
            Machine::new(gpu).with("STAND_IN_FIND", find).with("STAND_IN_REPLACE", replace);
        let output = machine.attempt(test);
        let said = String::from_utf8_lossy(&output.stderr);
        let reason = said.lines().find(|line| reasons.iter().any(|reason| line.contains(reason)));
        println!("{find}\n    {}", reason.unwrap_or("NOT NOTICED"));
        (output.status.success() || reason.is_none()).then(|| format!("{find}: {said}"))
    };
    changes.iter().filter_map(survives).collect()
}

#[test]
fn the_unchanged_kernels_pass_on_hopper() {
    on(|| Machine::new(HOPPER), || check());
}

#[test]
fn the_unchanged_kernels_pass_on_ampere() {
    on(|| Machine::new(AMPERE), || check());
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn removing_any_barrier_fails() {
    let Some(test) = inside(|| check()) else { return };
    let barriers = |sources: &[String]| -> Vec<String> {
        let lines = sources.iter().flat_map(|source| source.lines());
        lines
            .filter(|line| line.contains("__syncthreads()"))
            .map(|line| line.trim().into())
            .collect()
    };
    let (for_hopper, for_ampere): (Vec<_>, Vec<_>) =
        sources().into_iter().partition(|source| source.contains("#include \"wgmma.cuh\""));
    for (gpu, lines, least) in
        [(HOPPER, barriers(&for_hopper), 2), (AMPERE, barriers(&for_ampere), 15)]
    {
        let changes =
            Vec::from_iter(lines.iter().map(|line| (&**line, "", &[RACE, UNWRITTEN][..])));
        assert!(changes.len() >= least);
        assert_eq!(survivors(gpu, test, &changes), [""; 0]);
    }
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn breaking_an_index_a_wait_or_an_order_fails() {
    let Some(test) = inside(|| check()) else { return };
    let changes: &[(&str, &str, &[&str])] = &[
        // Indices.
        ("min(tile, (outputs - 1) / 16)", "tile", &[BOUNDS]),
        ("min(first_row + copied_row(n), rows - 1)", "(first_row + copied_row(n))", &[BOUNDS]),
        ("slab % STAGES * STAGE", "slab % (STAGES + 1) * STAGE", &[BOUNDS]),
        ("swizzled(line, word / 4 % 8)", "(line * 8 + word / 4 % 8)", &[WRONG]),
        ("a[i][1], b.z, b.w", "a[i][1], b.w, b.z", &[WRONG]),
        (
            "(char*)((T*)to.values + column / 2)",
            "2 + (char*)((T*)to.values + column / 2)",
            &["misaligned"],
        ),
        ("(quarter ^ (row / 2 % 4))", "quarter", &["bank conflict"]),
        ("swizzled(key, piece % 8)", "key * 8 + piece % 8", &["bank conflict"]),
        ("sine[n] = cosines[half + i]", "sine[n] = cosines[half + i + 1]", &[WRONG]),
        ("8 * k + 1 > last", "8 * k > last", &[WRONG]),
        ("first + key < task.end_key", "first + key + 1 < task.end_key", &[WRONG]),
        ("partial_at(first + split,", "partial_at(first,", &[VARIES]),
        ("8 * k + 1 < from", "8 * k < from", &[WRONG]),
        ("index < 2 * units", "index < units", &[VARIES]),
        ("from = rank + 1;", "from = rank;", &[WRONG]),
        ("split = first_split", "split = 0", &[VARIES, UNWRITTEN]),
        ("head < query_heads ? 0", "head <= query_heads ? 0", &[WRONG]),
        ("logit > 0.0f ? logit /", "logit < 0.0f ? logit /", &[WRONG]),
        ("split_mix(state, id)", "split_mix(state, id + 1)", &[WRONG]),
        ("wanted -= front_mass;", "", &[WRONG]),
        ("logits.values[token]) - 1", "logits.values[token])", &[WRONG]),
        ("report_processed(shaped.values,", "report_processed(raw.values,", &[WRONG, UNWRITTEN]),
        ("step->request(blockIdx.x).row", "blockIdx.x", &[WRONG]),
        ("block, 4);", "0, 4);", &[WRONG]),
        ("stride + order[i]]", "stride + i]", &[WRONG]),
        ("2 * i, pair.x, pair.y", "2 * i, pair.y, pair.x", &[VARIES]),
        ("(u16)pack_bf16(value, value)", "(u16)pack_f16(value, value)", &[WRONG]),
        ("stored << 16", "stored << 15", &[WRONG]),
        ("out_stride + column + i]", "out_stride + i]", &[WRONG]),
        ("columns[i] < 0 ?", "columns[i] <= 0 ?", &[WRONG]),
        ("blocks[index / page_size]", "blocks[0]", &[WRONG, RACE]),
        ("(u64)v.w << 32 | v.z", "(u64)v.z", &[WRONG]),
        // Waits.
        ("await_copies<AHEAD - 1>();", "await_copies<AHEAD>();", &[RACE]),
        ("await_copies<STAGES - 1>();", "await_copies<STAGES>();", &[RACE]),
        (
            "first.multiply_into(sums);\n      await_copies<STAGES - 2>();",
            "first.multiply_into(sums);",
            &[RACE],
        ),
        (
            "multiply_stage<USED_ROWS>(sums);\n      await_copies<STAGES - 2>();",
            "multiply_stage<USED_ROWS>(sums);",
            &[RACE],
        ),
        ("__threadfence();  // The sums are visible", "//", &[RACE]),
        // The same sum in another order is within tolerance, but no longer row-invariant.
        (
            "add(total[i][j], of_team(way, i, j))",
            "add(total[i][j], of_team(WAYS - way, i, j))",
            &[VARIES],
        ),
    ];
    assert_eq!(survivors(AMPERE, test, changes), [""; 0]);
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn removing_a_wait_or_a_fence_of_hoppers_asynchronous_work_fails() {
    let Some(test) = inside(|| check()) else { return };
    let changes: &[(&str, &str, &[&str])] = &[
        // The mbarriers that say that a stage is full.
        ("ring.await_full();\n    wgmma_fence();", "wgmma_fence();", &[RACE, UNWRITTEN]),
        ("ring.await_full();\n    Chunk chunk;", "Chunk chunk;", &[RACE, UNWRITTEN]),
        ("ring.await_full();\n        Scores scores;", "Scores scores;", &[RACE, UNWRITTEN]),
        ("parity ^= 1;", "", &[RACE, DEADLOCK]),
        ("16 * (STAGE_ROWS + STAGE_WEIGHTS)", "16 * STAGE_ROWS", &[RACE, DEADLOCK]),
        // Those that say that it is empty.
        ("ring.await_empty();\n      if (chunk", "if (chunk", &[RACE]),
        ("ring.await_empty();\n  mbarrier_arrive", "mbarrier_arrive", &[RACE]),
        ("ring.await_empty();\n    raw.dequantize", "raw.dequantize", &[RACE]),
        ("    arrive_as_warp(ring.empty(last_stage), done > 0);\n    last", "last", &[DEADLOCK]),
        // Proxy fences.
        ("fence_async_proxy();  // TMA may use the mbarriers.", "", &["proxy fence"]),
        ("fence_async_proxy();  // wgmma may read", "//", &["proxy fence"]),
        // wgmma's fences, groups and descriptors.
        ("wgmma_fence();  // The weights are in their registers.", "", &["wgmma fence"]),
        ("wgmma_wait<1>();  // The other set", "//", &[RACE, WRONG, VARIES]),
        ("wgmma_wait<1>();  // The stage before", "//", &[RACE]),
        ("wgmma_wait<0>();  // The split is summed.", "", &[RACE, WRONG, VARIES]),
        ("wgmma_wait<0>();  // The split of quantized", "//", &[RACE, WRONG, VARIES]),
        ("wgmma_wait<0>();  // The scores are there.", "", &[RACE, WRONG, VARIES]),
        ("wgmma_wait<0>();  // The sums are there.", "", &[RACE, WRONG, VARIES]),
        ("(u64)(1024 / 16) << 32", "(u64)(512 / 16) << 32", &[WRONG, VARIES]),
        // cp.async's groups in a producer, and barriers within a warp.
        ("await_copies<RAW_STAGES - 1>();", "await_copies<RAW_STAGES>();", &[RACE]),
        ("await_copies<0>();  // The displaced keys have arrived.", "", &[RACE]),
        ("await_copies<0>();  // The last codes have arrived.", "", &[RACE]),
        ("__syncwarp();\n  if (lane() == 0 && arrives)", "if (lane() == 0 && arrives)", &[RACE]),
        ("__syncwarp();  // Each lane's codes have arrived.", "", &[RACE]),
        ("__syncwarp();  // The rotated key is there.", "", &[RACE, UNWRITTEN]),
        // Programmatic dependent launch.
        ("await_earlier_kernels();\n  const float4* row", "const float4* row", &[EARLY]),
        (
            "await_earlier_kernels_as_gemm();\n  pipeline.start_rows",
            "pipeline.start_rows",
            &[EARLY],
        ),
        ("await_earlier_kernels();\n    ROLLED for (u32 i", "ROLLED for (u32 i", &[EARLY]),
        ("await_prerequisite();  // The rows are there.", "", &[EARLY]),
        ("await_prerequisite();  // The queries are there.", "", &[EARLY]),
    ];
    assert_eq!(survivors(HOPPER, test, changes), [""; 0]);
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn breaking_a_bound_a_merge_or_a_wait_of_sampling_fails() {
    let Some(test) = inside(|| sampling::check()) else { return };
    let changes: &[(&str, &str, &[&str])] = &[
        // The edges of segments and blocks.
        ("if (id < start || id >= end) continue;", "if (id >= end) continue;", &[RACE]),
        ("if (id < start ||", "if (id <= start ||", &[WRONG]),
        ("logits.end_at(vocab);", "", &[WRONG]),
        ("if (place < SHORTLIST_TOKENS) ", "", &[BOUNDS]),
        ("<= SHORTLIST_TOKENS ? last : 0", "> 0 ? last : 0", &[BOUNDS, WRONG, UNWRITTEN]),
        // The merge.
        ("segment.total * exponential(segment.peak - peak)", "segment.total", &[WRONG]),
        ("fmaxf(peak, LOWEST_FINITE)", "peak", &[WRONG]),
        ("value >> 32 == high ? (u32)value : ~0u", "(u32)value", &[WRONG]),
        // Within tolerance, but a row's bits then depend on how many blocks it has.
        (
            "segment.total = reduce_lanes<32>(total, Sum());",
            "segment.total = reduce_lanes<32>(total, Sum()) * (gridDim.x > 8 ? 1.00001f : 1.0f);",
            &[VARIES],
        ),
        // What rules segments and tokens out.
        ("covered >= wanted ?", "2 * covered >= wanted ?", &[WRONG, UNWRITTEN]),
        ("tempered_best(segment), 0.9999f", "tempered_best(segment), 3.0f", &[WRONG]),
        ("(logit - best) * inverse_root * inverse_root", "(logit - best) * inverse_root", &[WRONG]),
        ("if (score_of(leader) < threshold) {", "if (false) {", &[WRONG]),
        ("count_wanted_mass(LAST_UNMASKED);", ";", &[WRONG]),
        ("most_wanted <= (u64)UNIT_MASS", "most_wanted <= 2 * (u64)UNIT_MASS", &[WRONG]),
        ("if (is_edited) {\n      logits =", "if (false) {\n      logits =", &[WRONG, UNWRITTEN]),
        // Programmatic dependent launch.
        ("await_earlier_kernels();\n  if (is_edited)", "if (is_edited)", &[EARLY]),
        ("await_earlier_kernels();\n  const RawLogprobs", "const RawLogprobs", &[EARLY]),
    ];
    assert_eq!(survivors(HOPPER, test, changes), [""; 0]);
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn breaking_the_routing_or_the_grouped_gemm_fails() {
    let Some(test) = inside(|| check()) else { return };
    let changes: &[(&str, &str, &[&str])] = &[
        ("ranks[n] > last", "ranks[n] >= last", &[WRONG]),
        ("lane() < active ? weight : 0.0f", "weight", &[WRONG]),
        ("cursors[expert] = first;", "cursors[expert] = 0;", &[WRONG, RACE, BOUNDS]),
        ("row_tile.expert * expert_tiles + ", "", &[WRONG]),
        ("(u64)row_tile.expert * bias_stride", "0", &[WRONG]),
        ("if (place >= count) return;", "", &[WRONG, RACE, BOUNDS]),
        (
            "if (blockIdx.x / blocks_across >= plan->tiles) return;",
            "",
            &[WRONG, VARIES, RACE, BOUNDS],
        ),
        ("2 * count <= ROWS", "count <= ROWS", &[WRONG, VARIES]),
        ("assignments[assignment].weight, x[", "1.0f, x[", &[WRONG]),
        ("peak = sinks[head] * LOG2_E;", "peak = sinks[head];", &[WRONG]),
    ];
    assert_eq!(survivors(AMPERE, test, changes), [""; 0]);
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn breaking_latent_attention_fails() {
    let Some(test) = inside(|| check()) else { return };
    let changes: &[(&str, &str, &[&str])] = &[
        ("key < end_key && (is_rotated", "key + 1 < end_key && (is_rotated", &[WRONG]),
        ("other = 1; other < SLICES", "other = 2; other < SLICES", &[WRONG]),
        (
            "? rotated_scale : compressed_scale) << 16",
            "? compressed_scale : rotated_scale) << 16",
            &[WRONG],
        ),
        ("compressed_reach >= TOO_LARGE", "false", &[VARIES]),
        ("place = head * rows + row", "place = row * heads + head", &[RACE]),
        ("await_copies<0>();  // This thread's part", "//", &[RACE]),
        ("await_earlier_kernels();  // The queries and the latents", "//", &[EARLY]),
    ];
    assert_eq!(survivors(HOPPER, test, changes), [""; 0]);
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn breaking_the_delta_rule_or_its_convolution_fails() {
    // Its tasks outnumber the blocks.
    let heads = DeltaHeads { value_dim: 128, ..DELTA_HEADS };
    let check = || {
        recurrent_check(heads)
            .run(&open(0), TOLERANCE)
            .unwrap_or_else(|failure| panic!("{failure}"))
    };
    let Some(test) = inside(|| check()) else { return };
    let changes: &[(&str, &str, &[&str])] = &[
        // The arithmetic.
        ("own.window[conv_size - 1 - tap]", "own.window[tap]", &[WRONG]),
        ("fmaf(-decay, by_key.y, delta.y)", "(delta.y - by_key.y)", &[WRONG]),
        ("token.gates.decay + dt_bias", "token.gates.decay", &[WRONG]),
        ("gates_at + first + i]", "gates_at + i]", &[WRONG]),
        ("approximate_sigmoid(gate[at])", "approximate_sigmoid(x[at])", &[WRONG]),
        // Snapshots, the log and trees.
        ("if (update.starts_branch) tile = trunk;", "", &[VARIES]),
        ("if (index == stored_after) store(tile);", "", &[VARIES]),
        (
            "back = heads.conv_size - 1; back-- > 0;",
            "back = 0; back < heads.conv_size - 1; back++",
            &[VARIES],
        ),
        ("i += apart) stored[i] = 0.0f;", "i += apart);", &[VARIES]),
        ("reads_snapshot ? heads.window_place(channels[i]) : 0", "0", &[VARIES]),
        (" && head == key_head * heads.group()", "", &[RACE]),
        // Stages and waits.
        ("turn % 2 * STAGE_TOKENS", "0", &[RACE]),
        ("task.run(turn, ", "task.run(turn = 0, ", &[RACE]),
        (
            "await_copies<0>();\n    if (key_lane() == 0) token.update",
            "if (key_lane() == 0) token.update",
            &[RACE],
        ),
        ("await_earlier_kernels();\n  u32 turn", "u32 turn", &[EARLY]),
        ("await_earlier_kernels();\n\n  float sums[THREAD", "float sums[THREAD", &[EARLY]),
    ];
    assert_eq!(survivors(HOPPER, test, changes), [""; 0]);
}
