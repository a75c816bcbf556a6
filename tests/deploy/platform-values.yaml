# Every value that a platform team sets, within the restricted Pod Security level.
image:
  repository: registry.test/tandem
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef

commonLabels: {team: ml, example.test/cost-center: "4711"}
commonAnnotations: {example.test/owner: ml@example.test}
podLabels: {tier: all, audited: "true"}
podAnnotations: {sidecar.istio.io/inject: "false"}
podSecurityContext: {runAsUser: 1000680000, runAsGroup: 1000680001, fsGroup: 1000680002}
securityContext:
  seLinuxOptions: {level: "s0:c26,c5"}
platformAssignsIds: true

serviceAccount:
  create: true
  name: models
  labels: {identity: workload}
  annotations: {example.test/role: reader}
  automountToken: true

router:
  envFrom: [{secretRef: {name: router-env}}]
  extraVolumes: [&bundle {name: bundle, configMap: {name: ca-bundle}}]
  extraVolumeMounts: [&bundleMount {name: bundle, mountPath: /etc/bundle, readOnly: true}]
  podLabels: {tier: router}
  podAnnotations: {sidecar.istio.io/inject: "true"}
  podSecurityContext: {supplementalGroups: [10]}
  securityContext: {capabilities: {add: [NET_BIND_SERVICE]}}
  serviceAccountName: router

nodes:
  envFrom: [{configMapRef: {name: proxy, optional: true}}]
  extraVolumes:
    - *bundle
    - {name: weights, persistentVolumeClaim: {claimName: weights}}
  extraVolumeMounts:
    - *bundleMount
    - {name: weights, mountPath: /weights}
  podLabels: {tier: node}
  podSecurityContext: {supplementalGroups: [20]}
  securityContext: {readOnlyRootFilesystem: false}
  serviceAccountName: ""

etcd:
  envFrom: [{configMapRef: {name: etcd-env}, prefix: ETCD_}]
  extraVolumes: [{name: backup, emptyDir: {}}]
  extraVolumeMounts: [{name: backup, mountPath: /backup}]
  podLabels: {tier: etcd}
  podAnnotations: {example.test/backup: daily}
  podSecurityContext: {supplementalGroups: [30]}
  securityContext: {runAsUser: 2000}
  serviceAccountName: etcd

loadtest:
  enabled: true
  envFrom: [{secretRef: {name: loadtest-env}}]
  extraVolumes: [{name: workload, configMap: {name: workload}}]
  extraVolumeMounts: [{name: workload, mountPath: /workload}]
  podLabels: {tier: loadtest}
  podAnnotations: {example.test/evictable: "false"}
  podSecurityContext: {supplementalGroups: [40]}
  securityContext: {runAsUser: 3000}
  serviceAccountName: loadtest

service:
  labels: {exposure: internal}

auth:
  byGateway: true

ingress:
  enabled: true
  className: nginx
  hosts: [llm.example.test, "*.llm.example.test"]
  paths: [/v1, /tokenize]
  tlsSecret: llm-tls
  labels: {exposure: public}
  annotations: {cert-manager.io/cluster-issuer: acme}

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways, sectionName: https}]
  hostnames: [llm.example.test]
  paths: [/v1, /detokenize]
  timeout: 1h30m
  labels: {exposure: public}
  annotations: {example.test/dns: "true"}

inferencePool:
  enabled: true
  endpointPicker: {service: picker, port: 9003, failureMode: FailClose}
  labels: {exposure: public}
  annotations: {example.test/picker: llm-d}

networkPolicy:
  clients: []
  gateways:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: gateways}
  endpointPickers:
    - podSelector:
        matchLabels: {app: picker}
