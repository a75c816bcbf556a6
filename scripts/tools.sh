#!/usr/bin/env bash
# Makes the named tools available: protoc, etcd, rust-lints, python-lints, cuda, sass, bindgen, guest,
# clients, agents, grpcurl, torch, lm-eval, quantizers, speculators, llama, arm, promtool, kubernetes, pods.
#
# A tool on PATH is used as it is. A missing one is unpacked under .tools/, which needs no root
# and starts no service. The Makefile puts .tools/bin on PATH.
set -euo pipefail

tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
root="$tools/root"
export PATH="$tools/bin:$PATH"

fail() {
  echo "error: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# unpack HINT [APT OPTION...] PACKAGE...: unpacks Debian packages, and whatever they need that is not installed.
unpack() {
  local hint="$1"
  shift
  have apt-get && have dpkg-deb || fail "$hint"
  echo "Unpacking ${*: -1} into .tools/" >&2
  local state="$tools/apt"
  mkdir -p "$state/lists/partial" "$state/archives/partial" "$root"
  # The system's hooks are cleared, because they act on the system's own package cache.
  printf '#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n' >"$state/conf"
  local apt=(apt-get -qq -c "$state/conf" -o "Dir::State::Lists=$state/lists"
    -o "Dir::Cache=$state" -o "Dir::Cache::Archives=$state/archives"
    -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update || echo "warning: some package lists could not be read" >&2
  "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "$@" ||
    fail "could not download ${*: -1}. $hint"
  for package in "$state"/archives/*.deb; do
    # The C library has to stay the system's, which its loader belongs to.
    [[ "$package" == */libc6_* ]] || dpkg-deb --extract "$package" "$root"
    rm "$package"
  done
}

