//! Launch lines from github.com/vllm-project/recipes, for families that Tandem serves.

use super::{check, refusal, with_config};

const LONG_STEPS: &str = "--max-num-batched-tokens beyond 2048";

#[test]
fn qwen2_5_listens_where_it_is_told() {
    check(
        "Qwen/Qwen2.5-32B --host 0.0.0.0 --port 8000 --tensor-parallel-size 2",
        "--model=Qwen/Qwen2.5-32B --http=0.0.0.0:8000 --tensor-parallel=2 --prefill=0",
        &[],
    );
}

#[test]
fn qwen3_is_named_by_a_flag_in_a_container() {
    check(
        "--model Qwen/Qwen3-8B --max-num-batched-tokens 16384 --gpu-memory-utilization 0.8 \
         --host 0.0.0.0 --port 8000",
        "--model=Qwen/Qwen3-8B --max-step-tokens=2048 --gpu-memory-utilization=0.8 \
         --http=0.0.0.0:8000 --prefill=0",
        &[LONG_STEPS],
    );
}

#[test]
fn qwen3_moe_skips_vllms_tuning() {
    check(
        "VLLM_USE_V1=1 VLLM_ROCM_USE_AITER=1 VLLM_ROCM_USE_AITER_MHA=0 \
         VLLM_V1_USE_PREFILL_DECODE_ATTENTION=1 VLLM_USE_TRITON_FLASH_ATTN=0 \
         Qwen/Qwen3-235B-A22B-FP8 --trust-remote-code -tp 4 --disable-log-requests --swap-space 16 \
         --distributed-executor-backend mp --max-num-batched-tokens 32768 --max-model-len 32768 \
         --no-enable-prefix-caching --gpu-memory-utilization 0.8",
        "--model=Qwen/Qwen3-235B-A22B-FP8 --tensor-parallel=4 --max-step-tokens=2048 \
         --max-model-len=32768 --gpu-memory-utilization=0.8 --prefill=0",
        &[
            LONG_STEPS,
            "VLLM_USE_V1",
            "VLLM_ROCM_USE_AITER",
            "VLLM_ROCM_USE_AITER_MHA",
            "VLLM_V1_USE_PREFILL_DECODE_ATTENTION",
            "VLLM_USE_TRITON_FLASH_ATTN",
            "--trust-remote-code",
            "--disable-log-requests",
            "--swap-space",
            "--distributed-executor-backend",
            "--no-enable-prefix-caching",
        ],
    );
}

#[test]
fn qwen3_coder_is_divided_among_all_the_gpus_of_its_experts() {
    check(
        "VLLM_USE_DEEP_GEMM=1 Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8 --max-model-len 131072 \
         --enable-expert-parallel --data-parallel-size 8 --enable-auto-tool-choice \
         --tool-call-parser qwen3_coder",
        "--model=Qwen/Qwen3-Coder-480B-A35B-Instruct-FP8 --max-model-len=131072 --tensor-parallel=8 \
         --prefill=0",
        &[
            "VLLM_USE_DEEP_GEMM",
            "--enable-expert-parallel",
            "--enable-auto-tool-choice",
            "--tool-call-parser qwen3_coder",
        ],
    );
}

#[test]
fn llama_3_1_gets_its_eagle3_draft() {
    check(
        r#"meta-llama/Llama-3.1-8B-Instruct --speculative-config
           {"model":"RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3","method":"eagle3","num_speculative_tokens":3}"#,
        "--model=meta-llama/Llama-3.1-8B-Instruct --prefill=0 \
         --draft=RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3 --draft-tokens=3",
        &[],
    );
}

#[test]
fn llama_3_3_needs_a_choice_in_place_of_its_fp8_kv_cache() {
    let yaml = "kv-cache-dtype: fp8\nasync-scheduling: true\nno-enable-prefix-caching: true\n\
                max-num-batched-tokens: 8192\n";
    with_config(yaml, |config| {
        let line = format!("nvidia/Llama-3.3-70B-Instruct-FP8 {config} --tensor-parallel-size 1");
        assert!(refusal(&line).contains("--kv-cache-dtype fp8 is not supported"));
        check(
            &format!("{line} --kv-precision int8"),
            "--model=nvidia/Llama-3.3-70B-Instruct-FP8 --tensor-parallel=1 --max-step-tokens=2048 \
             --kv-precision=int8 --prefill=0 --overlap-schedule=auto",
            &[LONG_STEPS, "--kv-cache-dtype", "--no-enable-prefix-caching"],
        );
    });
}

