# One pool of nodes that move between prefill and decode as the traffic changes. Routers choose the split by the
# targets. Each node is a pod with four GPUs of one machine.
models:
  main:
    model: Qwen/Qwen3-235B-A22B-FP8
    auto: {replicas: 4}

router:
  ttftTarget: 3s
  gapTarget: 25ms

nodes:
  tensorParallel: 4
  gpus: 4
  surge: false
  startupSeconds: 7200
  resources:
    requests: {cpu: "16", memory: 128Gi}
    limits: {memory: 128Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

cache:
  create: true
  size: 600Gi
