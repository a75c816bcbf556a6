# From the repository's root:
#   docker build -f deploy/Dockerfile -t tandem:0.1.0 .
#   docker build -f deploy/Dockerfile -t tandem:0.1.0-cuda --build-arg BASE=docker.io/nvidia/cuda:12.8.1-runtime-ubuntu24.04 .
# The binary is the same in both. NVIDIA's base adds NVRTC and NCCL, and the driver comes from the machine.
ARG RUST=docker.io/library/rust:1.95-bookworm
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${RUST} AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends cmake libclang-dev libprotobuf-dev protobuf-compiler
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked -p tandem --features rdma \
 && install --strip target/release/tandem /tandem

FROM ${BASE}
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates curl ibverbs-providers libcap2-bin \
 && rm -r /var/lib/apt/lists/* \
 && useradd --uid 65532 --user-group --home-dir /cache --no-log-init tandem \
 && install -d -o tandem -g tandem /cache
COPY --from=build /tandem /usr/local/bin/tandem
# This copy may lock memory. It cannot start in a container that lacks the capability.
RUN cp /usr/local/bin/tandem /usr/local/bin/tandem-rdma && setcap cap_ipc_lock=ep /usr/local/bin/tandem-rdma
USER 65532:65532
WORKDIR /cache
# GKE and others mount the GPU driver there.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64
ENV HF_HOME=/cache/huggingface XDG_CACHE_HOME=/cache
EXPOSE 8000 50051
ENTRYPOINT ["/usr/local/bin/tandem"]
# On these addresses it starts only with TANDEM_API_KEY, TANDEM_API_KEY_FILE or TANDEM_INSECURE.
CMD ["up", "--http=[::]:8000", "--grpc=[::]:50051"]
