# The defaults. The values-*.yaml beside this file are whole examples, and docs/operating.md is the guide.

image:
  # No image is published. Build one from deploy/Dockerfile, and push it where your cluster can pull it.
  repository: tandem
  # Empty for the chart's appVersion, with -cuda after it if any pod has a GPU.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# What to serve, by a short name that goes into the names of its pods. With none, it is Tandem's default pair.
models: {}
#  main:
#    model: Qwen/Qwen3-8B       # as --model, and so on for these:
#    draft: Qwen/Qwen3-0.6B
#    hubRevision: main
#    servedNames: [qwen]
#    quantize: none
#    kvPrecision: bf16
#    maxModelLen: 16384
#    chatTemplate: ""           # the text itself, as from --set-file
#    prefill: {replicas: 2}     # any keys of `nodes`, for this pool alone
#    decode: {replicas: 4}

# Runs one model as `tandem up` in pods that `nodes` describes, with no etcd and no other pods. Of `router`
# it takes disaggregate, the targets, allowedOrigins, drainDelaySeconds, extraArgs and env.
single:
  enabled: false
  prefill: 1
  decode: 1

router:
  replicas: 2
  disaggregate: auto
  # Times such as 2s or 80ms. They steer routing and admission, and two of the alerts.
  ttftTarget: ""
  gapTarget: ""
  # Web pages that may call, such as https://chat.example.com.
  allowedOrigins: []
  # A stopping pod serves on for this long, until the Service has dropped it. Then answers get drainSeconds to end.
  drainDelaySeconds: 5
  drainSeconds: 120
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {memory: 4Gi}
  extraArgs: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

service:
  type: ClusterIP
  # The pods listen on IPv4 and IPv6. PreferDualStack gives the Service an address of each.
  ipFamilyPolicy: ""
  httpPort: 8000
  grpcPort: 50051
  annotations: {}

# For every prefill and decode pool, unless its model says otherwise.
nodes:
  replicas: 1
  # The ranks of each node. Pools may differ, and give the same tokens.
  tensorParallel: 1
  # For each pod: none, or one for each rank. `single` takes any multiple of tensorParallel.
  gpus: 0
  gpuResource: nvidia.com/gpu
  # Empty or 0 for Tandem's own defaults.
  kvMemory: ""
  threads: 0
  maxStepTokens: 0
  transport: auto
  rdma:
    enabled: false
    # The device plugin's resource, and the pod's networks as Multus names them.
    resource: rdma/hca
    networks: ""
  # Downloading and loading may take this long.
  startupSeconds: 1800
  # Answers that have not ended by then move to another node.
  drainSeconds: 120
  # Start a new pod before an old one stops. Turn it off where no GPU is spare.
  surge: true
  # Needs an adapter for custom metrics. `replicas` then counts for nothing, but may not be 0.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    # The targets for each prefill pod and for each decode pod.
    queuedTokens: 4096
    kvUsagePercent: 70
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}
  runtimeClassName: ""
  extraArgs: []
  env: []
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Holds downloaded models and compiled kernels. With no claim, each pod downloads for itself.
cache:
  existingClaim: ""
  # Makes a claim, which outlasts the release.
  create: false
  size: 100Gi
  storageClass: ""
  accessMode: ReadWriteMany

hub:
  token: ""
  # With the key `token`.
  existingSecret: ""
  endpoint: ""
  offline: false

auth:
  # Without keys, whoever reaches the Service may use the models and change policy.
  enabled: true
  # One API key and one admin key are made at the first install. These are added, as KEY or "KEY priority=-1".
  apiKeys: []
  adminKeys: []
  # With the files `api-keys` and `admin-keys`, and `client-key`: an API key for monitoring and the load test.
  existingSecret: ""

tls:
  # Mutual TLS among routers, nodes and the bundled etcd.
  cluster:
    enabled: true
    # With ca.crt, tls.crt and tls.key. Without it, they are made at the first install.
    existingSecret: ""
  front:
    # With ca.crt, tls.crt and tls.key. The certificate has to name the Service too, as NAME.NAMESPACE.svc.
    existingSecret: ""

etcd:
  # Client URLs of your own etcd. With none, three members are bundled.
  external: []
  # With ca.crt, tls.crt and tls.key, if it does not take the cluster's certificate.
  externalSecret: ""
  # With `username` and `password`, if it has authentication enabled.
  userSecret: ""
  image: quay.io/coreos/etcd:v3.5.21
  size: 1Gi
  storageClass: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who may reach the fronts, as NetworkPolicy peers. By default, the pods of this namespace.
  clients:
    - podSelector: {}
  # Who may reach /metrics. On a router that is the HTTP front's port.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

telemetry:
  logFormat: json
  # As TANDEM_LOG.
  log: tandem=info
  # Such as http://collector:4318. With none, there are no traces.
  otlpEndpoint: ""
  otlpProtocol: http/protobuf
  sampleRatio: 1

monitoring:
  # The first two need the Prometheus Operator. The third is a ConfigMap for Grafana's sidecar.
  podMonitor: false
  alerts: false
  dashboard: false
  # For the first two, so that your Prometheus selects them.
  labels: {}

# A Job that runs `tandem loadtest` as soon as a router answers, and so during an upgrade's rollout. To measure
# a settled cluster, turn it on in an upgrade of its own. Its log has the summary.
loadtest:
  enabled: false
  # Without --model, it takes the first of `models`.
  args: [--requests=20, --concurrency=2]
  # Keeps the result and its page, and may hold a workload. It is the working directory.
  existingClaim: ""
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 2Gi}
