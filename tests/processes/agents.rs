//! Codex over Responses and opencode over Messages, with an empty environment and home.
//!
//! `make test-agents` runs these in a network namespace that holds only the cluster.

use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tandem_tests::stand_in::{StandIn, Turn};
use tempfile::TempDir;
use tokio::process::Command;

use crate::sdks::{GRANITE, KEY, call, granite, stand_in};

/// The longest that a turn may take, on a real model too. It is no speed target.
const HANG: Duration = Duration::from_secs(900);
/// Only for the scripted model, whose commands are known. Codex's sandbox does not start in every container.
const UNCONFINED: &str = "--sandbox=danger-full-access";
const NOTE: &str = "the tide turns at noon";

/// A home with nothing but a project that has one file.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let interfaces = std::fs::read_to_string("/proc/self/net/dev").unwrap();
        let names = interfaces.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
        assert_eq!(Vec::from_iter(names), ["lo"], "the agents must not reach a network");
        let home = Self(TempDir::new().unwrap());
        home.write("project/note.txt", NOTE);
        home
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }

    /// Returns the standard output of an agent that `make test-agents` has installed.
    async fn run(&self, agent: &str, args: &[&str]) -> String {
        let tools = concat!(env!("CARGO_MANIFEST_DIR"), "/../../.tools/agents/bin");
        let mut command = Command::new(format!("{tools}/{agent}"));
        command.args(args).current_dir(self.0.path().join("project")).env_clear();
        command.env("HOME", self.0.path()).env("PATH", format!("{tools}:/usr/bin:/bin"));
        command.env("TANDEM_API_KEY", KEY).stdin(Stdio::null()).kill_on_drop(true);
        let output = tokio::time::timeout(HANG, command.output()).await.expect("it hangs").unwrap();
        let [out, err] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{out}{err}");
        out
    }

    /// Writes the settings that the manual gives in its block of this language.
    fn configure(&self, language: &str, file: &str, address: &str, model: &str) {
        let manual = include_str!("../../docs/from-vllm.md");
        let (_, block) = manual.split_once(&format!("```{language}\n")).unwrap();
        let (settings, _) = block.split_once("```").unwrap();
        self.write(file, &settings.replace("127.0.0.1:8000", address).replace("MODEL", model));
    }

    fn for_codex(address: &str, model: &str) -> Self {
        let home = Self::new();
        home.configure("toml", ".codex/config.toml", address, model);
        home
    }

    fn for_opencode(address: &str, model: &str) -> Self {
        let home = Self::new();
        home.configure("json", "project/opencode.json", address, model);
        home
    }

    /// The events of one turn.
    async fn events(&self, agent: &str, args: &[&str]) -> Vec<Value> {
        let lines = self.run(agent, args).await;
        lines.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
    }

    /// Returns the agent's last words, and the turn's prompt tokens: all, and those that were cached.
    async fn codex(&self, args: &[&str]) -> (String, [u64; 2]) {
        let exec = ["exec", "--json", "--skip-git-repo-check"];
        let events = self.events("codex", &[&exec, args].concat()).await;
        let said = events.iter().rfind(|event| event["item"]["type"] == "agent_message");
        let said = said.unwrap_or_else(|| panic!("{events:?}"))["item"]["text"].as_str().unwrap();
        let usage = &events[events.len() - 1]["usage"];
        (
            said.into(),
            ["input_tokens", "cached_input_tokens"].map(|name| usage[name].as_u64().unwrap()),
        )
    }

    /// As [`Self::codex`].
    async fn opencode(&self, args: &[&str]) -> (String, [u64; 2]) {
        let events = self.events("opencode", &[&["run", "--format", "json"], args].concat()).await;
        let said = events.iter().rfind(|event| event["type"] == "text");
        let said = said.unwrap_or_else(|| panic!("{events:?}"))["part"]["text"].as_str().unwrap();
        let tokens = &events[events.len() - 1]["part"]["tokens"];
        let [fresh, cached] =
            [&tokens["input"], &tokens["cache"]["read"]].map(|n| n.as_u64().unwrap());
        (said.into(), [fresh + cached, cached])
    }
}

