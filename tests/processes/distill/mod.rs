//! `distill`, on a tiny model.

mod bad_input;
mod serving;

use std::path::{Path, PathBuf};
use std::process::Stdio;

use serde_json::{Value, json};
use tandem_engine::Draft;
use tandem_tests::client::HANG;
use tandem_tests::cluster::{cpu, load_models};
use tandem_tests::process::command;
use tandem_tests::tiny::Tiny;
use tandem_tests::{block_draft, eagle};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::{path, refuse, succeed, tandem};

fn prompt(number: u64) -> String {
    let mut rng = fastrand::Rng::with_seed(number);
    (0..rng.usize(4..12)).map(|_| rng.lowercase()).collect()
}

/// A target, prompts for it, and a place for its draft.
struct Workshop {
    model: TempDir,
    folder: TempDir,
}

impl Workshop {
    fn new(model: Tiny, prompts: u64) -> Self {
        let workshop = Self { model: model.write(), folder: TempDir::new().unwrap() };
        workshop.set_prompts((0..prompts).map(|number| json!({"prompt": prompt(number)})));
        workshop
    }

    fn set_prompts(&self, rows: impl Iterator<Item = Value>) {
        let lines = String::from_iter(rows.map(|row| format!("{row}\n")));
        std::fs::write(self.folder.path().join("prompts.jsonl"), lines).unwrap();
    }

    fn out(&self) -> PathBuf {
        self.folder.path().join("new/draft")
    }

    /// It runs out of prompts and epochs long before its time.
    fn distill(&self, flags: &[&str]) -> Command {
        let mut distill = tandem(&[&["distill", "--model", path(&self.model)], flags].concat());
        let usual = [
            ("PROMPTS", "prompts.jsonl"),
            ("OUT", "new/draft"),
            ("TIME", "55s"),
            ("MAX_TOKENS", "40"),
        ];
        distill.envs(usual.map(|(name, value)| (format!("TANDEM_{name}"), value)));
        distill.current_dir(self.folder.path()).env("TANDEM_THREADS", "1");
        distill
    }
}

/// The first so many numbers after `label`.
fn numbers<const N: usize>(text: &str, label: &str) -> [f64; N] {
    let mut words = text.split_once(label).unwrap_or_else(|| panic!("{text}")).1.split_whitespace();
    [(); N].map(|()| {
        words.find_map(|word| word.trim_end_matches(['x', ',', ';']).parse().ok()).unwrap()
    })
}

fn held_out(summary: &str) -> [f64; 2] {
    numbers(summary, "draft tokens a step:")
}

