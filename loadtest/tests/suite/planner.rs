//! The planner's search, held to trying every cluster.

use tandem_loadtest::plan::{
    FixedWidths, Model, ModelFlags, NodeChoices, Plan, Stated, Storage, Widths,
};
use tandem_loadtest::workload::Workload;
use tandem_sim::{Device, Profile, Shard};

use crate::flags;

/// A slow device, so that a small load needs several.
const CARD: Device =
    Device { name: "a card", memory: 3e9, bandwidth: 1e11, operations: 4e12, ..Device::A100 };
/// Two cards with so many bytes hold the model of 2B, and little KV.
const TIGHT: f64 = 5.25e9;
const LENGTHS: &str = "--prompt-tokens 100-400 --output-tokens 30 --requests 150";

fn plan_on(choose: impl Fn(FixedWidths) -> NodeChoices, models: &ModelFlags, line: &str) -> Plan {
    let flags = flags(&format!("{LENGTHS} {line}"));
    let choices = choose(flags.cluster.widths);
    let workload = Workload::open(flags.workload, 1).unwrap();
    Plan::make(&flags.cluster, &choices, models, &workload, flags.targets).unwrap()
}

fn plan(line: &str) -> Plan {
    let profile = Profile::stated(&CARD, &Shard::dense(1e9), Some(&Shard::dense(5e7))).unwrap();
    let choose = |widths| NodeChoices::measured(profile.clone(), widths).unwrap();
    plan_on(choose, &ModelFlags::default(), line)
}

/// For a model that needs two cards, and four to decode within 20 ms.
fn plan_wide(line: &str) -> Plan {
    plan_stated(TIGHT, None, line)
}

fn plan_stated(memory: f64, draft: Option<&str>, line: &str) -> Plan {
    let typical = |size: &str| Model::typical(size.parse().unwrap(), Storage::default()).unwrap();
    let draft = draft.map(typical);
    let device = &Device { memory, ..CARD };
    let stated = Stated { device, target: &typical("2B"), draft: draft.as_ref() };
    let models = ModelFlags { model: Some("my model".into()), ..ModelFlags::default() };
    plan_on(|widths| NodeChoices::stated(stated, widths).unwrap(), &models, line)
}

#[test]
fn each_role_gets_its_own_width_and_no_cluster_of_fewer_gpus_would_do() {
    let line = "--rate 4 --ttft-target 2s --gap-target 20ms --max-step-tokens 512";
    let best = plan_wide(&format!("{line} --max-nodes 6"));
    let trial = &best.recommended;
    assert!(
        best.meets_targets && trial.tensor_parallel == Widths { prefill: 2, decode: 4 },
        "{best}"
    );
    for (prefill_width, decode_width) in
        [2, 4, 8].into_iter().flat_map(|p| [(p, 2), (p, 4), (p, 8)])
    {
        for decode in 1..=(trial.gpus - 1) / decode_width {
            let prefill = (trial.gpus - 1 - decode * decode_width) / prefill_width;
            let smaller = format!(
                "{line} --prefill {prefill} --decode {decode} --prefill-tensor-parallel {prefill_width} --tensor-parallel {decode_width}"
            );
            assert!(!plan_wide(&smaller).meets_targets, "{smaller}");
        }
    }
    assert_eq!(
        plan_wide(&format!("{line} --nodes {}", trial.nodes())).recommended.gpus,
        trial.gpus
    );
}

#[test]
fn a_plan_gives_its_cluster_as_flags_and_as_chart_values() {
    let plan = plan_wide(
        "--rate 1 --prefill 3 --decode 1 --tensor-parallel 4 --prefill-tensor-parallel 2",
    );
    let text = plan.to_string();
    let each = plan.recommended.figures.output_tokens_per_second / 10.0;
    for words in [
        &format!("GPUs: 10, with {each:.2} output tokens/s for each at this load"),
        "tandem node --role prefill --model 'my model' --draft none --tensor-parallel 2 --max-step-tokens 512\n",
        "tandem node --role decode --model 'my model' --draft none --tensor-parallel 4 --max-step-tokens 512\n",
        "\n      prefill:\n        replicas: 3\n        tensorParallel: 2\n",
        "\n      decode:\n        replicas: 1\n        tensorParallel: 4\n",
    ] {
        assert!(text.contains(words), "{words} is not in {text}");
    }
}

#[test]
fn chunks_are_fitted_to_the_gap_target_where_that_saves_gpus() {
    let line = "--rate 2 --ttft-target 2s --gap-target 50ms --tensor-parallel 2 --max-nodes 4";
    let plan_wide = |line: &str| plan_stated(8e9, None, line);
    let fitted = plan_wide(line);
    assert!(fitted.deployment.router_flags.ends_with("never --gap-target 50ms"), "{fitted}");
    let fixed = plan_wide(&format!("{line} --max-step-tokens 128"));
    assert!(fitted.recommended.gpus < fixed.recommended.gpus);
    let nodes = fitted.recommended.nodes();
    let again = plan_wide(&format!("{line} --decode {nodes} --fit-chunks"));
    assert_eq!(again.recommended.strain, fitted.recommended.strain);
}

