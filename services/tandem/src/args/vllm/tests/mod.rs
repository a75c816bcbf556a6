use clap::Parser;

use super::*;
use crate::args::{Command, Up};

mod recipes;

/// Translates a line of `NAME=value` variables and then arguments, none of which has a space.
fn launch(line: &str) -> Result<Launch, String> {
    let mut words = line.split_whitespace().peekable();
    let is_variable = |word: &&str| word.starts_with("VLLM_") || word.starts_with("TANDEM_");
    let variables = std::iter::from_fn(|| words.next_if(is_variable)?.split_once('='));
    let environment = variables.map(|(name, value)| (name.into(), value.into())).collect();
    let words = Vec::from_iter(words.map(OsString::from));
    let launch = translate::<Up>(&words, &environment).map_err(|error| error.to_string())?;
    let args = ["tandem", "serve"].into_iter().chain(launch.args.iter().map(String::as_str));
    Command::try_parse_from(args).map_err(|error| error.to_string())?;
    Ok(launch)
}

/// The line has to give just these flags of `tandem up`, and to name just these settings as skipped.
#[track_caller]
fn check(line: &str, flags: &str, skipped: &[&str]) {
    fn sorted<'a>(items: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        let mut items = Vec::from_iter(items);
        items.sort_unstable();
        items
    }
    let launch = launch(line).unwrap_or_else(|error| panic!("{line}: {error}"));
    let args = launch.args.iter().map(String::as_str);
    assert_eq!(sorted(args), sorted(flags.split_whitespace()), "{line}");
    let warnings = launch.warnings();
    let lists = warnings.iter().map(|line| line["skipping ".len()..].split_once(": ").unwrap().0);
    let named = lists.flat_map(|list| list.split(", "));
    assert_eq!(sorted(named), sorted(skipped.iter().copied()), "{line}");
}

#[track_caller]
fn refusal(line: &str) -> String {
    launch(line).err().unwrap_or_else(|| panic!("{line} is accepted"))
}

/// Calls `test` with `--config=FILE`.
fn with_config<T>(yaml: &str, test: impl FnOnce(&str) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, yaml).unwrap();
    test(&format!("--config={}", file.path().display()))
}

#[test]
fn each_mapped_flag_gives_its_own() {
    for (line, flags) in [
        ("--served-model-name a b", "--served-model-name=a --served-model-name=b"),
        ("--api-key a b --api-key=-c", "--api-key=a --api-key=b --api-key=-c"),
        ("--host ::1", "--http=::1:8000"),
        ("--port 81", "--http=127.0.0.1:81 --grpc=127.0.0.1:0"),
        ("--host h --grpc-port 7", "--http=h:8000 --grpc=h:7"),
        ("--ssl-keyfile k --ssl-certfile c", "--tls-key=k --tls-cert=c"),
        (r#"--allowed-origins ["*"]"#, "--allowed-origin=*"),
        ("--revision v1 --tokenizer m --tokenizer-revision v1", "--hub-revision=v1"),
        ("-tp 4 -tp=2 -dp 3", "--tensor-parallel=2 --decode=3"),
        (
            "--max_model_len=32K --kv-cache-memory 2g",
            "--max-model-len=32768 --kv-memory=2000000000",
        ),
        ("--max-model-len -1 -q None --generation-config auto", ""),
        ("--max-model-len auto --kv-cache-dtype auto", ""),
        ("--kv-cache-dtype int8_per_token_head", "--kv-precision=int8"),
        ("--device-memory-utilization .5", "--gpu-memory-utilization=.5"),
        ("--max-num-batched-tokens 1k", "--max-step-tokens=1000"),
        ("--no-async-scheduling", "--overlap-schedule=off"),
        ("--kv-offloading-size 1.5 --kv-disk d", "--kv-disk=d --kv-host=1.5GiB"),
        ("--shutdown-timeout 30", "--drain-timeout=30s"),
        ("-sc.method ngram -sc.num_speculative_tokens=5", "--draft=lookup --draft-tokens=5"),
        ("--speculative-model d --num-speculative-tokens 2", "--draft=d --draft-tokens=2"),
        (
            r#"--rope-scaling {"rope_type":"yarn"} --rope-theta 5"#,
            r#"--hf-overrides={"rope_scaling":{"rope_type":"yarn"},"rope_theta":5}"#,
        ),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            r#"--default-chat-template-kwargs={"enable_thinking":false}"#,
        ),
        (
            "--generation-config vllm --override-generation-config.top_k 5",
            r#"--override-generation-config={"top_k":5,"temperature":null,"top_p":null,"min_p":null,"repetition_penalty":null,"max_new_tokens":null}"#,
        ),
    ] {
        check(&format!("m {line}"), &format!("--model=m --prefill=0 {flags}"), &[]);
    }
}

