//! The flags of `vllm serve` 0.36, and those of earlier releases that launch lines still have.
//!
//! In these lists `name` is a switch, `name=` takes a value, and `name...` takes several. `name=a|b` takes
//! a value, and is skipped if that is `a` or `b`.

/// What becomes of a flag.
#[derive(Clone, Copy)]
pub enum Treatment {
    /// `mapping.rs` turns it into flags of `tandem up`.
    Mapped,
    /// It is named with this reason, and changes nothing.
    Skipped(&'static str),
    /// It stops the start with this reason.
    Refused(&'static str),
}

use Treatment::{Mapped, Refused, Skipped};

/// Other names, as they are written, with the flag that each stands for.
pub const ALIASES: &str = "
    -ac=attention-config -asc=api-server-count -cc=compilation-config -dc=diffusion-config
    -dcp=decode-context-parallel-size -dp=data-parallel-size -dpa=data-parallel-address
    -dpb=data-parallel-backend -dpe=data-parallel-external-lb -dph=data-parallel-hybrid-lb
    -dpl=data-parallel-size-local -dpm=data-parallel-multi-port-external-lb -dpn=data-parallel-rank
    -dpp=data-parallel-rpc-port -dpr=data-parallel-start-rank -ep=enable-expert-parallel -n=nnodes
    -O=optimization-level -pcp=prefill-context-parallel-size -pp=pipeline-parallel-size
    -q=quantization -r=node-rank -sc=speculative-config -tp=tensor-parallel-size
    --device-memory-utilization=gpu-memory-utilization --kv-cache-memory=kv-cache-memory-bytes
    --num-speculative-tokens=spec-tokens --speculative-model=spec-model";

/// Flags that `tandem up` spells alike are here only if vLLM takes other values for them.
pub const FLAGS: &[(Treatment, &str)] = &[
    (
        Mapped,
        "allowed-origins= api-key... async-scheduling config= data-parallel-size= download-dir=
         enable-expert-parallel generation-config= grpc-port= hf-token= host= kv-cache-dtype=
         kv-cache-memory-bytes= kv-offloading-size=
         max-model-len= max-num-batched-tokens= port= quantization= revision= rope-scaling= rope-theta=
         served-model-name... shutdown-timeout= spec-method= spec-model= spec-tokens=
         speculative-config= ssl-certfile= ssl-keyfile= structured-outputs-config=
         tensor-parallel-size= tokenizer= tokenizer-revision=",
    ),
    (
        Skipped("Tandem has its own kernels, scheduler and processes"),
        "additional-config= all2all-backend= all2all-timeout-seconds= allow-deprecated-quantization
         api-server-count= async-scheduling-depth= attention-backend=
         attention-config= block-size= cache-aware-admission-threshold= cache-aware-admission-window=
         calculate-kv-scales checkpoint-prepare-on-startup compilation-config=
         cp-kv-cache-interleave-size= cpu-distributed-timeout-seconds= cuda-graph-sizes...
         cudagraph-capture-sizes... data-parallel-backend=
         data-parallel-coordinator-startup-timeout-seconds= data-parallel-rpc-port=
         data-parallel-supervisor-port= dbo-decode-token-threshold= dbo-prefill-token-threshold=
         dbo-schedule= dcp-comm-backend= dcp-kv-cache-interleave-size= dcp-q-replicate
         decode-context-parallel-size= disable-cascade-attn disable-custom-all-reduce
         disable-frontend-multiprocessing disable-hybrid-kv-cache-manager
         disable-nccl-for-dp-synchronization distributed-executor-backend= distributed-timeout-seconds=
         dp-supervisor-probe-failure-threshold= dp-supervisor-probe-interval-s=
         dp-supervisor-probe-timeout-s= dp-sync-interval= elastic-ep-max-dp-size=
         enable-batch-sharded-sampling enable-chunked-prefill enable-cumem-allocator enable-dbo
         enable-elastic-ep enable-ep-weight-filter enable-eplb enable-extensible-kv-cache
         enable-fault-tolerance enable-flashinfer-autotune enable-hc-sp enable-nccl-comm-suspend
         enable-prefill-hold enable-shm-tensor-arena endpoint-plugin-stop-timeout= enforce-eager
         eplb-config= expert-placement-strategy= fail-on-environ-validation fault-tolerance-config=
         guided-decoding-backend= ir-op-priority= kernel-config= kv-sharing-fast-prefill linear-backend=
         long-prefill-token-threshold= long-prefill-token-threshold-adaptive master-addr= master-port=
         max-async-kv-loads-per-step= max-cudagraph-capture-size= max-long-partial-prefills=
         max-num-inflight-kv-loads= max-num-partial-prefills= max-num-scheduled-tokens=
         max-seq-len-to-capture= model-impl= moe-backend= monokernel num-scheduler-steps= numa-bind
         numa-bind-cpus... numa-bind-nodes... optimization-level= performance-mode=
         pp-microbatch-min-tokens= prefill-context-parallel-size= prefill-hold-max-wait=
         prefill-hold-ttft-weight= prefill-schedule-interval= ray-workers-use-nsight
         renderer-num-workers= scheduler-cls= scheduler-reserve-full-isl stream-interval=
         swa-bounded-replay ubatch-size= use-fp64-gumbel use-v2-block-manager watchdog-config= watermark=",
    ),
    (
        Skipped("Tandem reads Hugging Face's files with its own loader, and runs no model's code"),
        "code-revision= ignore-patterns... max-parallel-loading-workers= model-loader-extra-config=
         model-share-config= pt-load-map-location= release-weight-page-cache
         safetensors-load-strategy= safetensors-prefetch-block-size= safetensors-prefetch-num-threads=
         shuffle-safetensors-files trust-remote-code use-tqdm-on-load",
    ),
    (
        Skipped("prefix caching is always on, changes no token, and is kept apart by API key and cache_salt"),
        "enable-prefix-caching prefix-cache-retention-interval= prefix-caching-hash-algo=
         prefix-match-unit=",
    ),
    (
        Skipped("weights stay on the device; --kv-memory, --kv-host and --kv-disk size the KV cache and its tiers"),
        "cpu-offload-gb= cpu-offload-params... enable-sleep-mode kv-offloading-backend=
         num-gpu-blocks-override= offload-backend= offload-group-size=
         offload-num-in-group= offload-params... offload-prefetch-step= sleep-mode-backend=
         sleep-mode-offload-cudagraph sleep-preserve-parameter-names... swap-space=",
    ),
    (
        Skipped("requests run while KV blocks last, by their priority; --max-queue and --gap-target limit them"),
        "max-num-active-seqs= max-num-queued-reqs= max-num-queued-tokens= max-num-seqs=
         scheduling-policy=",
    ),
    (Skipped("each request has its own seed, which is drawn and reported if it names none"), "seed="),
    (
        Skipped("tool calls are always parsed, in the chat template's format"),
        "enable-auto-tool-choice exclude-tools-when-tool-choice-none",
    ),
    (
        Skipped("TANDEM_LOG, --log-format and the OTEL_ variables set logs and traces"),
        "aggregate-engine-logging collect-detailed-traces... cudagraph-metrics custom-histogram-buckets=
         disable-access-log-for-endpoints= disable-log-stats disable-uvicorn-access-log
         enable-layerwise-nvtx-tracing enable-log-deltas enable-log-outputs enable-log-requests
         enable-logging-iteration-details enable-mfu-metrics enable-server-load-tracking
         jit-monitor-mode= jit-monitor-verbose kv-cache-metrics kv-cache-metrics-sample=
         kv-events-config= log-config-file= log-error-stack log-level= logging-config= max-log-len=
         otlp-traces-endpoint= profiler-config= show-hidden-metrics-for-version= uvicorn-log-level=",
    ),
    (
        Skipped("routes, fields and limits are those of docs/api.md"),
        "allow-credentials allowed-headers= allowed-methods= anthropic-disabled-thinking-effort=
         chat-template-content-format= disable-fastapi-docs enable-force-include-usage
         enable-offline-docs enable-per-request-metrics enable-prompt-tokens-details
         enable-request-id-headers enable-tokenizer-info-endpoint fingerprint-mode= fingerprint-value=
         h11-max-header-count= h11-max-incomplete-event-size= max-logprobs= max-tokenize-tokens=
         per-request-spec-decode-metrics= sse-keep-alive-interval=",
    ),
    (
        Skipped("certificates are always reloaded, and clients are asked for none"),
        "enable-ssl-refresh ssl-ca-certs=",
    ),
    (
        Skipped("only models that Tandem does not serve have a use for that"),
        "allowed-local-media-path= allowed-media-domains... cohere-format= cohere-is-reasoning-model
         disable-chunked-mm-input disable-mm-preprocessor-cache ec-events-config= ec-manager-config=
         ec-transfer-config= enable-flash-late-interaction enable-mamba-cache-stochastic-rounding
         enable-mamba-shared-prefix-checkpoint enable-mm-embeds encoder-cache-size= engram-config=
         gdn-prefill-backend= interleave-mm-strings kda-decode-backend= kda-prefill-backend=
         language-model-only limit-mm-per-prompt= mamba-backend= mamba-block-size= mamba-cache-dtype=
         mamba-cache-mode= mamba-cache-philox-rounds= mamba-prefill-backend= mamba-ssm-cache-dtype=
         mamba-ssu-algorithm= media-io-kwargs= mm-device-do-normalize mm-encoder-attn-backend=
         mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-every-wrap
         mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-path= mm-encoder-tp-mode=
         mm-hasher-algorithm= mm-ipc-gpu-memory-gb= mm-processor-cache-gb= mm-processor-cache-type=
         mm-processor-device= mm-processor-kwargs= mm-shm-cache-buffer-name=
         mm-shm-cache-max-object-size-mb= mm-tensor-ipc= mm-tensor-refs-config= replayssm-buffer-len=
         skip-mm-profiling sparse-indexer-topk-backend= trust-request-mm-kwargs use-replayssm
         video-pruning-method= video-pruning-rate=",
    ),
    (
        Refused("Tandem takes the precision from the checkpoint, --quantize and --kv-precision"),
        "dtype=auto|bfloat16 kv-cache-dtype-skip-layers... quantization-config=",
    ),
    (
        Refused("tool calls and reasoning are parsed in the chat template's format; see docs/structured.md"),
        "reasoning-config= reasoning-effort-map=
         reasoning-parser=deepseek_r1|deepseek_v3|glm45|glm47|granite|kimi_k2|mistral|openai_gptoss|qwen3
         tool-call-parser=deepseek_v3|deepseek_v31|glm45|glm47|granite|hermes|kimi_k2|llama3_json|llama4_json|mistral|openai|qwen3_coder|qwen3_xml
         tool-strict-level=auto",
    ),
    (
        Refused("Tandem reads a checkpoint's config.json, tokenizer.json and safetensors, or a GGUF file"),
        "config-format=auto|hf|mistral hf-config-path=
         load-format=auto|fastsafetensors|gguf|hf|instanttensor|mistral|runai_streamer|safetensors
         tokenizer-mode=auto|hf|mistral|slow",
    ),
    (
        Refused("Tandem has no LoRA; merge the adapter into the model"),
        "default-mm-loras= enable-lora enable-lora-embedding-modules enable-mixed-moe-lora-format
         enable-moe-shared-loras enable-tower-connector-lora fully-sharded-loras lora-dtype=
         lora-modules... lora-split-k-reduction= lora-target-modules... max-cpu-loras=
         max-expert-lora-rank= max-lora-cls-labels= max-lora-rank= max-loras= specialize-active-lora",
    ),
    (
        Refused("a model has to fit on one machine, divided by --tensor-parallel-size"),
        "nnodes=1 node-rank=0 pipeline-parallel-size=1",
    ),
    (
        Refused("run a cluster with --prefill and --decode, or with `tandem router` and `tandem node`"),
        "data-parallel-address= data-parallel-external-lb data-parallel-hybrid-lb
         data-parallel-multi-port-external-lb data-parallel-rank= data-parallel-size-local=
         data-parallel-start-rank= enable-scale-out headless headless-client-handshake-address=
         kv-transfer-config= tokens-only",
    ),
    (Refused("choose GPUs with --device cuda:2,cuda:3 or CUDA_VISIBLE_DEVICES"), "device-ids="),
    (
        Refused("Tandem only generates text"),
        "convert=auto|none diffusion-config= mm-encoder-only pooler-config= runner=auto|generate
         task=auto|generate",
    ),
    (
        Refused("Tandem runs no Python and no tools"),
        "io-processor-plugin= logits-processors... middleware= model-class-overrides=
         reasoning-parser-plugin= tool-parser-plugin= tool-server= worker-cls=auto worker-extension-cls=",
    ),
    (
        Refused("put a proxy that does this in front of Tandem"),
        "root-path= ssl-cert-reqs=0 ssl-ciphers= uds=",
    ),
    (
        Refused("answers would differ from vLLM's; leave it out"),
        "aux-output-config= disable-sliding-window enable-prompt-embeds enable-prompt-token-ids
         enable-return-routed-experts enable-trace-replay masked-token-ids... response-role=assistant
         return-sampling-mask return-tokens-as-token-ids skip-tokenizer-init
         trust-request-chat-template watermark-config= weight-transfer-config=",
    ),
];
