# One GPU for each node, with KV over TCP. It needs NVIDIA's device plugin, and storage that several machines can mount.
models:
  main:
    model: Qwen/Qwen3-8B
    draft: Qwen/Qwen3-0.6B
    prefill: {replicas: 1}
    decode: {replicas: 2}

router:
  ttftTarget: 2s
  gapTarget: 100ms

nodes:
  gpus: 1
  # The host tier takes about half of this memory. Raise it until that half is well above the GPUs' memory.
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {memory: 32Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

cache:
  create: true
