#!/bin/sh
# build.sh INCLUDE OUT: builds the stand-ins against NVIDIA's headers, each in a folder of its own.
set -eu
cd "$(dirname "$0")"
include="$1" out="$2"
mkdir -p "$out/cuda" "$out/nvrtc" "$out/cublasLt" "$out/nccl"
cp instructions.h ptx.cuh ptx_hopper.cuh "$out"
library() {
  name="$1"
  shift
  c++ -std=c++17 -O3 -Wall -Wextra -Werror -ffp-contract=off -fno-semantic-interposition -fPIC \
    -shared -isystem "$include" -Wl,-Bsymbolic "-Wl,-soname,lib$name.so" -o "$out/$name/lib$name.so" "$@"
}
library nvrtc nvrtc.cpp -ldl &
# Each checked access calls across these files.
library cuda -flto driver.cpp launches.cpp threads.cpp warp.cpp tensor_core.cpp memory.cpp ordering.cpp tma.cpp \
  wgmma.cpp -ldl -pthread
library cublasLt cublaslt.cpp "$out/cuda/libcuda.so"
library nccl nccl.cpp nccl_group.cpp "$out/cuda/libcuda.so"
mv "$out/nccl/libnccl.so" "$out/nccl/libnccl.so.2"
wait $!
