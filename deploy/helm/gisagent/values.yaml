# No image is published. Build deploy/container/Dockerfile, and push it to your own registry.
image:
  repository: gisagent
  # The chart's appVersion, if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The daemon asks for no nvidia.com/gpu, so it takes none from your pods. It sees the cards through
# NVIDIA's runtime. Leave this empty where that is the default runtime.
runtimeClassName: nvidia

# Where the daemon runs. NVIDIA's GPU Operator sets this label; null runs it on every node.
nodeSelector:
  nvidia.com/gpu.present: "true"
affinity: {}
# The daemon stays on a node that is tainted for a fault, which is when you need it most.
tolerateAllTaints: true
# For the stress Job; and for the daemon, if tolerateAllTaints is false.
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
# Of the daemon. Without one, a full node may have no room for it, or evict it.
priorityClassName: ""
# Of the DaemonSet. If empty: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 10%}}.
updateStrategy: {}
podAnnotations: {}
podLabels: {}
resources:
  requests: {cpu: 20m, memory: 96Mi}
  # CUDA's library, loaded for a moment to learn its order, needs far more than the daemon.
  limits: {memory: 1Gi}

gpuOperator:
  # Leave a node while the Operator upgrades its driver or changes its MIG slices. The daemon keeps
  # the driver open, so it would block both. This does nothing where there is no Operator.
  leaveWhilePaused: true
  # Have the Operator wait until the daemon has left. It needs Operator 26.7 or later: the daemon
  # then runs only on nodes with the label nvidia.com/gpu.deploy.client=true.
  registerAsClient: false
  # Start the daemon only once the runtime gives its pod the driver.
  waitForDriver: false
  # Set this if the Operator has cdi.nriPluginEnabled. It replaces runtimeClassName, and turns on
  # waitForDriver. NVIDIA's plugin must allow this namespace: see docs/deploy.md.
  nri: false

port: 9490
# More flags for `gisagent serve`, such as [--interval=5s, --dcgm-exporter-metrics].
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# Show the names of pods and namespaces to whoever can reach the port. Otherwise they are hashed,
# but for the labels of --dcgm-exporter-metrics, which shows them as dcgm-exporter does.
exposeNames: false
# A Secret whose key web.yml sets TLS or basic auth. It is mounted at /etc/gisagent/web.
webConfigSecret: ""

# As it stands, the pod meets Pod Security's "restricted" level. Each of the next three adds access.

# Say which pod holds each GPU. The daemon then runs as root without capabilities, shares the
# host's PIDs, and mounts two of the kubelet's folders read-only.
podAttribution:
  enabled: false
  kubeletFolder: /var/lib/kubelet/pod-resources
  podLogsFolder: /var/log/pods

# Keep the cards' history and open problems, verdicts and job records in a folder of the node, where
# they outlive the pod. The stress Job reaches the daemon's socket there. An init container, as
# root, gives the folder to the daemon's user.
hostState:
  enabled: false
  folder: /var/lib/gisagent-pod

# For XIDs that only the kernel's log has, MIG slices' readings, and DCGM's profiling fields.
privileged: false

serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # More keys for its endpoint, such as scheme, tlsConfig and basicAuth. Your relabelings run
  # after the chart's. Any other key replaces the chart's.
  endpoint: {}

prometheusRule:
  enabled: false
  # Where you keep gisagent's docs/ folder, for the alerts' runbook_url.
  docsUrl: docs
  labels: {}
  # Changes to single alerts: see docs/alerts.md. For example:
  #   GisagentMappingChanged: {enabled: false}
  #   GisagentIdleAllocation: {threshold: 0.1, for: 4h, severity: warning}
  alerts: {}

# ConfigMaps for Grafana's dashboard sidecar.
dashboards:
  enabled: false
  labels:
    grafana_dashboard: "1"
  annotations: {}

# A Job for each of these nodes. Render them with `helm template`: see docs/deploy.md.
stress:
  nodes: []
  # How many GPUs each node has. The Job waits until that many are free.
  gpus: 0
  resource: nvidia.com/gpu
  # 1 to 4 runs `gisagent diag` at that level, and 0 `gisagent run-stress`.
  diagLevel: 0
  # Of run-stress, or of the load at level 4.
  duration: 5m
  extraArgs: []
  # If empty: the daemon's image. Its tag gets -torch if the run uses torch: from diagLevel 3, or
  # with --dtype, --fp16, --size, --python or --engine torch in extraArgs.
  image: ""
  resources: {}
  ttlSecondsAfterFinished: 86400
