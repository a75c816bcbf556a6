{{/* Short enough that a model, a role and a pod's own suffix fit after it. */}}
{{- define "tandem.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (hasPrefix "tandem" $name) }}{{ $name = print "tandem-" $name }}{{ end }}
{{- if gt (len $name) 32 }}{{ $name = print (trunc 25 $name) "-" (sha256sum $name | trunc 6) }}{{ end }}
{{- $name }}
{{- end }}

{{- define "tandem.selector" -}}
app.kubernetes.io/name: tandem
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tandem.labels" -}}
{{ include "tandem.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root, and what follows the release in the name. */}}
{{- define "tandem.metadata" -}}
{{- $root := first . -}}
name: {{ prepend (rest .) (include "tandem.name" $root) | join "-" }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "tandem.labels" $root | nindent 2 }}
{{- end }}

{{/* Takes the root, and the components to select. */}}
{{- define "tandem.components" -}}
matchLabels:
  {{- include "tandem.selector" (first .) | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (rest .) }}}
{{- end }}

{{- define "tandem.keysSecret" -}}
{{ .Values.auth.existingSecret | default (print (include "tandem.name" .) "-keys") }}
{{- end }}

{{- define "tandem.clusterSecret" -}}
{{ .Values.tls.cluster.existingSecret | default (print (include "tandem.name" .) "-cluster") }}
{{- end }}

{{- define "tandem.host" -}}
{{ include "tandem.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "tandem.etcdDomain" -}}
{{ include "tandem.name" . }}-etcd.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "tandem.scheme" -}}
{{ ternary "https" "http" .Values.tls.cluster.enabled }}
{{- end }}

{{- define "tandem.etcdUrls" -}}
{{- $urls := .Values.etcd.external }}
{{- if not $urls }}
{{- range until 3 }}
{{- $urls = append $urls (printf "%s://%s-etcd-%d.%s:2379" (include "tandem.scheme" $) (include "tandem.name" $) . (include "tandem.etcdDomain" $)) }}
{{- end }}
{{- end }}
{{- join "," $urls }}
{{- end }}

{{- define "tandem.models" -}}
{{ .Values.models | default (dict "main" dict) | toJson }}
{{- end }}

{{/* All pods use one image. */}}
{{- define "tandem.image" -}}
{{- $gpus := .Values.nodes.gpus }}
{{- range .Values.models }}{{ $gpus = or $gpus (.prefill).gpus (.decode).gpus }}{{ end -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default (print .Chart.AppVersion (ternary "" "-cuda" (empty $gpus)))) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A user's text, in which Kubernetes will expand nothing. */}}
{{- define "tandem.literal" -}}
{{ . | replace "$" "$$" | toJson }}
{{- end }}

{{/* List items for those of a dict's flags that have a value. */}}
{{- define "tandem.flags" -}}
{{- range $flag, $value := . }}
{{- if $value }}
- {{ include "tandem.literal" (printf "--%s=%s" $flag (ternary (toString $value) (toJson $value) (kindIs "string" $value))) }}
{{- end }}
{{- end }}
{{- end }}
