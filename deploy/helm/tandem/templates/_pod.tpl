{{/* What every pod has. Takes the root, and the workload's values. */}}
{{- define "tandem.podBase" -}}
{{- $root := first . }}{{ $own := last . -}}
{{ include "tandem.podSecurity" . }}
# A Service named tandem would set TANDEM_PORT and the like.
enableServiceLinks: false
{{- with $root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $key, $value := pick $own "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* As JSON: one of a server's lists, such as envFrom. Takes the dict of "tandem.workload", and the list's key. */}}
{{- define "tandem.serverList" -}}
{{- $server := first . }}
{{- $key := last . }}
{{- $ofRouter := ternary (get $server.root.Values.router $key) list $server.hasFront }}
{{- $ofNodes := ternary (get $server.own $key) list $server.hasModel }}
{{- /* A single pod takes both lists, which may have an entry in common. */}}
{{- concat ($ofRouter | default list) ($ofNodes | default list) | uniq | toJson }}
{{- end }}

{{/* Takes a list, which may be missing. */}}
{{- define "tandem.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes a pod's labels. */}}
{{- define "tandem.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- . | nindent 8 }}
{{- end }}

{{/* The arguments, variables and volumes of a server. Each takes the dict of "tandem.workload". */}}
{{- define "tandem.args" -}}
{{- $v := .root.Values }}
{{- if .hasFront }}
- {{ ternary "up" "router" .hasModel }}
- --http=[::]:8000
- --grpc=[::]:50051
- --drain-delay={{ int $v.router.drainDelaySeconds }}s
{{- include "tandem.flags" (dict "disaggregate" $v.router.disaggregate "ttft-target" $v.router.ttftTarget "gap-target" $v.router.gapTarget "allowed-origin" (join "," $v.router.allowedOrigins)) }}
{{- if $v.auth.enabled }}
- --api-key-file=/etc/tandem/keys/api-keys
- --admin-key-file=/etc/tandem/keys/admin-keys
{{- else }}
- --insecure
{{- end }}
{{- if ($v.inferencePool).enabled }}
- --public-load-metrics
{{- end }}
{{- if $v.tls.front.existingSecret }}
- --tls-cert=/etc/tandem/front/tls.crt
- --tls-key=/etc/tandem/front/tls.key
{{- end }}
{{- else }}
- node
- --role={{ .component }}
- --listen=$(POD_IP):7000
- --http=$(POD_IP):8000
{{- if not $v.tls.cluster.enabled }}
- --insecure
{{- end }}
{{- end }}
- --drain-timeout={{ int .own.drainSeconds }}s
{{- if $v.single.enabled }}
- --prefill={{ int $v.single.prefill }}
- --decode={{ int $v.single.decode }}
{{- else }}
- --etcd-wait=4m
{{- include "tandem.flags" (dict "etcd" (include "tandem.etcdUrls" .root) "cluster" (print .root.Release.Namespace "." .root.Release.Name)) }}
{{- if $v.tls.cluster.enabled }}
- --cluster-ca=/etc/tandem/cluster/ca.crt
- --cluster-cert=/etc/tandem/cluster/tls.crt
- --cluster-key=/etc/tandem/cluster/tls.key
{{- end }}
{{- if $v.etcd.externalSecret }}
- --etcd-ca=/etc/tandem/etcd/ca.crt
- --etcd-cert=/etc/tandem/etcd/tls.crt
- --etcd-key=/etc/tandem/etcd/tls.key
{{- end }}
{{- end }}
{{- if .hasModel }}
{{- $m := .model }}
{{- include "tandem.flags" (dict "model" $m.model "draft" $m.draft "hub-revision" $m.hubRevision "served-model-name" (join "," $m.servedNames) "quantize" $m.quantize "kv-precision" $m.kvPrecision "max-model-len" $m.maxModelLen) }}
{{- include "tandem.flags" (dict "kv-memory" .own.kvMemory "threads" .own.threads "max-step-tokens" .own.maxStepTokens "transport" (ternary "rdma" .own.transport .own.rdma.enabled) "rdma-traffic-class" (ternary .own.rdma.trafficClass 0 .own.rdma.enabled)) }}
{{- include "tandem.tierFlags" .own }}
{{- if gt (int .own.tensorParallel) 1 }}
- --tensor-parallel={{ int .own.tensorParallel }}
{{- end }}
{{- if $m.chatTemplate }}
- --chat-template=/etc/tandem/template/chat.jinja
{{- end }}
{{- if .own.gpus }}
- --device={{ range until (int .own.gpus) }}{{ if . }},{{ end }}cuda:{{ . }}{{ end }}
{{- else }}
- --device=cpu
# A GPU has its UUID. A CPU would go by the pod's host name, and so seem to have the machine to itself.
- --device-id=$(NODE_NAME)/cpu
{{- end }}
{{- end }}
{{- range concat (ternary $v.router.extraArgs list .hasFront) (ternary (.own.extraArgs) list .hasModel) }}
- {{ include "tandem.literal" . }}
{{- end }}
{{- end }}

{{- define "tandem.ownEnv" -}}
{{- $v := .root.Values }}
{{- range $name, $field := dict "POD_IP" "status.podIP" "POD_NAME" "metadata.name" "NODE_NAME" "spec.nodeName" }}
- {name: {{ $name }}, valueFrom: {fieldRef: {fieldPath: {{ $field }}}}}
{{- end }}
{{- $env := dict "TANDEM_LOG" $v.telemetry.log "TANDEM_LOG_FORMAT" $v.telemetry.logFormat }}
{{- if $v.telemetry.otlpEndpoint }}
- name: OTEL_RESOURCE_ATTRIBUTES
  value: k8s.namespace.name={{ .root.Release.Namespace }},k8s.pod.name=$(POD_NAME),k8s.node.name=$(NODE_NAME)
{{- $_ := merge $env (dict "OTEL_EXPORTER_OTLP_ENDPOINT" $v.telemetry.otlpEndpoint "OTEL_EXPORTER_OTLP_PROTOCOL" $v.telemetry.otlpProtocol) }}
{{- $_ = merge $env (dict "OTEL_TRACES_SAMPLER" "parentbased_traceidratio" "OTEL_TRACES_SAMPLER_ARG" (toJson $v.telemetry.sampleRatio)) }}
{{- end }}
{{- if and $v.etcd.userSecret (not $v.single.enabled) }}
{{- range $name, $key := dict "TANDEM_ETCD_USER" "username" "TANDEM_ETCD_PASSWORD" "password" }}
- {name: {{ $name }}, valueFrom: {secretKeyRef: {name: {{ quote $v.etcd.userSecret }}, key: {{ $key }}}}}
{{- end }}
{{- end }}
{{- if .hasModel }}
{{- $_ := merge $env (dict "HF_HOME" "/cache/huggingface" "XDG_CACHE_HOME" "/cache" "HF_ENDPOINT" $v.hub.endpoint "HF_HUB_OFFLINE" (ternary "1" "" $v.hub.offline)) }}
{{- if or $v.hub.token $v.hub.existingSecret }}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ $v.hub.existingSecret | default (print (include "tandem.name" .root) "-hub") | quote }}, key: token}
{{- end }}
{{- end }}
{{- range $name, $value := $env }}
{{- if $value }}
- {name: {{ $name }}, value: {{ include "tandem.literal" $value }}}
{{- end }}
{{- end }}
{{- end }}

{{/* Of several entries with one name, the last stays, so the user's wins. */}}
{{- define "tandem.env" -}}
{{- $all := concat (include "tandem.ownEnv" . | fromYamlArray) (ternary .root.Values.router.env list .hasFront) (ternary .own.env list .hasModel) }}
{{- $latest := dict }}
{{- range $all }}{{ $_ := set $latest .name . }}{{ end }}
{{- range $all }}
{{- with get $latest .name }}
- {{ toJson . }}
{{- $_ := unset $latest .name }}
{{- end }}
{{- end }}
{{- end }}

{{/* As JSON: the source of each volume, by the path at which it is mounted. */}}
{{- define "tandem.volumes" -}}
{{- $v := .root.Values }}
{{- $all := dict "/tmp" (dict "emptyDir" dict) }}
{{- $secrets := dict "etcd" $v.etcd.externalSecret }}
{{- if and $v.tls.cluster.enabled (not $v.single.enabled) }}{{ $_ := set $secrets "cluster" (include "tandem.clusterSecret" .root) }}{{ end }}
{{- if .hasFront }}{{ $_ := set $secrets "front" $v.tls.front.existingSecret }}{{ end }}
{{- if and .hasFront $v.auth.enabled }}{{ $_ := set $secrets "keys" (include "tandem.keysSecret" .root) }}{{ end }}
{{- range $folder, $secret := $secrets }}
{{- if $secret }}{{ $_ := set $all (print "/etc/tandem/" $folder) (dict "secret" (dict "secretName" $secret "defaultMode" 288)) }}{{ end }}
{{- end }}
{{- if .hasModel }}
{{- $claim := $v.cache.existingClaim | default (ternary (print (include "tandem.name" .root) "-cache") "" $v.cache.create) }}
{{- $_ := set $all "/cache" (ternary (dict "emptyDir" dict) (dict "persistentVolumeClaim" (dict "claimName" $claim)) (empty $claim)) }}
{{- if (.own.kvDisk).size }}{{ $_ = set $all "/kv-disk" (include "tandem.kvDiskVolume" . | fromYaml) }}{{ end }}
{{- /* Where GPUs cannot reach each other, NCCL needs more shared memory than a container has. */}}
{{- if and .own.gpus (gt (int .own.tensorParallel) 1) }}
{{- $_ = set $all "/dev/shm" (dict "emptyDir" (dict "medium" "Memory" "sizeLimit" "2Gi")) }}
{{- end }}
{{- if .model.chatTemplate }}
{{- $_ = set $all "/etc/tandem/template" (dict "configMap" (dict "name" (print (include "tandem.name" .root) "-" .modelName "-template"))) }}
{{- end }}
{{- end }}
{{- toJson $all }}
{{- end }}
