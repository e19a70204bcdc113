{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gisagent.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "gisagent.labels" (list . .Values.prometheusRule.labels) | nindent 4 }}
{{- $url := printf "runbook_url: %s/" (trimSuffix "/" .Values.prometheusRule.docsUrl) }}
spec: {{- .Files.Get "files/rules.yml" | replace "runbook_url: docs/" $url | trim | nindent 2 }}
{{- end }}
