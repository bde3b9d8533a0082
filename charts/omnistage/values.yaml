# Each image is <registry>/<name>:<tag>. The names are operator, gateway and worker-<engine>.
images:
  registry: omnistage
  # Empty: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets. Each must exist in the operator's namespace and in every pipeline's.
  pullSecrets: []

# Serve only these namespaces, with rights in them alone. Empty: the whole cluster.
watchNamespaces: []

crd:
  # Turn off for a second release, or where the CRD is applied by other means.
  install: true

operator:
  logLevel: info
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

# These need the Prometheus Operator's CRDs, or Grafana's dashboard sidecar.
monitoring:
  podMonitor: false
  alerts: false
  dashboard: false
  # Added to those objects, for the selectors of your Prometheus.
  labels: {}
