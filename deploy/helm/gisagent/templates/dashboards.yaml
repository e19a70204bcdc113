{{- if .Values.dashboards.enabled }}
{{- /* Two, and compact, because kubectl apply keeps a copy in an annotation of at most 256 KiB. */}}
{{- range $suffix, $names := dict "dashboards" "fleet,node,job,stress" "dashboards-usage" "usage" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gisagent.name" $ }}-{{ $suffix }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "gisagent.labels" (list $ $.Values.dashboards.labels) | nindent 4 }}
  {{- with $.Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- range $path, $_ := $.Files.Glob (printf "files/gisagent-{%s}.json" $names) }}
  {{ base $path }}: {{ $.Files.Get $path | mustFromJson | toRawJson | quote }}
  {{- end }}
{{- end }}
{{- end }}
