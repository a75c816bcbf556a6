//! What is refused before the long work starts, what is left alone, and a disk that fills.

use std::fs;

use serde_json::json;
use tandem_tests::process::{command, finish};
use tandem_tests::tiny::Tiny;

use super::{Workshop, held_out, listing, prompt};
use crate::{path, refuse, succeed};

#[tokio::test]
async fn prompts_that_cannot_train_a_draft_are_refused_and_nothing_is_written() {
    let workshop = Workshop::new(Tiny::default(), 0);
    type Row = fn(u64) -> serde_json::Value;
    let cases: [(u64, Row, _, _); 5] = [
        (31, |n| json!({"prompt": prompt(n)}), "too few prompts: 31", "at least 32"),
        (99, |n| json!({"prompt": prompt(n % 5)}), "5 of 99 can be used", "repeat"),
        (
            40,
            |n| json!({"prompt": prompt(n).repeat(200)}),
            "0 of 40",
            "no room for an answer within 512",
        ),
        (
            40,
            |n| json!({"input_length": 9 + n, "output_length": 9}),
            "lengths in place of text",
            "real prompts",
        ),
        (
            40,
            |n| if n == 38 { json!({"title": "?"}) } else { json!({"prompt": prompt(n)}) },
            "line 39",
            "no prompt",
        ),
    ];
    for (count, row, cause, remedy) in cases {
        workshop.set_prompts((0..count).map(row));
        refuse(workshop.distill(&[]), cause, remedy).await;
    }
    refuse(workshop.distill(&["--prompts", "none.jsonl"]), "none.jsonl", "").await;
    assert_eq!(listing(workshop.folder.path()), ["prompts.jsonl"]);
}

#[tokio::test]
async fn flags_that_make_no_sense_are_refused() {
    let workshop = Workshop::new(Tiny::default(), 40);
    for (flags, remedy) in [
        (&["--time", "1s"][..], "5s or more"),
        (&["--draft", "lookup"], "leave out --draft"),
        (&["--resume", "--overwrite"], "cannot be used with"),
    ] {
        let (code, _, err) = finish(workshop.distill(flags)).await;
        assert!(code == Some(2) && err.contains(remedy), "{err}");
    }
    refuse(workshop.distill(&["--kv-memory", "64KiB"]), "KV pool holds", "raise --kv-memory").await;
    let narrow = tandem_tests::eagle::random(&Tiny { hidden_size: 40, ..Tiny::default() }, &[1]);
    refuse(workshop.distill(&["--draft", path(&narrow)]), "size 40, not 48", "another draft").await;
    assert_eq!(listing(workshop.folder.path()), ["prompts.jsonl"]);
}

/// Linux has a file system that is always there and never has room.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_is_said_at_once() {
    let distill = Workshop::new(Tiny::default(), 40);
    refuse(
        distill.distill(&["--out", "/proc/draft"]),
        "has 0 B free, and this run needs",
        "make room",
    )
    .await;
}

#[tokio::test]
#[ignore = "needs a mount namespace; `make test-full` runs it"]
async fn a_disk_that_fills_with_answers_still_has_room_for_every_checkpoint() {
    let workshop = Workshop::new(Tiny::default(), 2000);
    // The disk lasts as long as the namespace, so the draft is copied off it.
    let script = r#"mkdir disk && mount -t tmpfs -o size=7m none disk && "$@" && cp -r disk new"#;
    let mut distill = command("unshare", &["--map-root-user", "--mount", "sh", "-c", script, "sh"]);
    distill.args([env!("CARGO_BIN_EXE_tandem"), "distill", "--model", path(&workshop.model)]);
    distill.args(["--prompts", "prompts.jsonl", "--out", "disk/draft", "--threads", "1"]);
    // With --vocab, the draft is as large as the room that was left for it.
    distill.args(["--time", "55s", "--max-tokens", "40", "--vocab", "90"]);
    distill.current_dir(workshop.folder.path());
    let (summary, progress) = succeed(distill).await;
    assert!(progress.contains("the disk is nearly full"), "{progress}");
    let [before, after] = held_out(&summary);
    assert!(after > before, "{summary}");
    assert_eq!(listing(&workshop.out()), ["config.json", "model.safetensors"]);
}

#[tokio::test]
async fn a_folder_is_overwritten_only_if_asked_and_only_where_a_run_wrote_to_it() {
    let workshop = Workshop::new(Tiny::default(), 32);
    let out = workshop.out();
    let model = path(&workshop.model);
    let run = |flags: &[&str]| workshop.distill(&[flags, &["--max-tokens", "8"]].concat());
    fs::create_dir_all(&out).unwrap();
    fs::write(out.join("notes.txt"), "mine").unwrap();
    refuse(run(&[]), "is not empty", "--overwrite").await;
    refuse(run(&["--out", model, "--overwrite"]), "did not write", "another folder").await;
    refuse(run(&["--out", "prompts.jsonl", "--overwrite"]), "Not a directory", "another place")
        .await;
    let held = fs::File::open(&out).unwrap();
    held.lock().unwrap();
    refuse(run(&["--overwrite"]), "another run is writing", "wait").await;
    held.unlock().unwrap();

    let small = Tiny::default().draft().write();
    succeed(run(&["--overwrite", "--draft", path(&small)])).await;
    let weights = fs::read(out.join("model.safetensors")).unwrap();
    refuse(run(&[]), "is not empty", "--overwrite").await;
    refuse(
        run(&["--overwrite", "--draft", "new/../new/draft"]),
        "this run reads",
        "another folder",
    )
    .await;
    assert!(fs::read(out.join("model.safetensors")).unwrap() == weights);
    succeed(run(&["--overwrite"])).await;
    assert_eq!(listing(&out), ["config.json", "model.safetensors", "notes.txt"]);
}