#[test]
fn the_flags_and_variables_of_up_count_before_vllms() {
    check(
        "--insecure m --prefill 2 --admin_key a --admin-key b -tp 2 --tensor-parallel 4",
        "--insecure --model=m --prefill=2 --admin-key=a --admin-key=b --tensor-parallel=4",
        &["--tensor-parallel-size"],
    );
    check(
        "TANDEM_MODEL=m TANDEM_PREFILL=1 TANDEM_HTTP=[::1]:80 TANDEM_GRPC=[::1]:7 --port 81",
        "--http=[::1]:81",
        &[],
    );
    assert!(refusal("TANDEM_INSECURE=1 m --no-insecure").contains("cannot undo TANDEM_INSECURE"));
}

#[test]
fn what_has_no_meaning_here_is_named_and_skipped() {
    check(
        "-O3 --enforce-eager m --no-enable-lora -pp 1 --dtype bfloat16 -q awq --numa-bind-nodes 0 1 \
         --structured-outputs-config.backend xgrammar --max-num-batched-tokens 128K",
        "--model=m --prefill=0 --max-step-tokens=2048",
        &[
            "-O",
            "--enforce-eager",
            "--no-enable-lora",
            "-pp 1",
            "--dtype bfloat16",
            "--quantization",
            "--numa-bind-nodes",
            "--structured-outputs-config.backend",
            "--max-num-batched-tokens beyond 2048",
        ],
    );
}

#[test]
fn what_would_change_answers_is_refused_with_a_remedy() {
    for (line, setting, remedy) in [
        ("m --dtype half", "--dtype half", "--quantize"),
        ("m --kv-cache-dtype fp8", "--kv-cache-dtype fp8", "--kv-precision int8"),
        ("m -q bitsandbytes", "--quantization bitsandbytes", "--quantize int8"),
        ("m --lora-modules a=b c=d", "--lora-modules", "merge"),
        ("m -pp 2", "-pp 2", "--tensor-parallel-size"),
        ("m --tool-call-parser pythonic", "--tool-call-parser pythonic", "structured.md"),
        (
            "m --structured-outputs-config.reasoning_parser x",
            "--reasoning-parser x",
            "structured.md",
        ),
        ("m --tokenizer other", "--tokenizer", "leave it out"),
        ("m --load-format dummy", "--load-format dummy", "safetensors"),
        ("m --ssl-cert-reqs 2", "--ssl-cert-reqs 2", "proxy"),
        ("m --generation-config ./x", "a folder", "--override-generation-config"),
        ("m --hf-overrides.num_experts_per_tok 2", "\"num_experts_per_tok\"", "rope_scaling"),
        ("m -sc.rejection_sample_method synthetic", "\"synthetic\"", "the model itself"),
        ("VLLM_USE_MODELSCOPE=True m", "VLLM_USE_MODELSCOPE", "unset it"),
    ] {
        let refusal = refusal(line);
        let cause = format!("{setting} is not supported");
        assert!(refusal.contains(&cause) && refusal.contains(remedy), "{refusal}");
    }
}

