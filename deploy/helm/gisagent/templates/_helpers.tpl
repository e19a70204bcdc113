{{- define "gisagent.name" -}}
{{- $name := ternary .Release.Name (printf "%s-gisagent" .Release.Name) (contains "gisagent" .Release.Name) -}}
{{- $name | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "gisagent.selector" -}}
app.kubernetes.io/name: gisagent
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: daemon
{{- end -}}

{{/* Takes the root context, and more labels. */}}
{{- define "gisagent.labels" -}}
{{- $root := first . -}}
{{- $ours := include "gisagent.selector" $root | fromYaml -}}
{{- $_ := set $ours "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ := set $ours "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- range $key, $value := last . -}}
{{- $_ := set $ours $key (toString $value) -}}
{{- end -}}
{{- toYaml $ours -}}
{{- end -}}

{{- define "gisagent.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{/* What the daemon's pod and the stress Job's have in common. */}}
{{- define "gisagent.pod" -}}
automountServiceAccountToken: false
# A Service's variables would start with GISAGENT_, as our settings do.
enableServiceLinks: false
{{- if and .Values.runtimeClassName (not (.Values.gpuOperator).nri) }}
runtimeClassName: {{ .Values.runtimeClassName | quote }}
{{- end }}
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{/* Takes a uid. */}}
{{- define "gisagent.unprivileged" -}}
runAsUser: {{ . }}
runAsGroup: 65532
runAsNonRoot: {{ ne . 0 }}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{/* Takes the root context and a uid. */}}
{{- define "gisagent.daemonSecurity" -}}
{{- if (first .).Values.privileged -}}
privileged: true
runAsUser: 0
readOnlyRootFilesystem: true
{{- else -}}
{{ include "gisagent.unprivileged" (last .) }}
capabilities: {drop: [ALL]}
{{- end -}}
{{- end -}}

{{- define "gisagent.nodeName" -}}
- name: NODE_NAME
  valueFrom:
    fieldRef: {fieldPath: spec.nodeName}
{{- end -}}
