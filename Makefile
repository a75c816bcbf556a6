export PATH := $(CURDIR)/.tools/bin:$(PATH)

PROMPT = Explain in three sentences why the sky is blue.
# The prompt reaches the command as plain text, which neither make nor the shell expands.
unexport PROMPT
export RUN_PROMPT := $(value PROMPT)

CARGO = env with-bindgen cargo
FLAGS = --locked --features tandem/rdma

.PHONY: run build test lint test-full test-rdma bench

# Streams one answer through a router, a prefill node and a decode node.
run: build
	$(CARGO) run --quiet --release $(FLAGS) -p tandem -- generate --max-tokens 256 -- "$$RUN_PROMPT"

# Builds target/release/tandem.
build:
	@scripts/tools.sh protoc bindgen
	$(CARGO) build --release $(FLAGS) -p tandem

test: lint
	@scripts/tools.sh etcd cuda
	$(CARGO) test --workspace $(FLAGS) --no-fail-fast

lint:
	@scripts/tools.sh protoc bindgen rust-lints python-lints
	cargo fmt --all --check
	$(CARGO) clippy --workspace --all-targets $(FLAGS) -- --deny warnings
	env ruff check --no-cache tests/fixtures
	env ruff format --no-cache --check tests/fixtures
	env mypy --strict --ignore-missing-imports --cache-dir .tools/mypy-cache tests/fixtures

# Also runs RDMA, and real sizes on the emulated GPU, and checks that transformers, as it is today,
# still gives the committed fixtures.
test-full: test test-rdma
	$(CARGO) test --workspace $(FLAGS) --test cuda -- --ignored --show-output
	@scripts/tools.sh torch
	env torch-python tests/fixtures/make_fixtures.py --check

# Runs the tests that need an RDMA card, on Soft-RoCE in a virtual machine.
test-rdma:
	@scripts/tools.sh protoc bindgen guest
	$(CARGO) test --workspace $(FLAGS) --no-run --message-format json | tests/rdma/run.sh

# BENCH takes the benchmark's flags, such as BENCH="--prompts FILE". Run it on an idle machine.
bench:
	@scripts/tools.sh protoc bindgen
	$(CARGO) bench $(FLAGS) -p tandem --bench serving -- $(BENCH)