#[test]
fn a_mistake_is_an_error_that_names_it() {
    for (line, cause) in [
        (
            "m --enforce-eagre",
            "--enforce-eagre is no flag of vLLM's or Tandem's; the nearest is --enforce-eager",
        ),
        ("m --gpu-memory-util 0.5", "nearest is --gpu-memory-utilization"),
        ("m --max-num-seqs --port 1", "--max-num-seqs needs a value"),
        ("m --enforce-eager=false", "--enforce-eager takes no value"),
        ("m --enforce-eager true", "--enforce-eager is followed by a word"),
        ("m --port 65536", "--port takes a number"),
        ("m --max-model-len 1.5K", "--max-model-len takes a whole number"),
        ("m -sc {method:ngram}", "--speculative-config takes a JSON object"),
        ("m -sc.methd ngram", "--speculative-config.methd"),
        ("m -sc.method ngarm", "method ngarm"),
        ("m -sc.method eagle3", "needs a model"),
        ("m --allowed-origins *", "takes a JSON list"),
        ("m --model n", "name the model once"),
        ("--served-model-name a m", "no model is named"),
        ("m --config /no/such.yaml", "/no/such.yaml is not usable"),
    ] {
        let refusal = refusal(line);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn vllms_key_counts_and_its_other_variables_are_named() {
    let usual = "--model=m --prefill=0";
    check("VLLM_API_KEY=a m", &format!("{usual} --api-key=a"), &[]);
    check("VLLM_API_KEY=a m --api-key b", &format!("{usual} --api-key=b"), &["VLLM_API_KEY"]);
    check("VLLM_API_KEY=a TANDEM_API_KEY=b m", usual, &["VLLM_API_KEY"]);
    check("VLLM_API_KEY= m", usual, &["VLLM_API_KEY"]);
    check("VLLM_PORT=9 VLLM_USE_MODELSCOPE=0 m", usual, &["VLLM_PORT", "VLLM_USE_MODELSCOPE"]);
    check("VLLM_SERVICE_HOST=h VLLM_PORT=tcp://h:80 VLLM_PORT_80_TCP_ADDR=h m", usual, &[]);
}

#[test]
fn no_refusal_has_a_key() {
    let lines = [
        "m --api-kye=sesame",
        "m --api-kye sesame",
        "m --api-key -sesame",
        "m --api-key a -sesame",
        "m --api-key=a sesame",
        "m --api-key:sesame",
        "m --hf-token a sesame",
        "VLLM_APIKEY=sesame m",
    ];
    let files = ["api-key:sesame", "api-key: 'sesame", "api-key sesame: 1", "api-key: {sesame: 1}"];
    let of_files = files.map(|yaml| with_config(yaml, |config| refusal(&format!("m {config}"))));
    for refusal in lines.map(refusal).into_iter().chain(of_files) {
        assert!(!refusal.contains("sesame"), "{refusal}");
    }
}

#[test]
fn a_config_file_gives_what_the_command_line_does_not() {
    let yaml = "\u{feff}# A comment\r\nmodel: m\r\ntensor_parallel_size: 2\r\napi-key: [a, 007]\r\n\
                enforce-eager: yes\r\nenable-lora: false\r\nquantization:\r\nrevision: 12e4567\r\n\
                speculative-config:\r\n  model: d\r\n  num_speculative_tokens: 3\r\n";
    let usual = "--prefill=0 --hub-revision=12e4567 --draft=d --draft-tokens=3";
    let skipped = ["--enforce-eager", "--no-enable-lora"];
    with_config(yaml, |config| {
        let flags = format!("{usual} --model=m --tensor-parallel=2 --api-key=a --api-key=007");
        check(config, &flags, &skipped);
        let flags = format!("{usual} --model=n --tensor-parallel=4 --api-key=c");
        check(&format!("n -tp 4 {config} --api-key c"), &flags, &skipped);
    });
    for (yaml, cause) in [
        ("", "one YAML document"),
        ("prot: 1", "nearest is --port"),
        ("port: 1\n---\nport: 2", "one YAML document"),
        ("port: &a 1\nseed: *a", "alias"),
        ("enforce-eager: 2", "true or false"),
        ("api-key: false", "takes text"),
        ("config: other.yaml", "another config file"),
    ] {
        let refusal = with_config(yaml, |config| refusal(&format!("m {config}")));
        assert!(refusal.contains(cause), "{refusal}");
    }
}
