{{- $v := .Values }}
{{- if $v.monitoring.podMonitor }}
{{- range $isFront := ternary (list true) (list true false) $v.single.enabled }}
{{- $secret := ternary $v.tls.front.existingSecret (ternary (include "tandem.clusterSecret" $) "" $v.tls.cluster.enabled) $isFront }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "tandem.metadataWith" (list (list $ (ternary "front" "nodes" $isFront)) $v.monitoring) | nindent 2 }}
spec:
  selector:
    {{- include "tandem.components" (ternary (list $ "router" "single") (list $ "prefill" "decode" "auto") $isFront) | nindent 4 }}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      {{- if and $isFront $v.auth.enabled }}
      authorization:
        credentials: {name: {{ include "tandem.keysSecret" $ | quote }}, key: client-key}
      {{- end }}
      {{- if $secret }}
      scheme: https
      tlsConfig:
        serverName: {{ ternary (include "tandem.host" $) "tandem" $isFront }}
        ca: {secret: {name: {{ quote $secret }}, key: ca.crt}}
        {{- if not $isFront }}
        cert: {secret: {name: {{ quote $secret }}, key: tls.crt}}
        keySecret: {name: {{ quote $secret }}, key: tls.key}
        {{- end }}
      {{- end }}
{{- end }}
{{- end }}

{{- if $v.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "tandem.metadataWith" (list (list .) $v.monitoring) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if $v.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tandem.metadataWith" (list (list . "dashboard") (dict "labels" (dict "grafana_dashboard" "1"))) | nindent 2 }}
data:
  tandem.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
