{{- $ingress := .Values.ingress | default dict }}
{{- if $ingress.enabled }}
{{- /* ingress-nginx would end a response after a silent minute, and refuse a body above 1 MiB. A router takes 16 MiB. */}}
{{- $nginx := dict "proxy-read-timeout" "3600" "proxy-body-size" "16m" "proxy-buffering" "off" }}
{{- if .Values.tls.front.existingSecret }}{{ $_ := set $nginx "backend-protocol" "HTTPS" }}{{ end }}
{{- $defaults := dict }}
{{- range $key, $value := $nginx }}{{ $_ := set $defaults (print "nginx.ingress.kubernetes.io/" $key) $value }}{{ end }}
{{- $annotations := include "tandem.merged" (list $defaults .Values.commonAnnotations $ingress.annotations) | fromJson }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "tandem.metadataWith" (list (list .) (dict "labels" $ingress.labels "annotations" $annotations)) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: {{ toJson $ingress.hosts }}, secretName: {{ quote . }}}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - host: {{ quote . }}
      http:
        paths:
          {{- range include "tandem.publishedPaths" $ingress | fromJsonArray }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "tandem.name" $ }}, port: {name: http}}
          {{- end }}
    {{- end }}
{{- end }}
