{{- $v := .Values }}
{{- if $v.hub.token }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "tandem.metadata" (list . "hub") | nindent 2 }}
data:
  token: {{ trim $v.hub.token | b64enc }}
{{- end }}

{{- /* What was made at the first install is looked up and kept. */}}
{{- if and $v.auth.enabled (not $v.auth.existingSecret) }}
{{- $old := (lookup "v1" "Secret" .Release.Namespace (include "tandem.keysSecret" .)).data | default dict }}
{{- $client := get $old "client-key" | b64dec | default (randAlphaNum 40) }}
{{- $admin := get $old "admin-key" | b64dec | default (randAlphaNum 40) }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "tandem.metadata" (list . "keys") | nindent 2 }}
data:
  client-key: {{ b64enc $client }}
  admin-key: {{ b64enc $admin }}
  api-keys: {{ prepend $v.auth.apiKeys $client | join "\n" | b64enc }}
  admin-keys: {{ prepend $v.auth.adminKeys $admin | join "\n" | b64enc }}
{{- end }}

{{- if and $v.tls.cluster.enabled (not $v.tls.cluster.existingSecret) (not $v.single.enabled) }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "tandem.clusterSecret" .)).data }}
{{- if not $data }}
{{- $ca := genCA "tandem-ca" 3650 }}
{{- $member := genSignedCert "tandem" (list "127.0.0.1") (list "tandem" (print "*." (include "tandem.etcdDomain" .))) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $member.Cert) "tls.key" (b64enc $member.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "tandem.metadata" (list . "cluster") | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
