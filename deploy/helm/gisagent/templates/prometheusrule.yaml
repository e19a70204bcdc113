{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gisagent.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gisagent.labels" (list . .Values.prometheusRule.labels) | nindent 4 }}
spec: {{- include "gisagent.rules" . | nindent 2 }}
{{- end }}
