apiVersion: v1
kind: Service
metadata:
  {{- include "tandem.metadataWith" (list (list .) .Values.service) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector:
    {{- include "tandem.frontSelector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.httpPort }}, targetPort: http}
    - {name: grpc, port: {{ int .Values.service.grpcPort }}, targetPort: grpc}
