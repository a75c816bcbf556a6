#!/usr/bin/env bash
# Writes target/gpu-kit/: the stripped binary, `run`, and the emulated GPU for `run --rehearse`.
set -euo pipefail
cd "$(dirname "$0")/.."

target="${CARGO_TARGET_DIR:-target}"
kit="$target/gpu-kit"
mkdir -p "$kit"
install --strip "$target/release/tandem" "$kit/tandem"
install scripts/gpu-kit-run.sh "$kit/run"
install --mode 644 LICENSE "$kit"
tests/cuda/stand_in/build.sh "$PWD/.tools/cuda/nvidia/cu13/include" "$(realpath "$kit")/emulator"
echo "Wrote $kit ($(du -sm --apparent-size "$kit" | cut -f1) MiB). Copy it to the GPU's machine, and there run
  ./run --stage first --out report
  ./run --stage second --out report"
