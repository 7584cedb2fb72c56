image:
  registry: ""  # Where you pushed laggard-agent, laggard-collector and laggard-dashboard.
  tag: ""  # Default: the chart's appVersion.
  pullSecrets: []  # Their names. An engine's pod needs its own.

# A Secret of yours with write-token, read-token and clickhouse, and if you like webhook and webhook-secret.
secretName: laggard
# A Secret with tls.crt, tls.key and ca.crt, for the names of the three Services. Without it, traffic is plain HTTP.
tlsSecretName: ""
# Settings of every collector in TOML, such as `cluster`, `retention` and `flow`.
config: ""

collector:
  replicas: 2
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 2Gi}

evaluator:
  objectives:
    - ttft p99 < 2s for 5m
  histograms: []  # More series for Prometheus: replica, shape, phase.
  storage: 1Gi
  storageClassName: ""
  resources:
    requests: {cpu: "1", memory: 1Gi}
    limits: {memory: 2Gi}

dashboard:
  url: http://127.0.0.1:8501  # As its readers reach it, for links in alerts and in Grafana.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 1Gi}

# For the pods of those three.
nodeSelector: {}
tolerations: []

serviceMonitor:
  enabled: false  # It needs the Prometheus Operator.
  labels: {}  # Those by which your Prometheus selects ServiceMonitors.
  interval: 15s

grafana:
  dashboards: []  # ConfigMaps for Grafana's sidecar: prometheus, clickhouse or both.
  labels: {grafana_dashboard: "1"}

sidecar:
  # The name of an engine's container. The chart then renders only a patch that adds the sidecar to its pod.
  patch: ""
  workload: Deployment/any  # What `kubectl patch` will apply it to.
  # Render nothing, for an engine's chart that only includes the sidecar's templates.
  only: false
  collector: ""  # Its URL. Default: this release's.
  gpus: true  # Read NVML. The pod does not start if NVIDIA's runtime cannot give the sidecar the node's GPUs.
  group: 0  # The socket admits this group, which the engine's user must be in.
  spoolMb: 512
  # Its requests and its limits. With requests below limits, a Guaranteed pod would lose that class and its pinned CPUs.
  resources: {cpu: 500m, memory: 1Gi}
