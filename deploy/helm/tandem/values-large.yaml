# A model that no single GPU holds. Each node is a pod whose ranks are GPUs of one machine, and the two pools
# differ in width. `tandem plan` finds the widths and the replicas for your traffic.
models:
  main:
    model: Qwen/Qwen3-235B-A22B
    prefill: {replicas: 1, tensorParallel: 4, gpus: 4}
    decode: {replicas: 1, tensorParallel: 8, gpus: 8}
    quantize: int8

router:
  ttftTarget: 5s
  gapTarget: 100ms

nodes:
  surge: false
  startupSeconds: 7200
  # The host tier takes about half of this memory. Raise it until that half is well above the GPUs' memory.
  resources:
    requests: {cpu: "16", memory: 128Gi}
    limits: {memory: 128Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

cache:
  create: true
  size: 600Gi
