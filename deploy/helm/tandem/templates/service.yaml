apiVersion: v1
kind: Service
metadata:
  {{- include "tandem.metadata" (list .) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector:
    {{- include "tandem.selector" . | nindent 4 }}
    app.kubernetes.io/component: {{ ternary "single" "router" .Values.single.enabled }}
  ports:
    - {name: http, port: {{ int .Values.service.httpPort }}, targetPort: http}
    - {name: grpc, port: {{ int .Values.service.grpcPort }}, targetPort: grpc}