#[test]
fn qwen3_5_deepseek_and_kimi_name_known_parsers() {
    for [tools, reasoning] in [
        ["qwen3_coder", "qwen3"],
        ["deepseek_v3", "deepseek_r1"],
        ["deepseek_v31", "deepseek_v3"],
        ["kimi_k2", "kimi_k2"],
    ] {
        let tools = format!("--tool-call-parser {tools}");
        let reasoning = format!("--reasoning-parser {reasoning}");
        check(&format!("m {tools} {reasoning}"), "--model=m --prefill=0", &[&tools, &reasoning]);
    }
}

#[test]
fn glm_4_5_air_names_known_parsers() {
    check(
        "zai-org/GLM-4.5-Air-FP8 --tensor-parallel-size 8 --tool-call-parser glm45 \
         --reasoning-parser glm45 --enable-auto-tool-choice",
        "--model=zai-org/GLM-4.5-Air-FP8 --tensor-parallel=8 --prefill=0",
        &["--tool-call-parser glm45", "--reasoning-parser glm45", "--enable-auto-tool-choice"],
    );
}

#[test]
fn glm_4_5_gets_its_mtp_layer() {
    check(
        "zai-org/GLM-4.5-FP8 --tensor-parallel-size 4 --speculative-config.method mtp \
         --speculative-config.num_speculative_tokens 1 --tool-call-parser glm45 \
         --reasoning-parser glm45 --enable-auto-tool-choice",
        "--model=zai-org/GLM-4.5-FP8 --tensor-parallel=4 --prefill=0 --draft=mtp --draft-tokens=1",
        &["--tool-call-parser glm45", "--reasoning-parser glm45", "--enable-auto-tool-choice"],
    );
}

#[test]
fn a_familys_own_name_for_mtp_is_taken_and_a_separate_model_for_it_is_skipped() {
    for method in ["deepseek_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp"] {
        check(&format!("m -sc.method {method}"), "--model=m --prefill=0 --draft=mtp", &[]);
    }
    check(
        "m -sc.method mtp -sc.model layer -sc.num_speculative_tokens 2",
        "--model=m --prefill=0 --draft-tokens=2",
        &["--speculative-config.model"],
    );
}

#[test]
fn gpt_oss_has_underscores_in_a_flag() {
    check(
        "openai/gpt-oss-120b --tensor_parallel_size 8 --max-model-len 131072 \
         --max-num-batched-tokens 10240 --max-num-seqs 128 --gpu-memory-utilization 0.85 \
         --no-enable-prefix-caching",
        "--model=openai/gpt-oss-120b --tensor-parallel=8 --max-model-len=131072 \
         --max-step-tokens=2048 --gpu-memory-utilization=0.85 --prefill=0",
        &[LONG_STEPS, "--max-num-seqs", "--no-enable-prefix-caching"],
    );
}

#[test]
fn gpt_oss_skips_dotted_compiler_settings() {
    check(
        "openai/gpt-oss-120b --tensor-parallel-size=8 --attention-backend ROCM_AITER_UNIFIED_ATTN \
         -cc.pass_config.fuse_rope_kvcache=True -cc.use_inductor_graph_partition=True \
         --gpu-memory-utilization 0.95 --block-size=64",
        "--model=openai/gpt-oss-120b --tensor-parallel=8 --gpu-memory-utilization=0.95 --prefill=0",
        &["--attention-backend", "-cc", "--block-size"],
    );
}

#[test]
fn gpt_oss_gets_its_draft_from_a_config_file() {
    let yaml = r#"
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192
stream-interval: 20
speculative-config: '{"model":"nvidia/gpt-oss-120b-Eagle3-v3","num_speculative_tokens":7,"method":"eagle3","draft_tensor_parallel_size":1}'
"#;
    with_config(yaml, |config| {
        check(
            &format!("openai/gpt-oss-120b {config} --tensor-parallel-size 1"),
            "--model=openai/gpt-oss-120b --tensor-parallel=1 --max-step-tokens=2048 --prefill=0 \
             --draft=nvidia/gpt-oss-120b-Eagle3-v3 --draft-tokens=7",
            &[
                LONG_STEPS,
                "--no-enable-prefix-caching",
                "--max-cudagraph-capture-size",
                "--stream-interval",
                "--speculative-config.draft_tensor_parallel_size",
            ],
        );
    });
}

#[test]
fn granite_needs_no_flag() {
    check(
        "ibm-granite/granite-3.2-2b-instruct",
        "--model=ibm-granite/granite-3.2-2b-instruct --prefill=0",
        &[],
    );
}
