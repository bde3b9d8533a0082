apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "omnistage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnistage.labels" . | nindent 4 }}
{{- /* One Role for each watched namespace, or one ClusterRole, here written as the namespace "". */}}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
{{- $kind := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ include "omnistage.roleName" $ | quote }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "omnistage.labels" $ | nindent 4 }}
rules:
  - apiGroups: [omnistage.io]
    resources: [omnipipelines]
    verbs: [get, list, watch]
  - apiGroups: [omnistage.io]
    resources: [omnipipelines/status]
    verbs: [patch]
  # Some clusters ask for this before an owner reference may block its owner's deletion.
  - apiGroups: [omnistage.io]
    resources: [omnipipelines/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [configmaps, serviceaccounts, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [keda.sh]
    resources: [scaledobjects]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [gateway.networking.k8s.io]
    resources: [httproutes]
    verbs: [get, list, create, patch, delete]
  # It makes each pipeline's Secret, and can read none.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # For the status, and to know which ConfigMaps and stages are still in use.
  - apiGroups: [apps]
    resources: [replicasets]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # A stage with `nodes`: each of its Deployment's pods gets followers.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch, delete]
  # Default requests give way to a LimitRange, and a full quota is waited for.
  - apiGroups: [""]
    resources: [limitranges]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # Held only to be granted to gateways: without `escalate` and `bind`, one can grant only what one has.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ include "omnistage.roleName" $ | quote }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
  labels: {{- include "omnistage.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "omnistage.roleName" $ | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "omnistage.name" $ | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