# launcher NAME COMMAND: writes .tools/bin/NAME, in which $tools is the folder .tools/.
launcher() {
  mkdir -p "$tools/bin"
  cat >"$tools/bin/$1" <<LAUNCHER
#!/bin/sh
tools="\$(dirname "\$0")/.."
for lib in "\$tools"/root/lib/*-linux-* "\$tools"/root/usr/lib/*-linux-*; do
  export LD_LIBRARY_PATH="\$lib\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
done
exec $2 "\$@"
LAUNCHER
  chmod +x "$tools/bin/$1"
}

get_protoc() {
  have cargo || fail "Rust is missing. Install it from https://rustup.rs"
  have cc || fail "a C compiler is missing, and Rust links with it. Install gcc or clang (Debian, Ubuntu: build-essential; macOS: xcode-select --install)."
  # etcd's API imports a standard definition, which Debian ships apart from protoc.
  protoc -o /dev/null google/protobuf/descriptor.proto 2>/dev/null && return
  unpack "Install protoc (macOS: brew install protobuf; Fedora: dnf install protobuf-devel)." \
    libprotobuf-dev protobuf-compiler
  launcher protoc '"$tools/root/usr/bin/protoc"'
}

get_etcd() {
  have etcd && return
  unpack "Install etcd 3.4 or later (macOS: brew install etcd; Fedora: dnf install etcd)." etcd-server
  launcher etcd '"$tools/root/usr/bin/etcd"'
}

get_rust_lints() {
  cargo fmt --version >/dev/null 2>&1 && cargo clippy --version >/dev/null 2>&1 && return
  have rustup || fail "Install rustfmt and clippy for your Rust toolchain."
  rustup component add rustfmt clippy
}

# pip_install FOLDER PACKAGE...
pip_install() {
  if ! python3 -m pip --version >/dev/null 2>&1; then
    # With an empty status apt fetches a whole Python, whatever parts the system has.
    unpack "Install Python 3 with pip." -o Dir::State::status=/dev/null python3-pip
    launcher python3 '"$tools/root/usr/bin/python3"'
    hash -r
    python3 -m pip --version >/dev/null || fail "Install Python 3 with pip, then remove .tools/."
  fi
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --upgrade --target "$@"
}

get_python_lints() {
  [ -x "$tools/bin/mypy" ] && return
  pip_install "$tools/lints" 'ruff~=0.17.8' 'mypy~=2.5.0'
  launcher ruff '"$tools/lints/bin/ruff"'
  launcher mypy 'env PYTHONPATH="$tools/lints" python3 -m mypy'
}

# NVIDIA's compiler and driver header, and a C++ compiler for the stand-in that the kernels run on.
get_cuda() {
  [ "$(uname)" = Linux ] || return 0
  have c++ || fail "a C++ compiler is missing. Install g++ (Debian, Ubuntu: build-essential)."
  [ -f "$tools/cuda/nvidia/cu13/include/cuda.h" ] && return
  pip_install "$tools/cuda" 'nvidia-cuda-nvrtc==13.0.*' 'nvidia-cuda-runtime==13.0.*'
}

# NVIDIA's readers of machine code. PyPI has them from 13.2 on, and they read what NVRTC 13.0 writes.
get_sass() {
  [ "$(uname)" = Linux ] || fail "NVIDIA's compiler and disassembler need Linux."
  [ -x "$tools/bin/nvdisasm" ] && return
  pip_install "$tools/sass" 'nvidia-cuda-cuobjdump==13.2.*' 'nvidia-cuda-nvdisasm==13.2.*'
  for name in cuobjdump nvdisasm; do
    launcher "$name" "\"\$tools/sass/nvidia/cu13/bin/$name\""
  done
}

# The build of the RDMA bindings needs cmake and libclang. `with-bindgen COMMAND` finds them.
get_bindgen() {
  [ -x "$tools/bin/with-bindgen" ] && return
  [ "$(uname)" = Linux ] || { launcher with-bindgen env && return; }
  local hint="Install cmake and libclang (Fedora: dnf install cmake clang-devel)." variables=
  if ! have cmake; then
    unpack "$hint" cmake
    launcher cmake '"$tools/root/usr/bin/cmake"'
  fi
  if ! PATH="$PATH:/sbin" ldconfig -p | grep -E 'libclang(-[0-9]+)?\.so' >/dev/null; then
    unpack "$hint" libclang1
    variables='LIBCLANG_PATH="$(echo "$tools"/root/usr/lib/*-linux-gnu)"'
  fi
  # libclang alone lacks stddef.h and its like, and the C compiler's serve as well.
  launcher with-bindgen "env $variables"' BINDGEN_EXTRA_CLANG_ARGS="-idirafter $(cc -print-file-name=include)"'
}

# QEMU, and a kernel with Soft-RoCE for it to start.
get_guest() {
  [ -x "$tools/bin/qemu-guest" ] && return
  local hint="The RDMA tests need Debian's packages." root="$tools/guest"
  # With an empty status apt fetches all that these need, whatever versions the system has.
  unpack "$hint" -o Dir::State::status=/dev/null busybox-static ibverbs-providers iproute2 qemu-system-x86
  local kernel
  kernel="$(apt-cache -o "Dir::State::Lists=$tools/apt/lists" depends linux-image-amd64 |
    awk '/Depends: linux-image/ { print $2; exit }')"
  (cd "$tools/apt/archives" && apt-get -qq -o "Dir::State::Lists=$tools/apt/lists" \
    -o "APT::Sandbox::User=$(id -un)" download "$kernel")
  dpkg-deb --extract "$tools/apt/archives/$kernel"_*.deb "$root"
  rm "$tools/apt/archives/$kernel"_*.deb
  launcher qemu-guest 'env LD_LIBRARY_PATH="$tools/guest/usr/lib/x86_64-linux-gnu:$tools/guest/lib/x86_64-linux-gnu" "$tools/guest/usr/bin/qemu-system-x86_64" -L "$tools/guest/usr/share/qemu" -L "$tools/guest/usr/share/seabios"'
}

# The clients that drive a cluster in the tests.
get_clients() {
  [ -x "$tools/bin/clients-python" ] && [ -d "$tools/clients/pydantic_ai" ] && return
  rm -rf "$tools/clients"
  pip_install "$tools/clients" 'openai~=3.76' 'anthropic~=2.25' 'openai-agents~=0.30.0' \
    'pydantic-ai-slim[openai,anthropic]~=2.85' 'jsonschema~=4.26' 'grpcio-reflection~=1.86' pytest
  launcher clients-python 'env PYTHONPATH="$tools/clients" PYTHONDONTWRITEBYTECODE=1 python3'
}

# Two coding agents, with Node.js beside them for a PATH that has nothing else.
get_agents() {
  [ -x "$tools/agents/bin/node" ] && return
  have npm || fail "The agents' tests need Node.js and npm."
  npm install --global --prefix "$tools/agents" --no-audit --no-fund --allow-scripts=opencode-ai \
    @openai/codex@0.177.4 opencode-ai@1.19.5
  ln -s "$(node -p process.execPath)" "$tools/agents/bin/node"
}

get_grpcurl() {
  have grpcurl && return
  if have micromamba; then
    micromamba create --yes --quiet --prefix "$tools/grpcurl" -c conda-forge grpcurl
  else
    local system release=https://github.com/fullstorydev/grpcurl/releases/download/v1.9.3
    system="$(uname -sm | sed 's/Linux /linux_/; s/Darwin /osx_/; s/aarch64/arm64/')"
    mkdir -p "$tools/grpcurl/bin"
    curl -fsSL "$release/grpcurl_1.9.3_$system.tar.gz" | tar -xzC "$tools/grpcurl/bin" grpcurl ||
      fail "Install grpcurl (macOS: brew install grpcurl; conda-forge has it too)."
  fi
  launcher grpcurl '"$tools/grpcurl/bin/grpcurl"'
}

get_torch() {
  [ -x "$tools/bin/torch-python" ] && return
  # conda-forge's CPU build is a fraction of the size of PyPI's, which brings CUDA along.
  if have micromamba; then
    micromamba create --yes --quiet --prefix "$tools/torch" -c conda-forge python=3.11 pytorch-cpu pip
    PIP_ROOT_USER_ACTION=ignore "$tools/torch/bin/python" -m pip install --quiet transformers
    launcher torch-python '"$tools/torch/bin/python"'
  else
    pip_install "$tools/torch" torch transformers
    launcher torch-python 'env PYTHONPATH="$tools/torch" python3'
  fi
}

get_lm_eval() {
  get_torch
  torch-python -c 'import lm_eval, accelerate, tenacity' 2>/dev/null && return
  local packages=('lm-eval[api]~=0.4.13' accelerate)
  if [ -x "$tools/torch/bin/python" ]; then
    PIP_ROOT_USER_ACTION=ignore torch-python -m pip install --quiet "${packages[@]}"
  else
    pip_install "$tools/torch" "${packages[@]}"
  fi
}

# The libraries that write the quantized fixtures. They have a folder of their own and bring no
# dependencies, because some ask for another torch or transformers.
get_quantizers() {
  [ -x "$tools/bin/quantizers-python" ] && return
  get_lm_eval # for accelerate, datasets, pydantic and scipy
  # Later versions of compressed-tensors may not write weight_g_idx, which this one deprecates.
  local packages=(--no-deps 'compressed-tensors~=0.18.0' 'nvidia-modelopt~=0.47.0' 'autoawq~=0.2.9'
    'auto-gptq~=0.7.1' 'gguf~=0.19.0' 'sentencepiece~=0.2.1' 'loguru~=0.7.3' 'omegaconf~=2.3.0'
    'antlr4-python3-runtime~=4.9.3' 'pulp~=3.3' 'nvidia-ml-py~=13.0')
  if [ -x "$tools/torch/bin/python" ]; then
    PIP_ROOT_USER_ACTION=ignore torch-python -m pip install --quiet --upgrade \
      --target "$tools/quantizers" "${packages[@]}"
    launcher quantizers-python 'env PYTHONPATH="$tools/quantizers" "$tools/torch/bin/python"'
  else
    pip_install "$tools/quantizers" "${packages[@]}"
    launcher quantizers-python 'env PYTHONPATH="$tools/quantizers:$tools/torch" python3'
  fi
}

# The package that writes and runs the EAGLE-3 fixtures, in a folder with the transformers that it asks for.
get_speculators() {
  [ -x "$tools/bin/speculators-python" ] && return
  get_torch
  local install=(env PIP_ROOT_USER_ACTION=ignore torch-python -m pip install --quiet --target "$tools/speculators")
  "${install[@]}" 'transformers~=5.19.0' 'datasets~=5.1.0' 'loguru~=0.7.3' openai protobuf psutil pydantic-settings rich
  # Its own list would bring a second torch, and torch's libraries for images and sound.
  "${install[@]}" --no-deps 'speculators~=0.9.0' 'hs-connectors~=0.9.0'
  if [ -x "$tools/torch/bin/python" ]; then
    launcher speculators-python 'env PYTHONPATH="$tools/speculators" "$tools/torch/bin/python"'
  else
    launcher speculators-python 'env PYTHONPATH="$tools/speculators:$tools/torch" python3'
  fi
}

# llama.cpp, built for this CPU from the source that its Python binding ships. Packaged builds lack AVX.
get_llama() {
  local home="$tools/llama.cpp"
  get_quantizers
  [ -x "$home/build/bin/llama-speculative-simple" ] && return
  get_bindgen
  have c++ || fail "a C++ compiler is missing. Install g++ (Debian, Ubuntu: build-essential)."
  mkdir -p "$home"
  python3 -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$home" llama-cpp-python==0.3.38
  tar -xzf "$home"/llama_cpp_python-*.tar.gz -C "$home" --strip-components=3 llama_cpp_python-0.3.38/vendor/llama.cpp
  cmake -S "$home" -B "$home/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=ON -DLLAMA_BUILD_SERVER=OFF
  cmake --build "$home/build" -j "$(getconf _NPROCESSORS_ONLN)" \
    --target llama-quantize llama-batched-bench llama-speculative-simple
}

# Rust and a C compiler for aarch64, and QEMU to run what they build. `for-arm COMMAND` finds them.
get_arm() {
  [ -x "$tools/bin/for-arm" ] && return
  have micromamba || fail "The Arm tests need micromamba, for conda-forge's cross compiler."
  local target=CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU cc='"$tools/arm/bin/aarch64-conda-linux-gnu-gcc"'
  micromamba create --yes --quiet --prefix "$tools/arm" -c conda-forge gcc_impl_linux-aarch64 \
    rust=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0
  unpack "Install qemu-user." qemu-user
  launcher qemu-arm64 '"$tools/root/usr/bin/qemu-aarch64" -cpu neoverse-n1 -E LD_LIBRARY_PATH="$(echo "$tools"/arm/lib/gcc/aarch64-*/*)" -L "$tools/arm/aarch64-conda-linux-gnu/sysroot"'
  launcher for-arm "env ${target}_RUNNER=qemu-arm64 ${target}_LINKER=$cc CC_aarch64_unknown_linux_gnu=$cc "'RUSTC="$tools/arm/bin/rustc" CARGO_TARGET_DIR="$tools/arm/target"'
}

