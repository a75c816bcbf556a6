//! `tandem serve`, with launch lines of vLLM.

use std::process::Stdio;

use serde_json::{Value, json};
use tandem_tests::http::{Http, read, with};
use tandem_tests::process::{Server, finish};
use tandem_tests::tiny::{Tiny, edit_json};
use tempfile::TempDir;
use tokio::process::Command;

use crate::{path, refuse, tandem};

/// `tandem` with the words of a line, and with none of the caller's `VLLM_` variables.
pub fn run(line: &str) -> Command {
    let mut command = tandem(&Vec::from_iter(line.split_whitespace()));
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("VLLM_")) {
        command.env_remove(name);
    }
    command.env("TANDEM_GRPC", "127.0.0.1:0");
    command
}

/// The fingerprint, tokens and log-probabilities of a sampled chat answer.
async fn answer(server: &Server, changes: Value) -> Value {
    let request = json!({
        "messages": [{"role": "user", "content": "Hello"}], "seed": 7, "max_tokens": 40,
        "ignore_eos": true, "logprobs": true, "return_token_ids": true,
    });
    let request = with(&request, &changes).to_string();
    let post = Http::new(&server.http).request("POST", "/v1/chat/completions");
    let (status, json) = read(post.bearer_auth("sesame").body(request).send().await.unwrap()).await;
    assert_eq!(status, 200, "{json}");
    let choice = &json["choices"][0];
    assert_eq!(choice["token_ids"].as_array().unwrap().len(), 40);
    json!([json["system_fingerprint"], choice["token_ids"], choice["logprobs"]])
}

#[tokio::test]
async fn serve_gives_the_tokens_of_up_and_names_what_it_skips_but_no_key() {
    let model = Tiny::default().write();
    let draft = Tiny::default().draft().write();
    let (model, draft) = (path(&model), path(&draft));
    let up = Server::start(run(&format!("up --model {model} --max-model-len 256"))).await;
    let mut serve = run(&format!(
        "serve {model} --host 127.0.0.1 --port 0 -tp 2 --max_model_len=0.256k --threads 2 \
         --served-model-name a b --max-num-batched-tokens 16 --gpu-memory-utilization 0.9 \
         --speculative-config.model {draft} --speculative-config.num_speculative_tokens 3 \
         --enforce-eager --hf-token sesame"
    ));
    serve.env("VLLM_API_KEY", "sesame").env("VLLM_USE_V1", "sesame");
    serve.env("TANDEM_LOG", "tandem=trace").stderr(Stdio::piped());
    let mut serve = Server::start(serve).await;

    assert_eq!(answer(&serve, json!({"model": "b"})).await, answer(&up, json!({})).await);
    assert_eq!(Http::new(&serve.http).get("/v1/models").await.0, 401);
    serve.child.start_kill().unwrap();
    let log = String::from_utf8(serve.child.wait_with_output().await.unwrap().stderr).unwrap();
    for skipped in ["skipping --enforce-eager:", "skipping VLLM_USE_V1:"] {
        assert_eq!(log.matches(skipped).count(), 1, "{log}");
    }
    assert!(!log.contains("sesame"), "{log}");
}

#[tokio::test]
async fn overrides_give_the_answers_of_a_checkpoint_that_has_those_settings() {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512});
    let sampling = json!({"temperature": 0.5, "top_k": 9});
    let edited = Tiny::default().write();
    edit_json(&edited.path().join("config.json"), &json!({"rope_scaling": yarn}));
    std::fs::write(edited.path().join("generation_config.json"), sampling.to_string()).unwrap();
    let plain = Tiny::default().write();
    let others = json!({"do_sample": false, "top_p": 0.1}).to_string();
    std::fs::write(plain.path().join("generation_config.json"), others).unwrap();

    let up = Server::start(run(&format!("up --model {}", path(&edited)))).await;
    let serve = run(&format!(
        "serve {} --rope-scaling {yarn} --max-model-len 2K --generation-config vllm \
         --override-generation-config {sampling}",
        path(&plain)
    ));
    let serve = Server::start(serve).await;
    assert_eq!(answer(&serve, json!({})).await, answer(&up, json!({})).await);
}

#[tokio::test]
async fn a_default_template_variable_holds_unless_the_request_sets_it() {
    let model = Tiny::default().write();
    let template = "  {% if enable_thinking is false %}fast{% else %}slow{% endif %} {{ extra | tojson }} \
                    {{ strftime_now('%Y') }} {{ messages[0].content }}";
    edit_json(&model.path().join("tokenizer_config.json"), &json!({"chat_template": template}));
    let extra = json!({"a": [null, "%}\"\n"], "b": {"c": -1}});
    let defaults = json!({"enable_thinking": false, "extra": extra, "template_date": "1999-01-31"});
    let serve = run(&format!("serve {} --default-chat-template-kwargs {defaults}", path(&model)));
    let serve = Server::start(serve).await;
    let http = Http::new(&serve.http);
    for (variables, speed) in [(json!({}), "fast"), (json!({"enable_thinking": true}), "slow")] {
        let messages = json!([{"role": "user", "content": "Hi"}]);
        let chat = json!({"messages": messages, "chat_template_kwargs": variables});
        let tokens = http.post("/tokenize", &chat).await["tokens"].take();
        let prompt = http.post("/detokenize", &json!({"tokens": tokens})).await["prompt"].take();
        assert_eq!(
            prompt,
            format!(r#"{speed} {{"a": [null, "%}}\"\n"], "b": {{"c": -1}}}} 1999 Hi"#)
        );
    }
}

#[tokio::test]
async fn what_serve_cannot_honour_stops_the_start() {
    let model = Tiny::default().write();
    let serve = |flags: &str| run(&format!("serve {} {flags}", path(&model)));
    for (flags, cause) in [
        ("--enable-lora", "--enable-lora is not supported"),
        ("--max-num-seq 4", "the nearest is --max-num-seqs"),
    ] {
        let (code, out, err) = finish(serve(flags)).await;
        assert!(code == Some(2) && out.is_empty() && err.contains(cause), "{err}");
    }
    refuse(serve("-q fp8"), "does not quantize to fp8", "--quantize int8").await;
    let mut cramped = serve("--gpu-memory-utilization 0.000001");
    cramped.env("TANDEM_LOG", "error");
    refuse(cramped, "--gpu-memory-utilization allows", "raise it").await;
    // With no model, it could not serve even if the check failed.
    let empty = TempDir::new().unwrap();
    let exposed = run(&format!("serve {} --host 0.0.0.0", path(&empty)));
    refuse(exposed, "beyond loopback", "--api-key").await;
}
