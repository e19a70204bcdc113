{{- $stress := .Values.stress }}
{{- $options := $stress.extraArgs | default list | toStrings | join " " | lower }}
{{- $torch := or (ge (int $stress.diagLevel) 3) (regexMatch `(^| )--(dtype|fp16|size|python|engine[= ]+torch)([= ]|$)` $options) }}
{{- $image := $stress.image | default (print (include "gisagent.image" .) (ternary "-torch" "" $torch)) }}
{{- range $node := $stress.nodes | toStrings | uniq }}
{{- if $.Release.IsUpgrade }}
{{- fail "stress.nodes would stress those nodes at every upgrade. Unset it, and render the Jobs with helm template." }}
{{- end }}
{{- if lt (int $stress.gpus) 1 }}
{{- fail "stress.gpus is not set. Set it to the number of GPUs in each node." }}
{{- end }}
{{- if not $.Values.hostState.enabled }}
{{- fail "The stress Job reaches its node's daemon through a folder of the node. Install with hostState.enabled=true, and set it here too." }}
{{- end }}
{{- $labels := include "gisagent.labels" (list $ (dict "app.kubernetes.io/component" "stress")) }}
{{- $short := $node | lower | splitList "." | first | trunc 38 | trimSuffix "-" }}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: gisagent-stress-{{ $short }}-{{ randAlphaNum 6 | lower }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  # A GPU that fails is the answer, and no reason to try again.
  backoffLimit: 0
  ttlSecondsAfterFinished: {{ int $stress.ttlSecondsAfterFinished }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "gisagent.pod" $ | nindent 6 }}
      restartPolicy: Never
      # Through the scheduler, not by nodeName, so that it waits for other pods' GPUs.
      {{- $named := dict "matchFields" (list (dict "key" "metadata.name" "operator" "In" "values" (list $node))) }}
      {{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" (list $named)) }}
      affinity: {{- include "gisagent.affinity" (list $ (dict "nodeAffinity" $required)) | nindent 8 }}
      tolerations:
        # A suspect node is usually cordoned.
        - {key: node.kubernetes.io/unschedulable, operator: Exists, effect: NoSchedule}
        {{- with $.Values.tolerations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      containers:
        - name: stress
          image: {{ $image | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          args:
            {{- if $stress.diagLevel }}
            - diag
            - {{ printf "--level=%v" $stress.diagLevel | quote }}
            {{- else }}
            - run-stress
            {{- end }}
            {{- if has (int $stress.diagLevel) (list 0 4) }}
            - {{ printf "--duration=%v" $stress.duration | quote }}
            {{- end }}
            {{- range $stress.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            {{- include "gisagent.nodeName" $ | nindent 12 }}
            - {name: GISAGENT_SOCKET, value: /daemon/control.sock}
          {{- $gpus := dict "limits" (dict $stress.resource (int $stress.gpus)) }}
          resources: {{- merge $gpus ($stress.resources | default dict) | toYaml | nindent 12 }}
          securityContext:
            {{- include "gisagent.unprivileged" 65532 | nindent 12 }}
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: daemon, mountPath: /daemon, readOnly: true}
            - {name: state, mountPath: /var/lib/gisagent}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: daemon
          hostPath: {path: {{ $.Values.hostState.folder | quote }}, type: Directory}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
{{- end }}
