{{- if .Values.networkPolicy.enabled }}
{{- $members := list . "router" "prefill" "decode" "auto" }}
{{- $policies := dict "front" (list . "router" "single") }}
{{- if not .Values.single.enabled }}
{{- $_ := set $policies "nodes" (list . "prefill" "decode" "auto") }}
{{- if not .Values.etcd.external }}{{ $_ = set $policies "etcd" (list . "etcd") }}{{ end }}
{{- end }}
{{- range $name, $pods := $policies }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "tandem.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    {{- include "tandem.components" $pods | nindent 4 }}
  policyTypes: [Ingress]
  ingress:
    {{- if eq $name "front" }}
    - ports: [{port: 8000}, {port: 50051}]
      from:
        - podSelector:
            {{- include "tandem.components" (list $ "loadtest") | nindent 12 }}
        {{- range $.Values.networkPolicy.clients }}
        - {{ toJson . }}
        {{- end }}
    {{- with concat ($.Values.networkPolicy.gateways | default list) ($.Values.networkPolicy.endpointPickers | default list) }}
    - ports: [{port: 8000}]
      from: {{ toJson . }}
    {{- end }}
    {{- else if eq $name "nodes" }}
    # On any port, since NCCL chooses its own.
    - from:
        - podSelector:
            {{- include "tandem.components" $members | nindent 12 }}
    {{- else }}
    - ports: [{port: 2379}]
      from:
        - podSelector:
            {{- include "tandem.components" $members | nindent 12 }}
    - ports: [{port: 2379}, {port: 2380}]
      from:
        - podSelector:
            {{- include "tandem.components" $pods | nindent 12 }}
    {{- end }}
    {{- with $.Values.networkPolicy.monitoring }}
    - ports: [{port: {{ ternary 2381 8000 (eq $name "etcd") }}}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
