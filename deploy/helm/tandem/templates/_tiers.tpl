{{/* The flags of the KV tiers. Takes a pool's values. */}}
{{- define "tandem.tierFlags" -}}
{{- $size := (.kvDisk).size }}
{{- include "tandem.flags" (dict "kv-host" .kvHost "kv-disk" (ternary "" "/kv-disk" (empty $size)) "kv-disk-size" $size) }}
{{- end }}

{{/* The source of the disk tier's volume. Takes the dict of "tandem.workload". */}}
{{- define "tandem.kvDiskVolume" -}}
{{- $disk := .own.kvDisk }}
{{- if $disk.existingClaim }}
persistentVolumeClaim: {claimName: {{ quote $disk.existingClaim }}}
{{- else }}
ephemeral:
  volumeClaimTemplate:
    spec:
      accessModes: [ReadWriteOnce]
      {{- with $disk.storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      {{- /* The filesystem needs room of its own. */}}
      resources: {requests: {storage: {{ div (add (mul (trimSuffix "Gi" $disk.size) 11) 9) 10 }}Gi}}
{{- end }}
{{- end }}

{{/* A node refuses a folder that another holds. Takes the dict of "tandem.workload". */}}
{{- define "tandem.checkKvDisk" -}}
{{- $disk := .own.kvDisk | default dict }}
{{- if and (or $disk.existingClaim $disk.storageClass) (not $disk.size) }}
{{- fail (printf "%s: kvDisk.existingClaim and kvDisk.storageClass would be ignored; they need kvDisk.size" .key) }}
{{- end }}
{{- if and $disk.existingClaim .own.replicas }}
{{- if or (gt (int .own.replicas) 1) .own.surge .own.autoscaling.enabled }}
{{- fail (printf "%s: only one pod can hold kvDisk.existingClaim, so it needs replicas 1, surge false and no autoscaling" .key) }}
{{- end }}
{{- $taken := get .root "kvDiskClaims" | default list }}
{{- if has $disk.existingClaim $taken }}
{{- fail (printf "%s: another pool has kvDisk.existingClaim %s too; give each pool a claim of its own" .key $disk.existingClaim) }}
{{- end }}
{{- $_ := set .root "kvDiskClaims" (append $taken $disk.existingClaim) }}
{{- end }}
{{- end }}
