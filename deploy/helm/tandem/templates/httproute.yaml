{{- $route := .Values.httpRoute | default dict }}
{{- if $route.enabled }}
{{- $name := include "tandem.name" . }}
{{- $timeout := dig "timeout" "1h" $route }}
{{- /* These routes generate tokens, so their pod's load and prefix cache matter. Other requests go to the Service. */}}
{{- $pooledPaths := list }}
{{- if (.Values.inferencePool).enabled }}
{{- range list "/v1/chat/completions" "/v1/completions" "/v1/responses" "/v1/messages" }}
{{- if include "tandem.publishes" (list $route .) }}{{ $pooledPaths = append $pooledPaths . }}{{ end }}
{{- end }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "tandem.metadataWith" (list (list .) $route) | nindent 2 }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- with $pooledPaths }}
    - matches:
        {{- range . }}
        - path: {type: Exact, value: {{ . }}}
        {{- end }}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ $.Values.inferencePool.existingPool | default $name | quote }}}
      {{- with $timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
    {{- end }}
    - matches:
        {{- range include "tandem.publishedPaths" $route | fromJsonArray }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs:
        - {name: {{ $name }}, port: {{ int .Values.service.httpPort }}}
      {{- with $timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- with $route.backendCaConfigMap }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  {{- include "tandem.metadata" (list $) | nindent 2 }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: {{ $name }}, sectionName: http}
  validation:
    hostname: {{ include "tandem.host" $ }}
    caCertificateRefs:
      - {group: "", kind: ConfigMap, name: {{ quote . }}}
{{- end }}
{{- end }}
