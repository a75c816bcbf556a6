{{/* Short enough that a model, a role and a pod's own suffix fit after it. */}}
{{- define "tandem.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (hasPrefix "tandem" $name) }}{{ $name = print "tandem-" $name }}{{ end }}
{{- if gt (len $name) 32 }}{{ $name = print (trunc 25 $name) "-" (sha256sum $name | trunc 6) }}{{ end }}
{{- $name }}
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
{{- range .Values.models }}{{ $gpus = or $gpus (.prefill).gpus (.decode).gpus (.auto).gpus }}{{ end }}
{{- $image := .Values.image }}
{{- $tag := $image.tag }}
{{- if not (or $tag $image.digest) }}{{ $tag = print .Chart.AppVersion (ternary "" "-cuda" (empty $gpus)) }}{{ end }}
{{- $reference := $image.repository }}
{{- with $tag }}{{ $reference = print $reference ":" . }}{{ end }}
{{- with $image.digest }}{{ $reference = print $reference "@" . }}{{ end -}}
image: {{ quote $reference }}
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
