export PATH := $(CURDIR)/.tools/bin:$(PATH)

PROMPT = Explain in three sentences why the sky is blue.
# The prompt reaches the command as plain text, which neither make nor the shell expands.
unexport PROMPT
export RUN_PROMPT := $(value PROMPT)

CARGO = env with-bindgen cargo
FLAGS = --locked --features tandem/rdma
DEBUG_BINARY = "$${CARGO_TARGET_DIR:-target}/debug/tandem"
RELEASE_BINARY = "$${CARGO_TARGET_DIR:-target}/release/tandem"
GRANITE = ibm-granite/granite-3.1-1b-a400m-instruct
SMOLLM3 = HuggingFaceTB/SmolLM3-3B
# The commit of the latest release.
PREVIOUS = 4ad24a9
PYTHON = scripts tests/fixtures tests/clients tests/deploy tests/gpu_kit docs/examples services/doctor/src/kit

.PHONY: run build dist gpu-kit test lint test-full test-models test-agents test-upgrade test-gpu-kit test-deploy test-rdma test-arm kernel-report bench bench-rdma bench-schemas soak

# Streams one answer through a router, a prefill node and a decode node.
run: build
	$(CARGO) run --quiet --release $(FLAGS) -p tandem -- generate --max-tokens 256 -- "$$RUN_PROMPT"

# Builds target/release/tandem.
build:
	@scripts/tools.sh protoc bindgen
	$(CARGO) build --release $(FLAGS) -p tandem

# Packs the binary with the manual, the chart and completions, in target/dist/.
dist: build
	@scripts/dist.sh

# Writes target/gpu-kit/, which checks and times Tandem on a machine that has a GPU and nothing else.
gpu-kit: build
	@scripts/tools.sh cuda
	@scripts/gpu-kit.sh

test: lint
	@scripts/tools.sh etcd cuda clients grpcurl
	env python3 -B -m unittest discover --start-directory scripts/kernel_report
	$(CARGO) test --workspace $(FLAGS) --no-fail-fast

lint:
	@scripts/tools.sh protoc bindgen rust-lints python-lints
	cargo fmt --all --check
	$(CARGO) clippy --workspace --all-targets $(FLAGS) -- --deny warnings
	env python3 scripts/import_cycles.py
	env ruff check --no-cache $(PYTHON)
	env ruff format --no-cache --check $(PYTHON)
	env mypy --strict --ignore-missing-imports --cache-dir .tools/mypy-cache --exclude '/(test_|conftest)' $(filter-out tests/gpu_kit,$(PYTHON))

# Also runs coding agents, the GPU kit, the chart, RDMA, Arm, real sizes on the emulated GPU and the long trials of faults, checks that transformers,
# the quantizers and speculators, as they are today, still give the committed fixtures, has lm-evaluation-harness score
# both transformers and Tandem, generates with real quantized conversions, and has speculators run a distilled draft.
test-full: test test-models test-agents test-upgrade test-gpu-kit test-deploy test-rdma test-arm kernel-report
	$(CARGO) test --workspace $(FLAGS) --test cuda -- --ignored --show-output
	$(CARGO) test --workspace $(FLAGS) --test faults --test processes -- --ignored --show-output --skip conversions --skip speculators --skip upgrade --skip agents --skip sdks
	@scripts/tools.sh lm-eval quantizers speculators llama
	env torch-python tests/fixtures/make_fixtures.py --check
	env torch-python tests/fixtures/make_families.py --check
	env torch-python tests/fixtures/make_latent_fp8.py --check
	env torch-python tests/fixtures/make_templates.py --check
	env torch-python tests/fixtures/make_tiktoken.py --check
	env torch-python tests/clients/lm_eval_agrees.py $(DEBUG_BINARY)
	env quantizers-python tests/fixtures/make_quantized.py --check
	env quantizers-python tests/fixtures/make_gguf.py --check
	env torch-python tests/fixtures/make_mtp.py --check
	env speculators-python tests/fixtures/make_eagle.py --check
	env speculators-python tests/fixtures/make_block_drafts.py --check
	$(CARGO) test --workspace $(FLAGS) --test processes -- --ignored --show-output conversions speculators

# Reads the hot GPU kernels' machine code, and fails on a spill or a missed limit. It needs no GPU.
# KERNELS takes a word of their names or architecture, such as KERNELS=sm_90a.
KERNEL_REPORT = "$${CARGO_TARGET_DIR:-target}/kernel-report"
kernel-report:
	@scripts/tools.sh protoc bindgen cuda sass
	rm -rf $(KERNEL_REPORT)
	$(CARGO) build --workspace $(FLAGS) --example dump_kernels
	env CUDA_HOME=.tools/cuda/nvidia/cu13 "$${CARGO_TARGET_DIR:-target}/debug/examples/dump_kernels" $(KERNEL_REPORT) $(KERNELS)
	env python3 -B scripts/kernel_report/report.py $(KERNEL_REPORT)

