{{/*
A Deployment of servers, with its disruption budget and autoscaler. It takes a dict of:
  root, component       router, prefill, decode, auto or single
  own, key              the values of `router` or those of its pool, and their key for errors
  model, modelName      unless it is a router
*/}}
{{- define "tandem.workload" -}}
{{- $root := .root }}{{ $own := .own }}{{ $v := $root.Values }}
{{- $_ := set . "hasFront" (has .component (list "router" "single")) }}
{{- $_ = set . "hasModel" (ne .component "router") }}
{{- $id := ternary (list $root .component) (list $root .modelName .component) .hasFront }}
{{- $name := (include "tandem.metadata" $id | fromYaml).name }}
{{- $selector := print (include "tandem.selector" $root) "\napp.kubernetes.io/component: " .component }}
{{- if not .hasFront }}{{ $selector = print $selector "\ntandem/model: " (quote .modelName) }}{{ end }}
{{- $volumes := include "tandem.volumes" . | fromJson }}
{{- $extraVolumes := include "tandem.serverList" (list . "extraVolumes") | fromJsonArray }}
{{- $extraMounts := include "tandem.serverList" (list . "extraVolumeMounts") | fromJsonArray }}
{{- /* A user's mount takes the place of an emptyDir at the same path. */}}
{{- range $extraMounts }}
{{- if hasKey (get $volumes (clean .mountPath) | default dict) "emptyDir" }}{{ $_ = unset $volumes (clean .mountPath) }}{{ end }}
{{- end }}
{{- include "tandem.checkVolumes" (dict "key" .key "paths" (keys $volumes) "volumes" $extraVolumes "mounts" $extraMounts) }}
{{- include "tandem.checkPod" (dict "root" $root "key" .key "own" $own) }}
{{- if .hasModel }}{{ include "tandem.checkKvDisk" . }}{{ end }}
{{- $resources := deepCopy $own.resources }}
{{- $annotations := dict }}
{{- $hasRdma := (($own.rdma).enabled) | default false }}
{{- if $own.gpus }}{{ $_ = merge $resources (dict "limits" (dict $own.gpuResource (int $own.gpus))) }}{{ end }}
{{- if $hasRdma }}
{{- $_ = merge $resources (dict "limits" (dict $own.rdma.resource 1)) }}
{{- with $own.rdma.networks }}{{ $_ = set $annotations "k8s.v1.cni.cncf.io/networks" . }}{{ end }}
{{- end }}
{{- with (.model).chatTemplate }}{{ $_ = set $annotations "tandem/template" (sha256sum .) }}{{ end }}
{{- $hasTls := ternary (not (empty $v.tls.front.existingSecret)) $v.tls.cluster.enabled .hasFront }}
{{- $probe := printf "port: http, scheme: %s" (ternary "HTTPS" "HTTP" $hasTls) }}
{{- $surges := or (not .hasModel) $own.surge }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "tandem.metadata" $id | nindent 2 }}
spec:
  {{- if not ($own.autoscaling).enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  # Time for every router to find a new node before an old one stops.
  minReadySeconds: 5
  progressDeadlineSeconds: {{ add ($own.startupSeconds | default $v.nodes.startupSeconds) 600 }}
  strategy:
    rollingUpdate: {maxSurge: {{ ternary 1 0 $surges }}, maxUnavailable: {{ ternary 0 1 $surges }}}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "tandem.podMetadata" (dict "root" $root "own" $own "selector" $selector "annotations" $annotations) | nindent 6 }}
    spec:
      {{- include "tandem.podBase" (list $root $own) | nindent 6 }}
      {{- include "tandem.spread" $selector | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $own.drainSeconds (ternary $v.router.drainDelaySeconds 0 .hasFront) 15 }}
      containers:
        - name: tandem
          {{- include "tandem.image" $root | nindent 10 }}
          {{- /* A user other than root gets a capability only from the file that it runs. */}}
          command: [{{ ternary "/usr/local/bin/tandem-rdma" "/usr/local/bin/tandem" $hasRdma }}]
          args:
            {{- include "tandem.args" . | trim | nindent 12 }}
          env:
            {{- include "tandem.env" . | trim | nindent 12 }}
          {{- with include "tandem.serverList" (list . "envFrom") | fromJsonArray }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {{ ternary "{name: grpc, containerPort: 50051}" "{name: node, containerPort: 7000}" .hasFront }}
          # A router has started once it answers, and a node once its models are loaded.
          startupProbe:
            httpGet: {path: {{ ternary "/health" "/live" .hasModel }}, {{ $probe }}}
            periodSeconds: 2
            failureThreshold: {{ div ($own.startupSeconds | default 300) 2 }}
          readinessProbe:
            httpGet: {path: /health, {{ $probe }}}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /live, {{ $probe }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            # What hangs cannot drain.
            terminationGracePeriodSeconds: 5
          resources: {{ toJson $resources }}
          {{- include "tandem.containerSecurity" (list $root $own) | nindent 10 }}
          volumeMounts:
            {{- range $path, $_ := $volumes }}
            - {name: {{ base $path }}, mountPath: {{ $path }}}
            {{- end }}
            {{- include "tandem.items" $extraMounts | nindent 12 }}
      volumes:
        {{- range $path, $source := $volumes }}
        - {{ set $source "name" (base $path) | toJson }}
        {{- end }}
        {{- include "tandem.items" $extraVolumes | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tandem.metadata" $id | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- if ($own.autoscaling).enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "tandem.metadata" $id | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int $own.autoscaling.minReplicas }}
  maxReplicas: {{ int $own.autoscaling.maxReplicas }}
  metrics:
    {{- if ne .component "decode" }}
    - type: Pods
      pods:
        metric: {name: tandem_queued_tokens}
        target: {type: AverageValue, averageValue: "{{ int $own.autoscaling.queuedTokens }}"}
    {{- end }}
    {{- if ne .component "prefill" }}
    - type: Pods
      pods:
        metric: {name: tandem_kv_usage_ratio}
        target: {type: AverageValue, averageValue: {{ mul $own.autoscaling.kvUsagePercent 10 }}m}
    {{- end }}
  # A pod takes minutes to load, and its prefix cache goes with it.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Percent, value: 100, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
{{- end }}
{{- end }}
