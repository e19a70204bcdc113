# The values of the first release of the chart. Never change this file.
image:
  repository: gisagent
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
runtimeClassName: nvidia
nodeSelector:
  nvidia.com/gpu.present: "true"
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}
resources:
  requests: {cpu: 20m, memory: 96Mi}
  limits: {memory: 1Gi}
port: 9490
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
exposeNames: false
webConfigSecret: ""
podAttribution:
  enabled: false
  kubeletFolder: /var/lib/kubelet/pod-resources
  podLogsFolder: /var/log/pods
hostState:
  enabled: false
  folder: /var/lib/gisagent-pod
privileged: false
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  endpoint: {}
prometheusRule:
  enabled: false
  labels: {}
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}
stress:
  nodes: []
  gpus: 0
  resource: nvidia.com/gpu
  duration: 5m
  extraArgs: []
  image: ""
  resources: {}
  ttlSecondsAfterFinished: 86400
