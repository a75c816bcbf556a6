//! The planner's search, held to trying every cluster.

use tandem_loadtest::plan::{ModelFlags, NodeChoices, Plan};
use tandem_loadtest::workload::Workload;
use tandem_sim::{Device, Profile, Shard};

use crate::flags;

/// A slow device, so that a small load needs several.
const CARD: Device =
    Device { name: "a card", memory: 3e9, bandwidth: 1e11, operations: 4e12, ..Device::A100 };
const LENGTHS: &str = "--prompt-tokens 100-400 --output-tokens 30 --requests 150";

fn plan(line: &str) -> Plan {
    let profile = Profile::stated(&CARD, &Shard::dense(1e9), Some(&Shard::dense(5e7))).unwrap();
    let flags = flags(&format!("{LENGTHS} {line}"));
    let choices = NodeChoices::measured(profile, flags.cluster.widths).unwrap();
    let workload = Workload::open(flags.workload, 1).unwrap();
    Plan::make(&flags.cluster, &choices, &ModelFlags::default(), &workload, flags.targets).unwrap()
}

#[test]
fn tight_gaps_call_for_prefill_nodes_and_no_smaller_cluster_would_do() {
    let line =
        "--rate 12 --ttft-target 2s --gap-target 40ms --draft-tokens 0 --max-step-tokens 512";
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
