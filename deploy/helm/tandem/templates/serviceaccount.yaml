{{- if (.Values.serviceAccount).create }}
{{- $metadata := include "tandem.metadataWith" (list (list .) .Values.serviceAccount) | fromYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ set $metadata "name" (include "tandem.serviceAccountName" .) | toJson }}
automountServiceAccountToken: {{ .Values.serviceAccount.automountToken | default false }}
{{- end }}
