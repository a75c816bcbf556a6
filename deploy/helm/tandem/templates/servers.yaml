{{- include "tandem.check" . }}
{{- include "tandem.checkRoutes" . }}
{{- if not .Values.single.enabled }}
{{- include "tandem.workload" (dict "root" . "component" "router" "own" .Values.router "key" "router") }}
{{- end }}
{{- range $name, $model := include "tandem.models" . | fromJson }}
{{- $pools := ternary (list "auto") (list "prefill" "decode") (hasKey $model "auto") }}
{{- range $component := ternary (list "single") $pools $.Values.single.enabled }}
{{- $pool := mergeOverwrite (deepCopy $.Values.nodes) (get $model $component | default dict) }}
{{- $key := ternary "router or nodes" (printf "nodes or models.%s.%s" $name $component) $.Values.single.enabled }}
{{- if not $.Values.single.enabled }}
{{- include "tandem.checkPool" (list (printf "models.%s.%s" $name $component) $component $pool) }}
{{- end }}
{{- include "tandem.workload" (dict "root" $ "component" $component "own" $pool "key" $key "model" $model "modelName" $name) }}
{{- end }}
{{- with $model.chatTemplate }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tandem.metadata" (list $ $name "template") | nindent 2 }}
data:
  chat.jinja: {{ toJson . }}
{{- end }}
{{- end }}