fn listing(folder: &Path) -> Vec<String> {
    let files =
        std::fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string());
    let mut names = Vec::from_iter(files.map(Result::unwrap));
    names.sort();
    names
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_draft_is_accepted_more_than_before_and_serves_well_wherever_it_runs() {
    let workshop = Workshop::new(Tiny::default(), 150);
    let (summary, progress) = succeed(workshop.distill(&["--vocab", "90"])).await;
    println!("{progress}{summary}");
    let [before, after] = held_out(&summary);
    assert!(before < 1.1 && after > 1.5, "{summary}");
    let lines = Vec::from_iter(progress.lines().filter(|line| line.starts_with("training:")));
    let [first, last] =
        [lines[0], lines[lines.len() - 1]].map(|line| numbers::<2>(line, "held out:"));
    assert!(last[0] < first[0] && first[1] == before, "{progress}");
    for row in ["\nnone", "before: lookup", "after: new/draft"] {
        assert!(numbers::<3>(&summary, row).iter().all(|figure| *figure > 0.0), "{summary}");
    }
    assert_eq!(listing(&workshop.out()), ["config.json", "model.safetensors"]);

    serving::accepts_as_in_training(&workshop, 150, after).await;
    serving::drafts_alike_after_a_handoff_a_cache_hit_and_a_failover(&workshop).await;
    serving::rolls_out_node_by_node(&workshop).await;
    let other = Tiny { seed: 2, ..Tiny::default() }.write();
    let out = workshop.out();
    let generate =
        tandem(&["generate", "Hi", "--model", path(&other), "--draft", out.to_str().unwrap()]);
    refuse(generate, "which has other weights", "tandem distill").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_block_draft_is_accepted_more_than_before_and_serves_well_wherever_it_runs() {
    let workshop = Workshop::new(Tiny::default(), 150);
    let (summary, _) = succeed(workshop.distill(&["--kind", "dspark", "--vocab", "90"])).await;
    let [before, after] = held_out(&summary);
    assert!(before < 1.1 && after > 1.5, "{summary}");
    serving::accepts_as_in_training(&workshop, 150, after).await;
    serving::drafts_alike_after_a_handoff_a_cache_hit_and_a_failover(&workshop).await;
    let out = workshop.out();
    let tuning = workshop.distill(&["--draft", out.to_str().unwrap(), "--out", "other"]);
    refuse(tuning, "blocks of mask tokens", "leave out --draft").await;
    let models = ["--model", path(&workshop.model), "--draft", out.to_str().unwrap()];
    for (words, cause, remedy) in [
        (["generate", "--max-step-tokens=38", "Hello"], "blocks of 6", "at least 39"),
        (["plan", "--gpu=h100", "--rate=1"], "block draft", "--draft none"),
    ] {
        refuse(tandem(&[&words[..], &models].concat()), cause, remedy).await;
    }
}

#[tokio::test]
async fn a_small_model_with_every_switch_is_tuned_and_stays_a_model() {
    let model = Tiny { window: Some(30), is_tied: false, ..Tiny::default() };
    let workshop = Workshop::new(model, 150);
    let small = Tiny { layers: 1, shards: 2, ..model.draft() }.write();
    let (summary, _) = succeed(workshop.distill(&["--draft", path(&small)])).await;
    let [before, after] = held_out(&summary);
    assert!(after > before, "{summary}");
    serving::accepts_as_in_training(&workshop, 150, after).await;
    let out = workshop.out();
    succeed(tandem(&["generate", "Hi", "--max-tokens", "3", "--model", out.to_str().unwrap()]))
        .await;
}

#[tokio::test]
async fn an_eagle_draft_is_tuned_in_its_own_layout_on_chats() {
    let model = Tiny { window: Some(30), ..Tiny::default() };
    let workshop = Workshop::new(model, 0);
    let base = eagle::random(&model, &[0, 2]);
    let said = |from, number| json!({"from": from, "value": prompt(number).repeat(10)});
    let asked = |number| json!({"from": "human", "value": prompt(number)});
    let chat =
        |n| json!({"conversations": [asked(n), said("gpt", n), asked(n + 99), said("gpt", n)]});
    workshop.set_prompts((0..60).map(chat));
    let (summary, _) = succeed(workshop.distill(&["--draft", path(&base)])).await;
    let [before, after] = held_out(&summary);
    let [_, answers] = numbers(&summary, "Trained for");
    // Two turns of 54 chats, four times over.
    assert!(after > before && (400.0..=432.0).contains(&answers), "{summary}");
    let weights = std::fs::read(workshop.out().join("model.safetensors")).unwrap();
    assert!(String::from_utf8_lossy(&weights).contains("\"midlayer.hidden_norm.weight\""));
}

/// Kills a run once `is_due` holds, which is asked after each line of its progress and often between.
async fn kill_when(mut distill: Command, is_due: impl Fn(&str) -> bool) {
    let mut child = distill.stderr(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let mut said = String::new();
    while !is_due(&said) {
        if let Ok(line) = tokio::time::timeout(HANG / 20_000, lines.next_line()).await {
            said += &line.unwrap().unwrap_or_else(|| panic!("it has ended: {said}"));
        }
    }
    child.kill().await.unwrap();
}

#[tokio::test]
async fn a_killed_run_leaves_a_draft_and_goes_on_where_it_was() {
    let workshop = Workshop::new(Tiny::default(), 300);
    let out = workshop.out();
    let work = workshop.out().join("distill-work");
    let record =
        || serde_json::from_slice::<Value>(&std::fs::read(work.join("run.json")).unwrap()).unwrap();
    let run = |flags: &[&str]| workshop.distill(&[flags, &["--time", "100s"]].concat());
    kill_when(run(&[]), |_| work.join("training-20.safetensors").exists()).await;
    let first = std::fs::read(work.join("training-0.safetensors")).unwrap();
    assert_eq!(record()["version"], 1);
    refuse(run(&[]), "cut short", "--resume").await;
    let small = Tiny::default().draft().write();
    refuse(run(&["--resume", "--kind", "dspark"]), "had another --kind", "--overwrite").await;
    refuse(run(&["--resume", "--draft", path(&small)]), "had another --draft", "--overwrite").await;

    kill_when(run(&["--resume"]), |said| said.matches("; saved").count() > 1).await;
    assert!(std::fs::read(work.join("training-0.safetensors")).unwrap() == first);
    let generate =
        ["generate", "Hi", "--max-tokens", "9", "--model", path(&workshop.model), "--draft"];
    succeed(tandem(&[&generate[..], &[out.to_str().unwrap()]].concat())).await;
    let saved = record()["training"]["saved"].as_f64().unwrap();

    let (summary, progress) = succeed(run(&["--resume"])).await;
    let [before, after] = held_out(&summary);
    let [_, resumed] = numbers(&progress, "held out:");
    assert!(!progress.contains("answered") && (resumed - saved).abs() < 0.1, "{saved}: {progress}");
    assert!(before < saved && after >= 0.98 * saved && !work.exists(), "{saved}: {summary}");
    refuse(run(&["--resume"]), "holds no run", "--draft").await;
}

#[tokio::test]
#[ignore = "needs the speculators package; `make test-full` runs it"]
async fn the_speculators_package_runs_a_distilled_draft_alike() {
    for (kind, script) in [("eagle3", "make_eagle.py"), ("dspark", "make_block_drafts.py")] {
        let workshop = Workshop::new(Tiny::default(), 40);
        succeed(workshop.distill(&["--kind", kind, "--vocab", "64"])).await;
        let out = workshop.out();
        let expected = workshop.folder.path().join("expected.safetensors");
        let mut python = command("speculators-python", &[]);
        python.arg(tandem_tests::fixtures::path(script)).arg("--run");
        python.args([&out, workshop.model.path(), &expected]);
        succeed(python).await;
        let loaded = load_models(cpu(), workshop.model.path(), Draft::Model(&out)).await;
        let errors = match kind {
            "eagle3" => eagle::errors(&loaded, &expected).to_vec(),
            _ => block_draft::errors(&loaded, &expected).to_vec(),
        };
        println!("{kind}: largest errors {errors:.4?}");
        assert!(errors.iter().all(|error| *error < 2.0 * eagle::TOLERANCE), "{errors:?}");
    }
}