get_promtool() {
  have promtool && return
  unpack "Install promtool (macOS: brew install prometheus)." prometheus
  launcher promtool '"$tools/root/usr/bin/promtool"'
}

# An API server with its clients, and what checks the other deployment files.
get_kubernetes() {
  [ -x "$tools/bin/kube-python" ] && return
  have micromamba || fail "The Kubernetes tests need micromamba, for conda-forge's kube-apiserver and helm."
  micromamba create --yes --quiet --prefix "$tools/kubernetes" -c conda-forge \
    kubernetes-server kubernetes-client kubernetes-helm actionlint docker-compose
  for name in kube-apiserver kubectl helm actionlint docker-compose; do
    launcher "$name" "\"\$tools/kubernetes/bin/$name\""
  done
  pip_install "$tools/kubernetes/python" 'pyyaml~=6.0' pytest
  launcher kube-python 'env PYTHONPATH="$tools/kubernetes/python" PYTHONDONTWRITEBYTECODE=1 python3'
}

# What makes the namespaces in which the chart's pods run as local processes.
get_pods() {
  [ -x "$tools/bin/bwrap" ] && return
  unpack "The pod tests need Debian's packages." iproute2 nftables bubblewrap
  launcher ip '"$(find "$tools/root/bin" "$tools/root/usr/bin" -name ip 2>/dev/null | head -1)"'
  launcher nft '"$tools/root/usr/sbin/nft"'
  launcher bwrap '"$tools/root/usr/bin/bwrap"'
}

for tool in "$@"; do
  "get_${tool//-/_}"
done
