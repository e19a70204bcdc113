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
tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
affinity: {}
priorityClassName: ""
podAnnotations: {}
podLabels: {}
resources:
  requests: {cpu: 20m, memory: 96Mi}
  # CUDA's library, loaded for a moment to learn its order, needs far more than the daemon.
  limits: {memory: 1Gi}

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

# Keep the control socket, verdicts and job records in a folder of the node, where they outlive the
# pod and the stress Job can reach them. An init container, as root, gives it to the daemon's user.
hostState:
  enabled: false
  folder: /var/lib/gisagent-pod

# For XIDs that only the kernel's log has, MIG slices' readings, and DCGM's profiling fields.
privileged: false

serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s
  # More keys for its endpoint, such as scheme, tlsConfig and basicAuth.
  endpoint: {}

prometheusRule:
  enabled: false
  # Where you keep gisagent's docs/ folder, for the alerts' runbook_url.
  docsUrl: docs
  labels: {}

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
  # If empty: the daemon's repository, and its tag with -torch. The daemon's own image works too,
  # without torch's matrix products.
  image: ""
  resources: {}
  ttlSecondsAfterFinished: 86400