# Holds each family to transformers at other sizes than its fixtures have, which SEED draws, and two on published weights.
# It also divides published weights among ranks. It downloads 12 GB, and needs 16 GB of memory.
SEED = 1
test-models: build
	@scripts/tools.sh torch lm-eval
	rm -rf target/random-sizes
	env torch-python tests/fixtures/random_sizes.py target/random-sizes --seed $(SEED)
	env TEST_FAMILIES="$(CURDIR)/target/random-sizes" $(CARGO) test --workspace $(FLAGS) --test suite -- --show-output every_logit long_prompts
	$(CARGO) test --workspace $(FLAGS) --test suite -- --ignored published_weights
	env torch-python tests/clients/logprobs_agree.py $(RELEASE_BINARY) $(GRANITE)
	env torch-python tests/clients/logprobs_agree.py $(RELEASE_BINARY) $(SMOLLM3)
	env torch-python tests/clients/lm_eval_agrees.py $(RELEASE_BINARY) --model $(GRANITE)
	env torch-python tests/clients/lm_eval_agrees.py $(RELEASE_BINARY) --model $(SMOLLM3) --hard

# Runs the SDKs on a real model, and Codex and opencode on it and on a scripted one. It needs root, for a namespace that holds only
# the cluster. The answers before that fetch the models, since it has no way out.
test-agents:
	@scripts/tools.sh protoc bindgen clients agents pods
	$(CARGO) test --workspace $(FLAGS) --test processes --no-run
	for model in HuggingFaceTB/SmolLM2-135M-Instruct $(GRANITE); do $(DEBUG_BINARY) generate --model $$model --max-tokens 1 Hello || exit; done
	unshare --net sh -c 'ip link set lo up && $(CARGO) test --offline --workspace $(FLAGS) --test processes -- --ignored --show-output --test-threads 1 agents:: sdks::'

# Builds the latest release from the history, and rolls a cluster from it to this tree under load.
test-upgrade:
	@scripts/tools.sh protoc bindgen etcd
	rm -rf target/previous/source && mkdir -p target/previous/source
	git archive $(PREVIOUS) | tar --extract --touch --directory target/previous/source
	cd target/previous/source && $(CARGO) build $(FLAGS) -p tandem --target-dir ..
	env TEST_PREVIOUS="$(CURDIR)/target/previous/debug/tandem" $(CARGO) test --workspace $(FLAGS) --test processes -- --ignored --show-output upgrade

# Rehearses the GPU kit in an empty folder with no network. It needs root, for the namespaces.
test-gpu-kit: gpu-kit
	@scripts/tools.sh clients torch pods
	env TEST_KIT="$${CARGO_TARGET_DIR:-target}/gpu-kit" TEST_PYTHON=torch-python clients-python -m pytest -p no:cacheprovider -rP tests/gpu_kit

# Installs the chart on a real API server, runs its pods as local processes, and checks alerts and dashboard.
# It needs root, for the namespaces. The answer before it fetches the model, since they have no way out.
test-deploy:
	@scripts/tools.sh protoc bindgen etcd promtool kubernetes pods
	$(CARGO) test --workspace $(FLAGS) --test processes --no-run
	$(DEBUG_BINARY) generate --model HuggingFaceTB/SmolLM2-135M-Instruct --max-tokens 1 Hello
	env TEST_BINARY=$(DEBUG_BINARY) unshare --net kube-python -m pytest -p no:cacheprovider -rP tests/deploy

# Holds the CPU kernels to the reference and to the pinned bits on aarch64, under QEMU. The cross
# compiler is a release older than the workspace asks for, which this crate can do with.
test-arm:
	@scripts/tools.sh arm
	env for-arm cargo test --locked --ignore-rust-version --target aarch64-unknown-linux-gnu -p tandem-kernels --test backend -- --skip chi_square --skip large_vocabulary

# Runs the tests that need an RDMA card, on Soft-RoCE in a virtual machine.
test-rdma:
	@scripts/tools.sh protoc bindgen guest
	$(CARGO) test --workspace $(FLAGS) --no-run --message-format json | tests/rdma/run.sh

# BENCH takes the benchmark's flags, such as BENCH="--prompts FILE". Run it on an idle machine.
bench:
	@scripts/tools.sh protoc bindgen etcd llama
	$(CARGO) bench $(FLAGS) -p tandem --bench serving -- $(BENCH)

# Times handoffs on Soft-RoCE over a delayed link, in a virtual machine.
bench-rdma:
	@scripts/tools.sh protoc bindgen guest
	$(CARGO) test --workspace $(FLAGS) --no-run --message-format json | tests/rdma/run.sh bench

# SCHEMAS names a folder of JSON schemas, such as JSONSchemaBench's data.
bench-schemas: build
	@scripts/tools.sh clients
	env clients-python tests/clients/schemas.py $(RELEASE_BINARY) "$$SCHEMAS"

# Half an hour of bursts, cancels and kills, after which no block may be held.
soak:
	@scripts/tools.sh protoc bindgen etcd
	$(CARGO) bench $(FLAGS) -p tandem --bench serving -- --only soak $(BENCH)
