{{/*
Before it unloads a driver or changes MIG, the GPU Operator sets its nvidia.com/gpu.deploy.* labels
to "paused-for-...", and a DaemonSet's pod leaves a node that no longer matches. A site may have set
any one label to "false", which stays so, and each version of the Operator has other labels. So
several are watched. NotIn also matches a node that has none of them.
*/}}
{{- define "gisagent.notPaused" -}}
{{- range list "client" "operator-validator" "device-plugin" "dcgm" "dcgm-exporter" "dra-validator" }}
- key: nvidia.com/gpu.deploy.{{ . }}
  operator: NotIn
  values:
    - paused-for-driver-upgrade
    - paused-for-mig-change
    - paused-for-mig-change_paused-for-driver-upgrade
{{- end }}
{{- end -}}

{{/* Takes the root context and an affinity, and keeps the pod off nodes that are paused. */}}
{{- define "gisagent.affinity" -}}
{{- $affinity := last . | default dict | deepCopy -}}
{{- /* `helm upgrade --reuse-values` leaves out the values that an earlier chart did not have. */ -}}
{{- if dig "leaveWhilePaused" true ((first .).Values.gpuOperator | default dict) -}}
{{- $ours := include "gisagent.notPaused" . | fromYamlArray -}}
{{- $nodes := $affinity.nodeAffinity | default dict -}}
{{- $terms := ($nodes.requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) -}}
{{- /* A node needs to match only one term, so each gets them. */ -}}
{{- range $terms -}}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $ours) -}}
{{- end -}}
{{- $_ := set $nodes "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) -}}
{{- $_ := set $affinity "nodeAffinity" $nodes -}}
{{- end -}}
{{- toYaml $affinity -}}
{{- end -}}

{{- define "gisagent.nodeSelector" -}}
{{- $selector := .Values.nodeSelector | default dict | deepCopy -}}
{{- /* The Operator waits for pods with this key in their nodeSelector, and reads no affinity. */ -}}
{{- if (.Values.gpuOperator).registerAsClient -}}
{{- $_ := set $selector "nvidia.com/gpu.deploy.client" "true" -}}
{{- end -}}
{{- toJson $selector -}}
{{- end -}}

{{- define "gisagent.updateStrategy" -}}
{{- $given := .Values.updateStrategy | default dict -}}
{{- if eq (toString $given.type) "OnDelete" -}}
type: OnDelete
{{- else -}}
{{- $rolling := $given.rollingUpdate | default (dict "maxUnavailable" "10%") | deepCopy -}}
{{- if not (has (toString ($rolling.maxSurge | default 0)) (list "0" "0%")) -}}
{{- if .Values.hostState.enabled -}}
{{- fail "updateStrategy.rollingUpdate.maxSurge would start a second daemon on the folder of hostState, which refuses to run. Use maxUnavailable." -}}
{{- end -}}
{{- /* Kubernetes would make it 1, and then refuse to have both. */ -}}
{{- $_ := set $rolling "maxUnavailable" ($rolling.maxUnavailable | default 0) -}}
{{- end -}}
{{- toYaml (dict "type" "RollingUpdate" "rollingUpdate" $rolling) -}}
{{- end -}}
{{- end -}}
