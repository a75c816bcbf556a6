//! Controllers over a table whose nodes report made-up traffic. Steps take 10 ms, and 0.3 ms more for each row.

use std::collections::BTreeSet;

use tandem_domain::{Demand, Forecast, LatencyModel, Limits, NodeId, Role, TERMS, Work};

use crate::{Disaggregate, Job, NodeInfo, Report, RoleChange, RoleController, Table};

/// What comes in a second.
#[derive(Clone, Copy)]
struct Traffic {
    requests: f64,
    prompt: usize,
    answer: f64,
}

const LONG_PROMPTS: Traffic = Traffic { requests: 4.0, prompt: 2000, answer: 10.0 };
const LONG_ANSWERS: Traffic = Traffic { prompt: 20, answer: 2000.0, ..LONG_PROMPTS };

fn id(name: &str) -> NodeId {
    NodeId(name.into())
}

struct Site {
    table: Table,
    controller: RoleController,
    /// The first letter of each is its flag. The last one reports all the traffic.
    nodes: Vec<&'static str>,
    prefill: BTreeSet<NodeId>,
    demand: Demand,
    now: f64,
    changes: Vec<(f64, RoleChange)>,
}

impl Site {
    fn new(disaggregate: Disaggregate, nodes: &'static str) -> Self {
        let mut site = Self {
            table: Table::new(disaggregate.into(), 0),
            controller: RoleController::new(disaggregate.into()),
            nodes: nodes.split(' ').collect(),
            prefill: BTreeSet::new(),
            demand: Demand::default(),
            now: 0.0,
            changes: Vec::new(),
        };
        for name in site.nodes.clone() {
            let role = match &name[..1] {
                "p" => Role::Prefill,
                "d" => Role::Decode,
                _ => Role::Auto,
            };
            let limits = Limits { vocab: 9, context: 9999, pool_tokens: 1 << 17 };
            let names = vec!["model".into()];
            site.table.insert(id(name), NodeInfo { role, names, revision: "r".into(), limits });
            site.table.report(&id(name), report(Work::default(), Demand::default()));
        }
        site
    }

    /// Returns the nodes with `--role auto` that then prefill.
    fn serve(&mut self, traffic: Traffic, seconds: f64) -> String {
        let interval = self.controller.interval();
        for _ in 0..(seconds / interval) as usize {
            self.now += interval;
            let prompt = Work::prompt(traffic.prompt, 0) * interval;
            self.demand.note_admitted(prompt * traffic.requests);
            self.demand.generated_tokens += (traffic.requests * traffic.answer * interval) as u64;
            let last = id(self.nodes.last().unwrap());
            self.table.report(&last, report(Work::default(), self.demand));
            for change in self.controller.decide(self.now, &self.table.census()) {
                match change.role {
                    Role::Prefill => self.prefill.insert(change.node.clone()),
                    _ => self.prefill.remove(&change.node),
                };
                self.table.set_auto_prefill(self.prefill.clone());
                self.changes.push((self.now, change));
            }
        }
        Vec::from_iter(self.prefill.iter().map(|node| &*node.0)).join(" ")
    }
}

fn report(work: Work, demand: Demand) -> Report {
    let forecast = Forecast {
        latency: Some(LatencyModel::prior(0.01)),
        precision: [1.0; TERMS],
        overrun: 1.1,
        step_tokens: 512,
        free_tokens: 1 << 17,
        work,
        demand,
        ..Forecast::default()
    };
    Report { forecast, ..Report::default() }
}

#[test]
fn nodes_follow_a_swing_one_at_a_time_and_then_hold_still() {
    let mut site = Site::new(Disaggregate::Auto, "a1 a2 a3 a4");
    assert_eq!(site.serve(LONG_PROMPTS, 600.0), "a1 a2 a3");
    assert_eq!(site.serve(LONG_ANSWERS, 600.0), "");
    assert_eq!(site.changes.len(), 6);
    assert!(site.changes.windows(2).all(|pair| pair[1].0 - pair[0].0 >= 3.0));
}