/// Reads the note with the agent's shell, patches a file if it can, and says what the note held.
fn script(prompt: &str) -> String {
    let patch = "*** Begin Patch\n*** Add File: new.txt\n+\"high\" \\ low\n*** End Patch\n";
    let offers = |tool: &str| prompt.contains(&format!("\"name\": \"{tool}\""));
    let answer = match prompt.matches("<tool_response>").count() {
        0 if offers("exec_command") => call("exec_command", r#"{"cmd": "cat note.txt"}"#),
        0 if offers("bash") => call("bash", r#"{"command": "cat note.txt"}"#),
        1 if offers("apply_patch") => {
            call("apply_patch", &format!("{{\"input\": {}}}", json!(patch)))
        }
        _ if prompt.contains(NOTE) => format!("It says: {NOTE}"),
        _ => "Tides".into(),
    };
    format!("<think>\nThe note will tell.\n</think>\n\n{answer}")
}

/// Each request of the conversation has to find the prompt before it cached, and the reasoning has to come back.
fn check_turns(agent: &str, model: &StandIn, count: usize) {
    let turns = Vec::from_iter(
        model.turns().into_iter().filter(|turn| turn.prompt.starts_with("<s>tools")),
    );
    assert_eq!(turns.len(), count);
    assert!(turns[1].prompt.contains("<think>\nThe note will tell.\n</think>\n"));
    for [Turn { tokens: earlier, .. }, Turn { tokens, cached, .. }] in turns.array_windows() {
        println!("{agent}: {cached} of {tokens} tokens cached, after a prompt of {earlier}");
        assert!(cached * 10 >= earlier * 9);
    }
}

#[tokio::test]
#[ignore = "needs the agents and a namespace; make test-agents runs it"]
async fn codex_calls_a_function_and_a_custom_tool() {
    let model = stand_in(script).await;
    let home = Home::for_codex(&model.cluster.http.address, "scripted");
    let said = format!("It says: {NOTE}");
    assert_eq!(home.codex(&[UNCONFINED, "What does note.txt say?"]).await.0, said);
    assert_eq!(home.codex(&[UNCONFINED, "resume", "--last", "Once more."]).await.0, said);
    check_turns("codex", &model, 3);

    // Codex offers its tool with a Lark grammar only to a model whose description asks for that.
    let catalog: Value =
        serde_json::from_str(&home.run("codex", &["debug", "models", "--bundled"]).await).unwrap();
    let mut known = catalog["models"].as_array().unwrap().iter();
    let mut entry = known.find(|model| model["slug"] == "gpt-5.5").unwrap().clone();
    entry["slug"] = "scripted".into();
    home.write("models.json", &json!({"models": [entry]}).to_string());
    let catalog = format!("model_catalog_json={}", home.0.path().join("models.json").display());
    assert_eq!(home.codex(&[UNCONFINED, "--config", &catalog, "Copy the note."]).await.0, said);
    let patched = std::fs::read_to_string(home.0.path().join("project/new.txt")).unwrap();
    assert_eq!(patched, "\"high\" \\ low\n");
}

#[tokio::test]
#[ignore = "needs the agents and a namespace; make test-agents runs it"]
async fn opencode_calls_a_tool() {
    let model = stand_in(script).await;
    let home = Home::for_opencode(&model.cluster.http.address, "scripted");
    let said = format!("It says: {NOTE}");
    assert_eq!(home.opencode(&["What does note.txt say?"]).await.0, said);
    assert_eq!(home.opencode(&["--continue", "Once more."]).await.0, said);
    check_turns("opencode", &model, 3);
}

#[tokio::test]
#[ignore = "needs the agents and a namespace; make test-agents runs it"]
async fn both_finish_two_plain_turns_on_a_real_model() {
    let server = granite().await;
    let [first, second] = ["France", "Italy"]
        .map(|land| format!("What is the capital of {land}? Answer in one word."));
    let codex = Home::for_codex(&server.http, GRANITE);
    let opencode = Home::for_opencode(&server.http, GRANITE);
    // A real model must run no command.
    opencode.write(".config/opencode/opencode.json", r#"{"permission": "deny"}"#);
    for (agent, (paris, [prompt, _]), (rome, [_, cached])) in [
        ("codex", codex.codex(&[&first]).await, codex.codex(&["resume", "--last", &second]).await),
        (
            "opencode",
            opencode.opencode(&[&first]).await,
            opencode.opencode(&["--continue", &second]).await,
        ),
    ] {
        println!(
            "{agent}: {paris:?} and {rome:?}; {cached} tokens cached, after a prompt of {prompt}"
        );
        // The prompts hold the date and a path, so the words vary.
        assert!(!paris.is_empty() && !rome.is_empty() && cached * 10 >= prompt * 9);
    }
}
