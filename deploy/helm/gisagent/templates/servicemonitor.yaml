{{- define "gisagent.endpoint" -}}
port: metrics
interval: {{ .Values.serviceMonitor.interval | quote }}
honorLabels: true
relabelings:
  # A node keeps its series when its pod is replaced.
  - action: replace
    sourceLabels: [__meta_kubernetes_pod_node_name]
    targetLabel: instance
  # These three name whoever holds a GPU, and never the daemon's own pod.
  - action: labeldrop
    regex: namespace|pod|container
{{- end -}}

{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gisagent.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gisagent.labels" (list . .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "gisagent.selector" . | nindent 6 }}
  {{- $endpoint := include "gisagent.endpoint" . | fromYaml }}
  {{- range $key, $value := .Values.serviceMonitor.endpoint }}
  {{- if eq $key "relabelings" }}
  {{- $value = concat $endpoint.relabelings ($value | default list) }}
  {{- end }}
  {{- $_ := set $endpoint $key $value }}
  {{- end }}
  endpoints: {{- list $endpoint | toYaml | nindent 4 }}
{{- end }}
