#!/usr/bin/env bash
# Packs the release build for this system as target/dist/tandem-VERSION-SYSTEM.tar.gz, with its checksum.
set -euo pipefail
cd "$(dirname "$0")/.."

target="${CARGO_TARGET_DIR:-target}"
binary="$target/release/tandem"
name="tandem-$("$binary" --version | cut -d' ' -f2)-$(uname -m)-$(uname -s | tr '[:upper:]' '[:lower:]')"
home="$target/dist/$name"

rm -rf "$home"
mkdir -p "$home/completions"
cp -R "$binary" LICENSE README.md CHANGELOG.md docs deploy "$home/"
mkdir -p "$home/proto/tandem"
cp -R proto/tandem/v1 "$home/proto/tandem/"
# These two build from the source.
rm "$home/deploy/Dockerfile" "$home/deploy/compose.yaml"
strip "$home/tandem"
for shell in bash zsh fish; do
  "$home/tandem" completions "$shell" >"$home/completions/tandem.$shell"
done

cd "$target/dist"
tar -czf "$name.tar.gz" "$name"
rm -r "$name"
if command -v sha256sum >/dev/null; then sha256sum "$name.tar.gz"; else shasum -a 256 "$name.tar.gz"; fi >"$name.tar.gz.sha256"
echo "Wrote $target/dist/$name.tar.gz"
