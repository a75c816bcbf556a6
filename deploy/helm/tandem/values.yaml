# The defaults. The values-*.yaml beside this file are whole examples, and docs/operating.md is the guide.

image:
  # No image is published. Build one from deploy/Dockerfile, and push it where your cluster can pull it.
  repository: tandem
  # Empty for the chart's appVersion, with -cuda after it if any pod has a GPU.
  tag: ""
  # As sha256:HEX. It alone then decides what runs, so with GPUs give that of the CUDA image.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# For every object. Pods get the labels too. Labels that the chart selects by are refused.
commonLabels: {}
commonAnnotations: {}

# For every pod. `router`, `nodes`, a pool, `etcd` and `loadtest` have the same four keys, which are merged over these.
podLabels: {}
podAnnotations: {}
# Merged over the chart's, which meet the restricted Pod Security level: user, group and fsGroup 65532,
# the runtime's seccomp profile, a read-only root and no capabilities.
podSecurityContext: {}
securityContext: {}
# Leaves out 65532, for a platform such as OpenShift that assigns the user. It has to assign an fsGroup too,
# since pods read their Secrets through that group.
platformAssignsIds: false

# For every pod whose own serviceAccountName is empty. Tandem never calls the Kubernetes API, and needs no role.
serviceAccount:
  create: false
  # Empty for the release's name with `create`, and otherwise for the namespace's default account.
  name: ""
  labels: {}
  annotations: {}
  # Mounts the account's API token in every pod.
  automountToken: false

# What to serve, by a short name that goes into the names of its pods. With none, it is Tandem's default pair.
models: {}
#  main:
#    model: Qwen/Qwen3-8B       # as --model, and so on for these:
#    draft: Qwen/Qwen3-0.6B     # or mtp, lookup or none; without it, the model's MTP layer if it has one
#    hubRevision: main
#    servedNames: [qwen]
#    quantize: none
#    kvPrecision: bf16
#    maxModelLen: 16384
#    chatTemplate: ""           # the text itself, as from --set-file
#    prefill: {replicas: 2}     # any keys of `nodes`, for this pool alone
#    decode: {replicas: 4}
#    auto: {replicas: 6}        # in place of those two: one pool whose nodes take the role that the traffic needs

# Runs one model as `tandem up` in pods that `nodes` describes, with no etcd and no other pods. Of `router`
# it takes disaggregate, the targets, allowedOrigins, drainDelaySeconds, extraArgs, env, envFrom,
# extraVolumes and extraVolumeMounts.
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
  # These three are as in a pod's spec. Flags and variables that the chart sets win over envFrom.
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  securityContext: {}
  serviceAccountName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

service:
  type: ClusterIP
  # The pods listen on IPv4 and IPv6. PreferDualStack gives the Service an address of each.
  ipFamilyPolicy: ""
  httpPort: 8000
  grpcPort: 50051
  labels: {}
  annotations: {}

# Publishes the HTTP API. Like httpRoute and inferencePool, it needs keys and networkPolicy.gateways.
ingress:
  enabled: false
  className: ""
  # At least one, such as llm.example.com.
  hosts: []
  # Prefixes. Add /tokenize and /detokenize if clients use them. With /, anybody can read the probes.
  paths: [/v1]
  # The certificate for the hosts.
  tlsSecret: ""
  labels: {}
  # Merged over the chart's for ingress-nginx: an hour's read timeout, bodies of 16 MiB, no buffering, and HTTPS
  # to the routers with tls.front. Give any other controller the same through its own settings.
  annotations: {}

# Publishes the HTTP API through a Gateway. Needs the Gateway API.
httpRoute:
  enabled: false
  # At least one, such as {name: public, namespace: gateways, sectionName: https}.
  parentRefs: []
  # With none, the route answers for every host of its listeners.
  hostnames: []
  # As ingress.paths.
  paths: [/v1]
  # For a whole response, streamed or not. Empty for the gateway's own, which may be as short as 15s.
  timeout: 1h
  # With tls.front: a ConfigMap with the routers' ca.crt, for a BackendTLSPolicy. Needs Gateway API 1.4.
  backendCaConfigMap: ""
  labels: {}
  annotations: {}

# An InferencePool of the routers or the single pods, to which httpRoute sends requests to generate. The pods serve
# /metrics/load with no key. Needs the Gateway API Inference Extension, and does not go with tls.front.
# You install the endpoint picker, and set the path of its metrics-data-source to /metrics/load.
inferencePool:
  enabled: false
  # A pool in this namespace that the picker's own chart makes, as llm-d's does. The keys below then do not apply.
  existingPool: ""
  endpointPicker:
    # In this namespace.
    service: ""
    port: 9002
    # Any pod of the pool can serve any request, so by default requests go on while the picker is down.
    failureMode: FailOpen
  labels: {}
  annotations: {}

# For every pool of nodes, unless its model says otherwise.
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
  # Memory of each pod that keeps KV beyond the pools, such as 32Gi, or "0" for none. Empty for Tandem's default:
  # with GPUs half of what resources.limits.memory leaves, and on a CPU none. Count it in resources.requests.memory.
  kvHost: ""
  # Keeps KV on a volume.
  kvDisk:
    # For each pod, in Gi, such as 200Gi. Empty for no disk tier.
    size: ""
    # Each pod gets a volume of this class, a tenth larger. It outlasts restarts of the container, and goes with the pod.
    storageClass: ""
    # A claim that outlasts the pod too. One pod holds it, so it needs a pool of one replica with surge off.
    existingClaim: ""
  transport: auto
  rdma:
    enabled: false
    # The device plugin's resource, and the pod's networks as Multus names them.
    resource: rdma/hca
    networks: ""
    # From 0 to 255. On RoCE it is four times the DSCP plus the ECN bits, such as 106 for DSCP 26.
    trafficClass: 0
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
    # The targets for each prefill pod and for each decode pod. An auto pool has both.
    queuedTokens: 4096
    kvUsagePercent: 70
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}
  runtimeClassName: ""
  extraArgs: []
  env: []
  envFrom: []
  extraVolumes: []
  # A mount at /tmp, at /dev/shm, or at a /cache with no claim takes the place of the chart's emptyDir.
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  securityContext: {}
  serviceAccountName: ""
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
  # Allows ingress, httpRoute and inferencePool without keys. Only for a gateway that authenticates every request.
  byGateway: false
  # One API key and one admin key are made at the first install. These are added, as KEY or "KEY name=team-a priority=-1".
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
  # May end in @sha256:HEX.
  image: quay.io/coreos/etcd:v3.5.21
  size: 1Gi
  storageClass: ""
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  securityContext: {}
  serviceAccountName: ""
  nodeSelector: {}
  tolerations: []

networkPolicy:
  enabled: true
  # Who may reach the fronts, as NetworkPolicy peers. By default, the pods of this namespace.
  clients:
    - podSelector: {}
  # The pods of the ingress controller or gateway, which may reach the HTTP front.
  gateways: []
  #  - namespaceSelector:
  #      matchLabels: {kubernetes.io/metadata.name: ingress-nginx}
  # The endpoint picker's pods, likewise. Needed only if `clients` no longer has the whole namespace.
  endpointPickers: []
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
  envFrom: []
  extraVolumes: []
  extraVolumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext: {}
  securityContext: {}
  serviceAccountName: ""
