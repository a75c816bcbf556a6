{{/* Who a pod runs as. The defaults are here since `helm upgrade --reuse-values` reads no new values.yaml. */}}

{{/* Empty for the namespace's default account. */}}
{{- define "tandem.serviceAccountName" -}}
{{- with .Values.serviceAccount }}
{{- .name | default (ternary "" (include "tandem.name" $) (empty .create)) }}
{{- end }}
{{- end }}

{{/* Takes the root, and the workload's values. */}}
{{- define "tandem.podSecurity" -}}
{{- $root := first . }}
{{- $own := last . }}
{{- $v := $root.Values }}
{{- $restricted := dict "runAsNonRoot" true "fsGroupChangePolicy" "OnRootMismatch" "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $ids := ternary (dict "runAsUser" 65532 "runAsGroup" 65532 "fsGroup" 65532) dict (empty $v.platformAssignsIds) -}}
securityContext: {{ include "tandem.merged" (list $restricted $ids $v.podSecurityContext $own.podSecurityContext) }}
automountServiceAccountToken: {{ ($v.serviceAccount).automountToken | default false }}
{{- with $own.serviceAccountName | default (include "tandem.serviceAccountName" $root) }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- end }}

{{/* Takes the root, and the workload's values. */}}
{{- define "tandem.containerSecurity" -}}
{{- $v := (first .).Values }}
{{- $own := last . }}
{{- $restricted := dict "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) }}
{{- $context := include "tandem.merged" (list $restricted $v.securityContext $own.securityContext) | fromJson }}
{{- if ($own.rdma).enabled }}
{{- $_ := set $context.capabilities "add" (append ($context.capabilities.add | default list) "IPC_LOCK" | uniq) }}
{{- end -}}
securityContext: {{ toJson $context }}
{{- end }}
