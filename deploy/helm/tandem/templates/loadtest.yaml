{{- $v := .Values }}
{{- if $v.loadtest.enabled }}
{{- $own := $v.loadtest }}
{{- $selector := print (include "tandem.selector" .) "\napp.kubernetes.io/component: loadtest" }}
{{- $paths := ternary (list "/results") (list "/results" "/etc/tandem/front") (empty $v.tls.front.existingSecret) }}
{{- include "tandem.checkVolumes" (dict "key" "loadtest" "paths" $paths "volumes" $own.extraVolumes "mounts" $own.extraVolumeMounts) }}
{{- include "tandem.checkPod" (dict "root" . "key" "loadtest" "own" $own) }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "tandem.metadata" (list . "loadtest" .Release.Revision) | nindent 2 }}
spec:
  # It tries again while the cluster is starting, but not after a wrong flag or a missed target.
  backoffLimit: 10
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 3]}
  template:
    metadata:
      {{- include "tandem.podMetadata" (dict "root" . "own" $own "selector" $selector) | nindent 6 }}
    spec:
      {{- include "tandem.podBase" (list . $own) | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: loadtest
          {{- include "tandem.image" . | nindent 10 }}
          command: [/usr/local/bin/tandem]
          args:
            - loadtest
            - --router={{ include "tandem.host" . }}:{{ int $v.service.grpcPort }}
            {{- if $v.tls.front.existingSecret }}
            - --tls-ca=/etc/tandem/front/ca.crt
            {{- end }}
            {{- if not (regexMatch "(^| )--model[ =]" (join " " $v.loadtest.args)) }}
            {{- $name := "" }}
            {{- range $v.models }}{{ $name = $name | default (first (.servedNames | default list)) | default .model }}{{ end }}
            {{- include "tandem.flags" (dict "model" $name) | nindent 12 }}
            {{- end }}
            {{- range $v.loadtest.args }}
            - {{ include "tandem.literal" . }}
            {{- end }}
          {{- if $v.auth.enabled }}
          env:
            - name: TANDEM_API_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "tandem.keysSecret" . | quote }}, key: client-key}
          {{- end }}
          {{- with $own.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          workingDir: /results
          resources: {{ toJson $v.loadtest.resources }}
          {{- include "tandem.containerSecurity" (list . $own) | nindent 10 }}
          volumeMounts:
            - {name: results, mountPath: /results}
            {{- if $v.tls.front.existingSecret }}
            - {name: front, mountPath: /etc/tandem/front}
            {{- end }}
            {{- include "tandem.items" $own.extraVolumeMounts | nindent 12 }}
      volumes:
        - name: results
          {{- if $v.loadtest.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote $v.loadtest.existingClaim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        {{- with $v.tls.front.existingSecret }}
        - name: front
          secret: {secretName: {{ quote . }}, items: [{key: ca.crt, path: ca.crt}]}
        {{- end }}
        {{- include "tandem.items" $own.extraVolumes | nindent 8 }}
{{- end }}
