# A trial on CPUs, with a small model. It asks for about 3 cores and 6 GiB in all.
models:
  main:
    model: HuggingFaceTB/SmolLM2-360M-Instruct

router:
  replicas: 1
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}

nodes:
  threads: 1
  kvMemory: 512MiB
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 2Gi}
