{{/* Labels and annotations. The chart's own win over an object's, and those over the common ones. */}}

{{- define "tandem.selector" -}}
app.kubernetes.io/name: tandem
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root, and the components to select. */}}
{{- define "tandem.components" -}}
matchLabels:
  {{- include "tandem.selector" (first .) | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: {{ toJson (rest .) }}}
{{- end }}

{{/* The labels of the pods that serve the APIs. */}}
{{- define "tandem.frontSelector" -}}
{{ include "tandem.selector" . }}
app.kubernetes.io/component: {{ ternary "single" "router" .Values.single.enabled }}
{{- end }}

{{/* As JSON: a list of maps as one, in which later ones win. A map may be missing. */}}
{{- define "tandem.merged" -}}
{{- $merged := dict }}
{{- range . }}{{ $_ := mergeOverwrite $merged (deepCopy (. | default dict)) }}{{ end }}
{{- toJson $merged }}
{{- end }}

{{/* Takes the root, and what follows the release in the name. */}}
{{- define "tandem.metadata" -}}
{{ include "tandem.metadataWith" (list . dict) }}
{{- end }}

{{/* Takes the list that "tandem.metadata" takes, and a dict with this object's own labels and annotations. */}}
{{- define "tandem.metadataWith" -}}
{{- $id := first . }}
{{- $own := last . }}
{{- $root := first $id }}
{{- $version := dict "app.kubernetes.io/version" $root.Chart.AppVersion }}
{{- $fixed := set (include "tandem.selector" $root | fromYaml) "app.kubernetes.io/managed-by" $root.Release.Service -}}
name: {{ prepend (rest $id) (include "tandem.name" $root) | join "-" }}
namespace: {{ $root.Release.Namespace | quote }}
labels: {{ include "tandem.merged" (list $version $root.Values.commonLabels $own.labels $fixed) }}
{{- with include "tandem.merged" (list $root.Values.commonAnnotations $own.annotations) | fromJson }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes a dict of root, own (the workload's values), selector, and any annotations that the chart needs. */}}
{{- define "tandem.podMetadata" -}}
{{- $v := .root.Values -}}
labels: {{ include "tandem.merged" (list $v.commonLabels $v.podLabels .own.podLabels (fromYaml .selector)) }}
{{- with include "tandem.merged" (list $v.podAnnotations .own.podAnnotations .annotations) | fromJson }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}
