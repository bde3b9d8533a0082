{{- define "omnistage.monitoringLabels" -}}
{{ merge (dict) .Values.monitoring.labels (include "omnistage.labels" . | fromYaml) | toYaml }}
{{- end }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}-pipelines
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnistage.monitoringLabels" . | nindent 4 }}
spec:
  namespaceSelector:
    {{- if .Values.watchNamespaces }}
    matchNames: {{ toJson .Values.watchNamespaces }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: omnistage.io/pipeline, operator: Exists}
  podMetricsEndpoints:
    # A pod of colocated stages has a port for each: http, http-1, ...
    - relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_port_name], regex: "http(-[0-9]+)?"}
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_label_omnistage_io_pipeline], targetLabel: pipeline}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "omnistage.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnistage.monitoringLabels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "omnistage.selector" . | nindent 6 }}
  podMetricsEndpoints:
    # Its `namespace` label is the pipeline's, not its own.
    - {port: http, honorLabels: true}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnistage.monitoringLabels" . | nindent 4 }}
spec: {{- .Files.Get "files/monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "omnistage.monitoringLabels" . | fromYaml) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  omnistage.json: {{ .Files.Get "files/monitoring/dashboard.json" | quote }}
{{- end }}
