{{/* What the schema cannot say, since it involves several keys. */}}
{{- define "tandem.check" -}}
{{- $v := .Values }}
{{- if and $v.etcd.externalSecret (not $v.etcd.external) }}{{ fail "etcd.externalSecret is for etcd.external, which is empty" }}{{ end }}
{{- if and $v.hub.token $v.hub.existingSecret }}{{ fail "hub.token and hub.existingSecret are both set; keep one" }}{{ end }}
{{- if and $v.cache.create $v.cache.existingClaim }}{{ fail "cache.create and cache.existingClaim are both set; keep one" }}{{ end }}
{{- if and (or $v.auth.apiKeys $v.auth.adminKeys) (or $v.auth.existingSecret (not $v.auth.enabled)) }}
{{- fail "auth.apiKeys and auth.adminKeys would be ignored; they need auth.enabled and no auth.existingSecret" }}
{{- end }}
{{- if $v.single.enabled }}
{{- if gt (len $v.models) 1 }}{{ fail "single.enabled serves one model, but models has more" }}{{ end }}
{{- if $v.nodes.autoscaling.enabled }}{{ fail "nodes.autoscaling is for pools, and single.enabled has none" }}{{ end }}
{{- if gt (int $v.nodes.gpus) (add $v.single.prefill $v.single.decode) }}{{ fail "nodes.gpus is more than single.prefill and single.decode can use" }}{{ end }}
{{- range $name, $model := $v.models }}
{{- if or $model.prefill $model.decode }}{{ fail (printf "models.%s has pools, but single.enabled has none; use nodes" $name) }}{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a pool's key, its role and its values. */}}
{{- define "tandem.checkPool" -}}
{{- $key := first . }}{{ $pool := last . }}
{{- if gt (int $pool.gpus) 1 }}{{ fail (printf "%s.gpus or nodes.gpus is %v, but a node takes one GPU; raise replicas, or use single" $key $pool.gpus) }}{{ end }}
{{- if gt (int $pool.autoscaling.minReplicas) (int $pool.autoscaling.maxReplicas) }}{{ fail (printf "%s: autoscaling.minReplicas is above autoscaling.maxReplicas" $key) }}{{ end }}
{{- if and (eq (index . 1) "decode") (not $pool.replicas) (not $pool.autoscaling.enabled) }}{{ fail (printf "%s.replicas or nodes.replicas is 0, but a model needs a decode node" $key) }}{{ end }}
{{- if and $pool.rdma.enabled (ne $pool.transport "auto") }}{{ fail (printf "%s: rdma.enabled chooses the transport, so leave transport at auto" $key) }}{{ end }}
{{- if and (eq $pool.transport "nccl") (not $pool.gpus) }}{{ fail (printf "%s: transport nccl needs gpus" $key) }}{{ end }}
{{- end }}
