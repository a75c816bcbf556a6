{{- with .Values.cache }}
{{- if .create }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tandem.metadataWith" (list (list $ "cache") (dict "annotations" (dict "helm.sh/resource-policy" "keep"))) | nindent 2 }}
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
