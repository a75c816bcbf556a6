export PATH := $(CURDIR)/.tools/bin:$(PATH)

PROMPT = Explain in three sentences why the sky is blue.
# The prompt reaches the command as plain text, which neither make nor the shell expands.
unexport PROMPT
export RUN_PROMPT := $(value PROMPT)

.PHONY: run build test lint test-full bench

# Streams one answer through a router, a prefill node and a decode node.
run: build
	cargo run --quiet --release --locked -p tandem -- generate --max-tokens 256 -- "$$RUN_PROMPT"

# Builds target/release/tandem.
build:
	@scripts/tools.sh protoc
	cargo build --release --locked -p tandem

test: lint
	@scripts/tools.sh etcd cuda
	cargo test --workspace --locked --no-fail-fast

lint:
	@scripts/tools.sh protoc rust-lints python-lints
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings
	env ruff check --no-cache tests/fixtures
	env ruff format --no-cache --check tests/fixtures
	env mypy --strict --ignore-missing-imports --cache-dir .tools/mypy-cache tests/fixtures

# Also runs real sizes on the emulated GPU, and checks that transformers, as it is today, still gives
# the committed fixtures.
test-full: test
	cargo test --workspace --locked --test cuda -- --ignored --show-output
	@scripts/tools.sh torch
	env torch-python tests/fixtures/make_fixtures.py --check

# BENCH takes the benchmark's flags, such as BENCH="--prompts FILE". Run it on an idle machine.
bench:
	@scripts/tools.sh protoc
	cargo bench --locked -p tandem --bench serving -- $(BENCH)
