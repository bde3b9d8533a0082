{{- define "omnistage.name" -}}
{{ .Release.Name }}-operator
{{- end }}

{{/* Holds the namespace too, since a ClusterRole has none to tell two releases apart. */}}
{{- define "omnistage.roleName" -}}
omnistage:{{ .Release.Namespace }}:{{ .Release.Name }}
{{- end }}

{{- define "omnistage.tag" -}}
{{ .Values.images.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "omnistage.selector" -}}
app.kubernetes.io/name: omnistage-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "omnistage.labels" -}}
{{ include "omnistage.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end }}

{{- define "omnistage.metricsRoleName" -}}
{{ include "omnistage.roleName" . }}:metrics-api
{{- end }}

{{- define "omnistage.servesMetricsApi" -}}
{{ if has .Values.autoscaling.provider (list "auto" "builtin") }}true{{ end }}
{{- end }}
