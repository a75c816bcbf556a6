{{- $pool := .Values.inferencePool | default dict }}
{{- if and $pool.enabled (not $pool.existingPool) }}
{{- $picker := $pool.endpointPicker | default dict }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "tandem.metadataWith" (list (list .) $pool) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "tandem.frontSelector" . | nindent 6 }}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: {{ quote $picker.service }}
    port: {number: {{ int ($picker.port | default 9002) }}}
    failureMode: {{ $picker.failureMode | default "FailOpen" }}
{{- end }}
