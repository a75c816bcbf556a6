{{- with .Values.cache }}
{{- if .create }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "tandem.metadata" (list $ "cache") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .size }}}
{{- end }}
{{- end }}
