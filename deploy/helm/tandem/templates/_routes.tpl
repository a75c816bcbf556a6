{{/* What the Ingress, the HTTPRoute and the InferencePool share. */}}

{{/* As JSON: the path prefixes to publish. Takes the values of `ingress` or `httpRoute`. */}}
{{- define "tandem.publishedPaths" -}}
{{ .paths | default (list "/v1") | toJson }}
{{- end }}

{{/* "true" if a path is published, or else empty. Takes the values of `ingress` or `httpRoute`, and the path. */}}
{{- define "tandem.publishes" -}}
{{- $path := print (last .) "/" }}
{{- $isPublished := false }}
{{- range include "tandem.publishedPaths" (first .) | fromJsonArray }}
{{- if hasPrefix (print (trimSuffix "/" .) "/") $path }}{{ $isPublished = true }}{{ end }}
{{- end }}
{{- if $isPublished }}true{{ end }}
{{- end }}

{{- define "tandem.checkRoutes" -}}
{{- $v := .Values }}
{{- $hasPool := ($v.inferencePool).enabled }}
{{- $hasFrontTls := $v.tls.front.existingSecret }}

{{- range $key := list "ingress" "httpRoute" "inferencePool" }}
{{- if (get $v $key | default dict).enabled }}
{{- if not (or $v.auth.enabled $v.auth.byGateway) }}
{{- fail (printf "%s.enabled would publish the API with no keys; set auth.enabled, or auth.byGateway if the gateway authenticates every request" $key) }}
{{- end }}
{{- if and $v.networkPolicy.enabled (not $v.networkPolicy.gateways) }}
{{- fail (printf "%s.enabled needs networkPolicy.gateways to select the pods of the ingress controller or gateway, which the network policy would block" $key) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $key := list "ingress" "httpRoute" }}
{{- $route := get $v $key | default dict }}
{{- if and $hasPool $route.enabled (include "tandem.publishes" (list $route "/metrics/load")) }}
{{- fail (printf "%s.paths would publish /metrics/load, which needs no key with inferencePool.enabled; list narrower paths, such as /v1" $key) }}
{{- end }}
{{- end }}

{{- if and ($v.ingress).enabled (not $v.ingress.hosts) }}
{{- fail "ingress.hosts is empty; name a host, since an Ingress with none answers for every host of its controller" }}
{{- end }}

{{- if ($v.httpRoute).enabled }}
{{- if not $v.httpRoute.parentRefs }}{{ fail "httpRoute.parentRefs is empty; name a Gateway" }}{{ end }}
{{- if and $v.httpRoute.backendCaConfigMap (not $hasFrontTls) }}{{ fail "httpRoute.backendCaConfigMap is for tls.front.existingSecret, which is empty" }}{{ end }}
{{- if and $hasFrontTls (not $v.httpRoute.backendCaConfigMap) }}
{{- fail "with tls.front.existingSecret the gateway has to verify the routers; set httpRoute.backendCaConfigMap to a ConfigMap that has their ca.crt" }}
{{- end }}
{{- end }}

{{- if $hasPool }}
{{- $pool := $v.inferencePool }}
{{- if $pool.existingPool }}
{{- if or ($pool.endpointPicker).service $pool.labels $pool.annotations }}
{{- fail "inferencePool.endpointPicker, labels and annotations would be ignored, since inferencePool.existingPool is set; keep one or the other" }}
{{- end }}
{{- else if not ($pool.endpointPicker).service }}
{{- fail "inferencePool.endpointPicker.service is empty; name the picker's Service in this namespace, or set inferencePool.existingPool" }}
{{- end }}
{{- if $hasFrontTls }}{{ fail "inferencePool.enabled and tls.front.existingSecret are both set, but an InferencePool has no setting for TLS to its pods; keep one" }}{{ end }}
{{- $admitsNamespace := has (dict "podSelector" dict) ($v.networkPolicy.clients | default list) }}
{{- if and $v.networkPolicy.enabled (not $admitsNamespace) (not $v.networkPolicy.endpointPickers) }}
{{- fail "networkPolicy.clients no longer admits the whole namespace, so inferencePool.enabled needs networkPolicy.endpointPickers to select the picker's pods" }}
{{- end }}
{{- end }}
{{- end }}
