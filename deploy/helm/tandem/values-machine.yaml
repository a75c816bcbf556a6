# One pod on a machine with eight GPUs. KV moves by device copy, and there is no etcd. An upgrade stops the
# pod before it starts the next. With a second machine, set nodes.replicas to 2 so that one always serves,
# and either cache.accessMode to ReadWriteMany or cache.create to false.
models:
  main:
    model: Qwen/Qwen3-8B
    draft: Qwen/Qwen3-0.6B

single:
  enabled: true
  prefill: 2
  decode: 6

router:
  ttftTarget: 2s
  gapTarget: 100ms

nodes:
  gpus: 8
  surge: false
  # The host tier takes about half of this memory. Raise it until that half is well above the GPUs' memory.
  resources:
    requests: {cpu: "32", memory: 128Gi}
    limits: {memory: 128Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

cache:
  create: true
  accessMode: ReadWriteOnce