#[test]
fn a_burst_that_is_over_within_the_dwell_time_moves_no_node() {
    let mut site = Site::new(Disaggregate::Auto, "a1 a2 a3 a4");
    site.serve(LONG_ANSWERS, 60.0);
    site.serve(Traffic { prompt: 2000, ..LONG_ANSWERS }, 1.0);
    site.serve(LONG_ANSWERS, 60.0);
    assert_eq!(site.changes, []);
}

#[test]
fn prompts_that_are_turned_away_count() {
    let mut site = Site::new(Disaggregate::Auto, "a1 a2 a3 a4");
    for _ in 0..60 {
        site.demand.note_refused(Work::prompt(8000, 0) * 8.0);
        site.serve(LONG_ANSWERS, 1.0);
    }
    assert!(!site.prefill.is_empty());
}

#[test]
fn nodes_with_a_fixed_role_count_and_never_move() {
    assert_eq!(Site::new(Disaggregate::Auto, "d1 a1 a2").serve(LONG_PROMPTS, 60.0), "a1 a2");
    let even = Traffic { prompt: 500, answer: 300.0, ..LONG_PROMPTS };
    assert_eq!(Site::new(Disaggregate::Auto, "a1 a2 a3 a4").serve(even, 60.0), "a1 a2");
    assert_eq!(Site::new(Disaggregate::Auto, "p1 p2 a1 a2").serve(even, 60.0), "");
}

#[test]
fn the_last_decode_node_stays_and_none_prefills_without_handoffs() {
    assert_eq!(Site::new(Disaggregate::Auto, "a1").serve(LONG_PROMPTS, 60.0), "");
    assert_eq!(Site::new(Disaggregate::Always, "p1 a1").serve(LONG_PROMPTS, 60.0), "");
    assert_eq!(Site::new(Disaggregate::Never, "a1 a2 a3").serve(LONG_PROMPTS, 60.0), "");
}

#[test]
fn the_node_with_the_least_to_finish_moves_first() {
    let mut site = Site::new(Disaggregate::Auto, "a1 a2 a3 d1");
    for (name, context) in [("a1", 900), ("a2", 100), ("a3", 500)] {
        site.table.report(&id(name), report(Work::answer(context), Demand::default()));
    }
    site.serve(LONG_PROMPTS, 60.0);
    let order = Vec::from_iter(site.changes.iter().map(|(_, change)| &*change.node.0));
    assert_eq!(order, ["a2", "a3", "a1"]);
}

fn job() -> Job<'static> {
    Job { revision: "r", prompt: 50, prefix_hashes: &[], answer: 9, takes_kv: true, avoid: &[] }
}

#[test]
fn a_prefill_node_decodes_at_once_when_the_last_decode_node_dies_or_drains() {
    for is_draining in [false, true] {
        let mut site = Site::new(Disaggregate::Always, "a3 a2 a1");
        site.prefill = [id("a1"), id("a2")].into();
        site.table.set_auto_prefill(site.prefill.clone());
        match is_draining {
            true => site.table.report(&id("a3"), Report { is_draining, ..Report::default() }),
            false => site.table.remove(&id("a3")),
        }
        let route = site.table.route(0.0, &job()).unwrap();
        assert_eq!([route.decode.node, route.prefill.unwrap().node], [id("a1"), id("a2")]);
        assert_eq!(site.table.models().len(), 1);
        assert_eq!(site.serve(LONG_PROMPTS, 0.5), "a2");
    }
}

#[test]
fn a_node_keeps_its_assignments_and_cached_prefixes_through_a_change() {
    let mut table = Site::new(Disaggregate::Always, "a1 a2").table;
    let prefix_hashes = &[1, 2, 3].map(tandem_domain::PrefixHash);
    let job = Job { prefix_hashes, ..job() };
    let first = table.route(0.0, &job).unwrap().decode;
    table.set_auto_prefill([first.node.clone()].into());
    assert_eq!(table.assignments(), 1);
    let prefill = table.route(0.0, &job).unwrap().prefill.unwrap();
    assert_eq!((prefill.node, prefill.cached), (first.node, 48));
}
