#!/bin/sh
# Checks and times Tandem on this machine's GPU: run [--rehearse] [--stage NAME] --out DIR
kit="$(dirname "$(realpath "$0")")"
exec "$kit/tandem" gpu-kit --emulator "$kit/emulator" "$@"
