# One GPU for each node, with KV over RDMA, which is not encrypted. Put in the resource of your RDMA device plugin
# and the name of your network. Locking memory takes IPC_LOCK, so the namespace's Pod Security level has to be privileged.
models:
  main:
    model: Qwen/Qwen3-8B
    draft: Qwen/Qwen3-0.6B
    prefill: {replicas: 2}
    decode: {replicas: 4}

router:
  ttftTarget: 2s
  gapTarget: 100ms

nodes:
  gpus: 1
  rdma:
    enabled: true
    resource: rdma/hca
    networks: rdma
  # The host tier takes about half of this memory. Raise it until that half is well above the GPUs' memory.
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

cache:
  create: true
