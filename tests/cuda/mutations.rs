//! The emulation has to notice a broken kernel. Each change here is made to the source on its way
//! to the compiler, and the checks then have to fail for the reason given.

#![allow(clippy::redundant_closure, reason = "a closure's type names its test")]

use tandem_kernels::conformance::{schemes, shape_checks};
use tandem_kernels::cuda::TOLERANCE;
use tandem_kernels::{ExpertsShape, Format, Heads, KvDtype, Router, Shapes, Weight};

use crate::machine::{Machine, inside, on, open, repository};

/// One multiprocessor, so that a block of attention takes one task after another.
const HOPPER: &str = "90:1:4096";
/// It multiplies with `mma` where Hopper has `wgmma`.
const AMPERE: &str = "80:1:4096";

const BOUNDS: &str = "out of bounds";
const RACE: &str = "race";
const WRONG: &str = "the reference gives";
const VARIES: &str = "in another step";

/// The start of the name of each check that comes after the GEMMs, with its kernels.
const CHECKS_OF_FILES: [(&str, &[&str]); 8] = [
    ("attention", &["attention", "attention_merge", "rope_store"]),
    ("attention in trees", &["move_slots"]),
    ("bias", &["add_bias", "gate", "norm_heads"]),
    ("sampling", &["edit_logits", "gather", "sample"]),
    ("hidden states", &["copy_columns", "expand_vocab", "gather_states", "scatter_states"]),
    ("KV pages", &["hash_pages", "move_pages"]),
    ("routing", &["route"]),
    ("grouped GEMM", &["gemm_grouped", "sort_by_expert"]),
];

/// What a GPU node runs before it joins, at small shapes that reach every line with a barrier.
fn check() {
    let quantized = Weight::new(Format::Quantized(schemes()[2]), 320, 17);
    let weights = vec![
        Weight::new(Format::BF16, 4096, 17),
        quantized,
        Weight { has_act_order: true, ..quantized },
    ];
    let heads = Heads { query: 2, kv: 2, dim: 20 };
    let weight = Weight { is_gated: true, ..Weight::new(Format::BF16, 320, 17) };
    let experts = vec![ExpertsShape { router: Router::top_k(5, 2), weight }];
    let shapes =
        Shapes { weights, experts, heads, hidden_size: 70, logits: 1100, vocab: 1000, rows: 1 };
    let mut checks = shape_checks(&shapes, KvDtype::Bf16);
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
        sources().into_iter().partition(|source| source.contains("wgmma"));
    for (gpu, lines, least) in
        [(HOPPER, barriers(&for_hopper), 4), (AMPERE, barriers(&for_ampere), 15)]
    {
        let changes =
            Vec::from_iter(lines.iter().map(|line| (&**line, "", &[RACE, "unwritten"][..])));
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
        ("min(first_row + lane() / 4, rows - 1)", "(first_row + lane() / 4)", &[BOUNDS]),
        ("slab % STAGES * STAGE", "slab % (STAGES + 1) * STAGE", &[BOUNDS]),
        ("word / 4 % 2 * 2", "word / 4 % 2", &[WRONG]),
        ("b[s][i].z, b[s][i].w", "b[s][i].w, b[s][i].z", &[WRONG]),
        ("(float2*)((float*)to.values +", "(float2*)((float*)to.values + 1 +", &["misaligned"]),
        ("(quarter ^ (row / 2 % 4))", "quarter", &["bank conflict"]),
        ("(piece % 8 ^ key % 8)", "piece % 8", &["bank conflict"]),
        ("sine[n] = cosines[half + i]", "sine[n] = cosines[half + i + 1]", &[WRONG]),
        ("8 * k + 1 > last", "8 * k > last", &[WRONG]),
        ("key < keys && 8", "8", &[WRONG]),
        ("partial_at(first + split,", "partial_at(first,", &[VARIES]),
        ("8 * k + 1 < from", "8 * k < from", &[WRONG]),
        ("index < 2 * units", "index < units", &[VARIES]),
        ("index == 0 ? 0 : rank + 1", "index == 0 ? 0 : rank", &[WRONG]),
        ("split = first_split", "split = 0", &[VARIES, "unwritten"]),
        ("head < query_heads ? 0", "head <= query_heads ? 0", &[WRONG]),
        ("logit > 0.0f ? logit /", "logit < 0.0f ? logit /", &[WRONG]),
        ("split_mix(noise, id)", "split_mix(noise, id + 1)", &[WRONG]),
        ("wanted -= front_mass;", "", &[WRONG]),
        ("rank_of(id, logit) < own", "rank_of(id, logit) <= own", &[WRONG]),
        ("report_processed(shaped,", "report_processed(logits,", &[WRONG]),
        ("step->request(blockIdx.x).row", "blockIdx.x", &[WRONG]),
        ("2 * output + pair / 8), at", "pair / 8), at", &[WRONG]),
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
        ("__threadfence();  // The sums are visible", "//", &[RACE]),
        // The same sum in another order is within tolerance, but no longer row-invariant.
        (
            "ending == ADD ? add(old[i], sums[i]) : sums[i];\n    ROLLED for (u32 later = 1; later < splits; later++) {\n      total = add(total, of_threads[i * 32 * SLOTS + later * 64 + threadIdx.x]);\n    }",
            "add(old[i], add(sums[i], of_threads[i * 32 * SLOTS + 64 + threadIdx.x]));",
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
        // TMA and its mbarriers.
        ("mbarrier_wait(mbarrier_of(stage), parity);", "", &[RACE]),
        ("parity ^= stage == 0;", "", &[RACE]),
        ("fence_async_proxy();  // TMA may use the mbarriers.", "", &["proxy fence"]),
        ("fence_async_proxy();  // wgmma may read", "//", &["proxy fence"]),
        // wgmma.
        ("pin(a);\n  wgmma_fence();", "", &["wgmma fence"]),
        ("wgmma_wait<1>();", "wgmma_wait<2>();", &[RACE, WRONG, VARIES]),
        ("wgmma_wait<0>();  // The split is summed.", "", &[RACE, WRONG, VARIES]),
        ("wgmma_wait<0>();  // The scores are there.", "", &[RACE, WRONG]),
        ("wgmma_wait<0>();  // The sums are there.", "", &[RACE, WRONG]),
        ("within % 4 * 2", "within % 4", &[WRONG, VARIES]),
        // Programmatic dependent launch.
        ("await_earlier_kernels();\n  const float4* row", "const float4* row", &["kernel before"]),
        ("await_earlier_kernels();\n  // How many steps", "//", &["kernel before"]),
        ("await_earlier_kernels();\n    tiles.start", "tiles.start", &["kernel before"]),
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
        ("(piece ^ swizzle)", "piece", &["bank conflict"]),
        ("assignments[assignment].weight, x[", "1.0f, x[", &[WRONG]),
        ("peak = sinks[head] * LOG2_E;", "peak = sinks[head];", &[WRONG]),
    ];
    assert_eq!(survivors(AMPERE, test, changes), [""; 0]);
}
