{{- if not (or .Values.single.enabled .Values.etcd.external) }}
{{- $name := print (include "tandem.name" .) "-etcd" }}
{{- $scheme := include "tandem.scheme" . }}
{{- $domain := include "tandem.etcdDomain" . }}
{{- $selector := print (include "tandem.selector" .) "\napp.kubernetes.io/component: etcd" }}
{{- $own := .Values.etcd }}
{{- $paths := ternary (list "/data" "/etc/tandem/cluster") (list "/data") .Values.tls.cluster.enabled }}
{{- include "tandem.checkVolumes" (dict "key" "etcd" "paths" $paths "volumes" $own.extraVolumes "mounts" $own.extraVolumeMounts) }}
{{- include "tandem.checkPod" (dict "root" . "key" "etcd" "own" $own) }}
apiVersion: v1
kind: Service
metadata:
  {{- include "tandem.metadata" (list . "etcd") | nindent 2 }}
spec:
  clusterIP: None
  # Members have to find each other before any is ready.
  publishNotReadyAddresses: true
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: client, port: 2379}
    - {name: peer, port: 2380}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "tandem.metadata" (list . "etcd") | nindent 2 }}
spec:
  replicas: 3
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      {{- include "tandem.podMetadata" (dict "root" . "own" $own "selector" $selector) | nindent 6 }}
    spec:
      {{- include "tandem.podBase" (list . $own) | nindent 6 }}
      {{- include "tandem.spread" $selector | nindent 6 }}
      containers:
        - name: etcd
          image: {{ quote .Values.etcd.image }}
          command: [/usr/local/bin/etcd]
          args:
            - --name=$(POD_NAME)
            - --data-dir=/data/etcd
            - --logger=zap
            - --auto-compaction-retention=1h
            - --listen-client-urls={{ $scheme }}://0.0.0.0:2379
            - --listen-peer-urls={{ $scheme }}://0.0.0.0:2380
            - --listen-metrics-urls=http://0.0.0.0:2381
            - --advertise-client-urls={{ $scheme }}://$(POD_NAME).{{ $domain }}:2379
            - --initial-advertise-peer-urls={{ $scheme }}://$(POD_NAME).{{ $domain }}:2380
            - --initial-cluster-token={{ $domain }}
            - --initial-cluster={{ range until 3 }}{{ if . }},{{ end }}{{ $name }}-{{ . }}={{ $scheme }}://{{ $name }}-{{ . }}.{{ $domain }}:2380{{ end }}
            {{- if .Values.tls.cluster.enabled }}
            {{- range list "" "peer-" }}
            - --{{ . }}client-cert-auth
            - --{{ . }}trusted-ca-file=/etc/tandem/cluster/ca.crt
            - --{{ . }}cert-file=/etc/tandem/cluster/tls.crt
            - --{{ . }}key-file=/etc/tandem/cluster/tls.key
            {{- end }}
            # The certificate decides who is a peer. A pod's address resolves back to its name only later.
            - --experimental-peer-skip-client-san-verification
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          {{- with $own.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: metrics, containerPort: 2381}
          # Only readiness needs a quorum, since a restart would not bring one.
          startupProbe:
            tcpSocket: {port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: "/health?exclude=NOSPACE&serializable=true", port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson .Values.etcd.resources }}
          {{- include "tandem.containerSecurity" (list . $own) | nindent 10 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            {{- if .Values.tls.cluster.enabled }}
            - {name: cluster, mountPath: /etc/tandem/cluster}
            {{- end }}
            {{- include "tandem.items" $own.extraVolumeMounts | nindent 12 }}
      {{- if or .Values.tls.cluster.enabled $own.extraVolumes }}
      volumes:
        {{- if .Values.tls.cluster.enabled }}
        - name: cluster
          secret: {secretName: {{ include "tandem.clusterSecret" . | quote }}, defaultMode: 288}
        {{- end }}
        {{- include "tandem.items" $own.extraVolumes | nindent 8 }}
      {{- end }}
  # No upgrade may change these, so they take no labels or annotations.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.etcd.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.etcd.size }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tandem.metadata" (list . "etcd") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- end }}