#[test]
fn a_plan_holds_its_longest_request_although_few_are_that_long() {
    let line = "--rate 0.02 --ttft-target 1h --max-nodes 1 --max-step-tokens 512 \
                --prompt-tokens 4000~3000 --requests 40";
    let narrow = plan_stated(TIGHT, None, &format!("{line} --decode 1 --tensor-parallel 2"));
    assert!(narrow.meets_targets && narrow.recommended.figures.good < 40, "{narrow}");
    let best = plan_stated(TIGHT, None, line).recommended;
    assert_eq!((best.gpus, best.figures.good), (4, 40));
}

#[test]
fn a_draft_that_does_not_fit_is_left_out_and_costs_no_gpus() {
    let line = "--rate 0.1 --ttft-target 1h --max-nodes 1 --max-step-tokens 512";
    let best = plan_stated(TIGHT, Some("2B"), line).recommended;
    assert_eq!((best.gpus, best.setup.draft_tokens), (2, 0));
}

#[test]
fn nodes_turn_away_what_their_queues_do_not_hold() {
    let line = "--concurrency 300 --requests 300 --ttft-target 1h --decode 1 --draft-tokens 0";
    assert_eq!(plan(line).recommended.figures.good, 256);
}

#[test]
fn models_without_a_name_are_marked_in_the_flags() {
    let flags = plan("--rate 1 --decode 1").deployment.decode_flags;
    assert!(flags.contains("--model MODEL --draft DRAFT"), "{flags}");
}

#[test]
fn tight_gaps_call_for_prefill_nodes_and_no_smaller_cluster_would_do() {
    let line = "--rate 12 --requests 300 --ttft-target 2s --gap-target 40ms --draft-tokens 0 \
                --max-step-tokens 512";
    let best = plan(&format!("{line} --max-nodes 10"));
    let nodes = best.recommended.nodes();
    assert!(
        best.meets_targets
            && best.recommended.setup.prefill_nodes > 0
            && best.highest_rate >= Some(12.0),
        "{best}"
    );
    for prefill in 0..nodes - 1 {
        assert!(
            !plan(&format!("{line} --prefill {prefill} --decode {}", nodes - 1 - prefill))
                .meets_targets
        );
    }
    assert!(plan(&format!("{line} --nodes {nodes}")).meets_targets);
}

#[test]
fn it_says_when_not_disaggregating_is_better_and_that_it_has_simulated() {
    let best = plan("--rate 1 --ttft-target 2s --tpot-target 25ms --max-step-tokens 512");
    let setup = best.recommended.setup;
    let text = best.to_string();
    // A plain step takes longer than the target, so only a draft can meet it.
    assert!(
        setup.prefill_nodes == 0
            && setup.draft_tokens > 0
            && best.recommended.usage.draft_share > 0.0,
        "{text}"
    );
    for words in [
        "Not disaggregating is better",
        "Simulated figures",
        "Simulated: Meets",
        "by simulation",
        "unmeasured costs from stated figures",
        "These costs are unmeasured",
    ] {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn targets_that_no_cluster_meets_are_not_called_met() {
    let best =
        plan("--rate 1 --ttft-target 1ms --max-nodes 3 --draft-tokens 0 --max-step-tokens 512");
    assert!(!best.meets_targets && best.to_string().contains("No cluster of this size meets"));
}

#[test]
fn a_plan_shows_what_its_tiers_gain_and_what_larger_ones_would() {
    let agents = |tiers: &str| {
        plan(&format!(
            "--agent --context-tokens 6000 --tool-tokens 600 --concurrency 12 --think-time 60s~30s \
             --decode 1 --draft-tokens 0 --ttft-target 2s {tiers}"
        ))
    };
    let small = agents("--kv-host 1GiB");
    let sizes = &small.tier_sizes;
    assert!(sizes.len() > 2 && sizes[0].host_bytes == 0 && sizes[1].is_planned, "{small}");
    assert!(sizes.is_sorted_by(|a, b| a.computed_share > b.computed_share), "{small}");
    let largest = sizes[sizes.len() - 1];
    assert!(largest.reusable_cached_share > 0.97 && largest.attainment > sizes[0].attainment);
    assert!(small.to_string().contains("1.0 GiB (planned)"), "{small}");
    assert!(small.deployment.decode_flags.ends_with("--kv-host 1Gi"));

    let disk = agents("--kv-host 0 --kv-disk-size 100GiB");
    assert_eq!(disk.tier_sizes.len(), 2, "{disk}");
    assert!(
        disk.deployment.decode_flags.ends_with("--kv-host 0 --kv-disk DIR --kv-disk-size 100Gi")
    );
    assert_eq!(disk.deployment.chart_values["models"]["main"]["decode"]["kvDisk"]["size"], "100Gi");
    let slow = agents("--kv-host 0 --kv-disk-size 100GiB --disk-bandwidth 0.01");
    assert!(slow.recommended.usage.declined_tokens > disk.recommended.usage.declined_tokens);

    let unshared = plan("--rate 2 --decode 1");
    assert!(unshared.tier_sizes.is_empty() && !unshared.deployment.decode_flags.contains("--kv-"));
}
