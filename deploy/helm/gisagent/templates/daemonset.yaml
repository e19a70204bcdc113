{{- $pods := .Values.podAttribution }}
{{- /* Only root may enter the kubelet's folder. */}}
{{- $uid := ternary 0 65532 (or $pods.enabled .Values.privileged) }}
{{- $operator := .Values.gpuOperator | default dict }}
{{- $waits := or $operator.waitForDriver $operator.nri }}
{{- $annotations := dict }}
{{- if $operator.nri }}
{{- range list "wait-for-driver" "gisagent" }}
{{- $_ := set $annotations (printf "nvidia.cdi.k8s.io/container.%s" .) "management.nvidia.com/gpu=all" }}
{{- end }}
{{- end }}
{{- range $key, $value := .Values.podAnnotations }}
{{- $_ := set $annotations $key $value }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "gisagent.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gisagent.labels" (list . dict) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gisagent.selector" . | nindent 6 }}
  updateStrategy: {{- include "gisagent.updateStrategy" . | nindent 4 }}
  template:
    metadata:
      labels: {{- include "gisagent.labels" (list . .Values.podLabels) | nindent 8 }}
      {{- with $annotations }}
      annotations:
        {{- range $key, $value := . }}
        {{ $key | quote }}: {{ $value | quote }}
        {{- end }}
      {{- end }}
    spec:
      {{- include "gisagent.pod" . | nindent 6 }}
      {{- if $pods.enabled }}
      hostPID: true
      {{- end }}
      {{- with include "gisagent.nodeSelector" . | fromJson }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with include "gisagent.affinity" (list . .Values.affinity) | fromYaml }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- if ne (toString .Values.tolerateAllTaints) "false" }}
      tolerations:
        - {operator: Exists}
      {{- else if .Values.tolerations }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      {{- end }}
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ . | quote }}
      {{- end }}
      {{- if or $waits .Values.hostState.enabled }}
      initContainers:
      {{- end }}
      {{- if $waits }}
        # A container gets the driver when it is made, or never. So this one fails and is made again.
        - name: wait-for-driver
          image: {{ include "gisagent.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - python3
            - -c
            - |
              import ctypes, sys
              try:
                  ctypes.CDLL("libnvidia-ml.so.1")
              except OSError as error:
                  sys.exit(f"no NVIDIA driver yet: {error}. If this lasts, check the GPU Operator's pods.")
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext: {{- include "gisagent.daemonSecurity" (list . $uid) | nindent 12 }}
      {{- end }}
      {{- if .Values.hostState.enabled }}
        - name: own-state
          image: {{ include "gisagent.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [chown, --recursive, --no-dereference, "{{ $uid }}:65532", /var/lib/gisagent]
          {{- /* A ResourceQuota refuses a pod of which any container has none. */}}
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext:
            {{- include "gisagent.unprivileged" 0 | nindent 12 }}
            capabilities: {drop: [ALL], add: [CHOWN, DAC_OVERRIDE]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gisagent}
      {{- end }}
      containers:
        - name: gisagent
          image: {{ include "gisagent.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            - --listen=:{{ .Values.port }}
            {{- if .Values.exposeNames }}
            - --expose-names
            {{- end }}
            {{- if .Values.webConfigSecret }}
            - --web-config-file=/etc/gisagent/web/web.yml
            {{- end }}
            {{- if $pods.enabled }}
            - --kubernetes
            {{- end }}
            {{- if .Values.hostState.enabled }}
            - --publish-group=65532
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            {{- include "gisagent.nodeName" . | nindent 12 }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            {{- if .Values.privileged }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          {{- /* A probe can neither log in nor show a certificate. */}}
          {{- range $probe, $path := dict "livenessProbe" "/health" "readinessProbe" "/ready" }}
          {{ $probe }}:
            {{- if $.Values.webConfigSecret }}
            tcpSocket: {port: metrics}
            {{- else }}
            httpGet: {path: {{ $path }}, port: metrics}
            {{- end }}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          {{- end }}
          {{- with .Values.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          securityContext: {{- include "gisagent.daemonSecurity" (list . $uid) | nindent 12 }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/gisagent}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.webConfigSecret }}
            - {name: web, mountPath: /etc/gisagent/web, readOnly: true}
            {{- end }}
            {{- if $pods.enabled }}
            # The folder, not the socket, which a restart of the kubelet replaces.
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            # Its folders' names join a pod's UID to its name. No log is opened.
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: state
          {{- if .Values.hostState.enabled }}
          hostPath: {path: {{ .Values.hostState.folder | quote }}, type: DirectoryOrCreate}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- with .Values.webConfigSecret }}
        - name: web
          secret: {secretName: {{ . | quote }}}
        {{- end }}
        {{- if $pods.enabled }}
        - name: pod-resources
          hostPath: {path: {{ $pods.kubeletFolder | quote }}, type: Directory}
        - name: pod-logs
          hostPath: {path: {{ $pods.podLogsFolder | quote }}, type: Directory}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
