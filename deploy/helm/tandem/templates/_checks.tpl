{{/* What the schema cannot say, since it involves several keys. */}}
{{- define "tandem.check" -}}
{{- $v := .Values }}
{{- if and $v.etcd.externalSecret (not $v.etcd.external) }}{{ fail "etcd.externalSecret is for etcd.external, which is empty" }}{{ end }}
{{- if and $v.etcd.userSecret (not $v.etcd.external) }}{{ fail "etcd.userSecret is for etcd.external, which is empty" }}{{ end }}
{{- if and $v.hub.token $v.hub.existingSecret }}{{ fail "hub.token and hub.existingSecret are both set; keep one" }}{{ end }}
{{- if and $v.cache.create $v.cache.existingClaim }}{{ fail "cache.create and cache.existingClaim are both set; keep one" }}{{ end }}
{{- if and (or $v.auth.apiKeys $v.auth.adminKeys) (or $v.auth.existingSecret (not $v.auth.enabled)) }}
{{- fail "auth.apiKeys and auth.adminKeys would be ignored; they need auth.enabled and no auth.existingSecret" }}
{{- end }}
{{- if and $v.image.digest (contains "@" (print $v.image.repository $v.image.tag)) }}
{{- fail "image.digest is set, but image.repository or image.tag has a digest too; keep one" }}
{{- end }}
{{- include "tandem.checkLabels" (list "commonLabels" $v.commonLabels) }}
{{- include "tandem.checkLabels" (list "podLabels" $v.podLabels) }}
{{- range $key := list "service" "serviceAccount" "ingress" "httpRoute" "inferencePool" }}
{{- include "tandem.checkLabels" (list (print $key ".labels") (get $v $key | default dict).labels) }}
{{- end }}
{{- with $v.serviceAccount }}
{{- if and (or .annotations .labels) (not .create) }}{{ fail "serviceAccount.annotations and serviceAccount.labels would be ignored; they need serviceAccount.create" }}{{ end }}
{{- end }}
{{- range $name, $model := $v.models }}
{{- if and (hasKey $model "auto") (or $model.prefill $model.decode) }}{{ fail (printf "models.%s.auto takes the place of the prefill and decode pools; remove those, or remove auto" $name) }}{{ end }}
{{- end }}
{{- if $v.single.enabled }}
{{- if gt (len $v.models) 1 }}{{ fail "single.enabled serves one model, but models has more" }}{{ end }}
{{- if $v.nodes.autoscaling.enabled }}{{ fail "nodes.autoscaling is for pools, and single.enabled has none" }}{{ end }}
{{- $width := $v.nodes.tensorParallel | default 1 }}
{{- if gt (int $v.nodes.gpus) (mul (add $v.single.prefill $v.single.decode) $width) }}{{ fail "nodes.gpus is more than single.prefill and single.decode can use" }}{{ end }}
{{- if mod $v.nodes.gpus $width }}{{ fail "nodes.gpus is no multiple of nodes.tensorParallel" }}{{ end }}
{{- if and (gt (int $v.nodes.replicas) 1) $v.nodes.gpus $v.cache.create (eq $v.cache.accessMode "ReadWriteOnce") }}
{{- fail "nodes.replicas is above 1, but only one machine can mount the cache; set cache.accessMode to ReadWriteMany, or cache.create to false" }}
{{- end }}
{{- if or $v.nodes.rdma.enabled (ne $v.nodes.transport "auto") }}{{ fail "nodes.transport and nodes.rdma.enabled are for pools; single.enabled moves KV within its process" }}{{ end }}
{{- include "tandem.checkGpus" (list "nodes" $v.nodes) }}
{{- range $name, $model := $v.models }}
{{- if or $model.prefill $model.decode (hasKey $model "auto") }}{{ fail (printf "models.%s has pools, but single.enabled has none; use nodes" $name) }}{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a pool's key and its values. */}}
{{- define "tandem.checkGpus" -}}
{{- $pool := last . }}
{{- if or (get ($pool.resources.limits | default dict) $pool.gpuResource) (get ($pool.resources.requests | default dict) $pool.gpuResource) }}
{{- fail (printf "%s: resources names %s; set gpus instead, which also chooses the device and the image" (first .) $pool.gpuResource) }}
{{- end }}
{{- end }}

{{/* Takes a pool's key, its role and its values. */}}
{{- define "tandem.checkPool" -}}
{{- $key := first . }}{{ $pool := last . }}
{{- include "tandem.checkGpus" . }}
{{- if and $pool.autoscaling.enabled (not $pool.replicas) }}{{ fail (printf "%s.replicas or nodes.replicas is 0, but autoscaling would start pods; turn it off for this pool" $key) }}{{ end }}
{{- $width := $pool.tensorParallel | default 1 }}
{{- if and $pool.gpus (ne (int $pool.gpus) (int $width)) }}
{{- fail (printf "%s.gpus or nodes.gpus is %v, but tensorParallel is %v, and a node takes one GPU for each rank; make them equal" $key $pool.gpus $width) }}
{{- end }}
{{- if gt (int $pool.autoscaling.minReplicas) (int $pool.autoscaling.maxReplicas) }}{{ fail (printf "%s: autoscaling.minReplicas is above autoscaling.maxReplicas" $key) }}{{ end }}
{{- if and (ne (index . 1) "prefill") (not $pool.replicas) }}{{ fail (printf "%s.replicas or nodes.replicas is 0, but a model needs a decode node" $key) }}{{ end }}
{{- if and $pool.rdma.enabled (ne $pool.transport "auto") }}{{ fail (printf "%s: rdma.enabled chooses the transport, so leave transport at auto" $key) }}{{ end }}
{{- if and (eq $pool.transport "nccl") (not $pool.gpus) }}{{ fail (printf "%s: transport nccl needs gpus" $key) }}{{ end }}
{{- end }}

{{/* Takes a key, and the user's labels under it. */}}
{{- define "tandem.checkLabels" -}}
{{- $key := first . }}
{{- $labels := last . | default dict }}
{{- range list "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" "app.kubernetes.io/managed-by" "tandem/model" }}
{{- if hasKey $labels . }}{{ fail (printf "%s has the label %s, by which the chart or Helm finds its objects; remove it" $key .) }}{{ end }}
{{- end }}
{{- end }}

{{/* Takes a dict of root, own (a workload's values) and key. */}}
{{- define "tandem.checkPod" -}}
{{- include "tandem.checkLabels" (list (print .key ": podLabels") .own.podLabels) }}
{{- $pod := (include "tandem.podSecurity" (list .root .own) | fromYaml).securityContext }}
{{- $container := (include "tandem.containerSecurity" (list .root .own) | fromYaml).securityContext }}
{{- $user := mergeOverwrite $pod $container }}
{{- /* The API server would take this pod, and the kubelet never start it. */}}
{{- if and $user.runAsNonRoot (eq (toString $user.runAsUser) "0") }}
{{- fail (printf "%s: podSecurityContext or securityContext has runAsUser 0, which needs runAsNonRoot: false" .key) }}
{{- end }}
{{- end }}

{{/* Takes a dict of key, the user's volumes and mounts, and the paths of the chart's mounts, whose last parts name their volumes. */}}
{{- define "tandem.checkVolumes" -}}
{{- $key := .key }}
{{- $paths := .paths }}
{{- $names := list }}
{{- range $paths }}{{ $names = append $names (base .) }}{{ end }}
{{- range .volumes }}
{{- if has .name $names }}{{ fail (printf "%s: extraVolumes has the name %s, which another volume of the pod has; rename it" $key .name) }}{{ end }}
{{- $names = append $names .name }}
{{- end }}
{{- range .mounts }}
{{- if not (has .name $names) }}{{ fail (printf "%s: extraVolumeMounts names the volume %s, which is not in extraVolumes" $key .name) }}{{ end }}
{{- if has (clean .mountPath) $paths }}{{ fail (printf "%s: extraVolumeMounts has the path %s, where the pod has another volume" $key .mountPath) }}{{ end }}
{{- $paths = append $paths (clean .mountPath) }}
{{- end }}
{{- end }}
