apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "omnistage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "omnistage.labels" . | nindent 4 }}
spec:
  # There is no leader election, so never two at once. Pipelines serve while the operator is away.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- include "omnistage.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "omnistage.labels" . | nindent 8 }}
      {{- with .Values.operator.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ include "omnistage.name" . | quote }}
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.images.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      {{- range $field, $value := pick .Values.operator "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- if $value }}
      {{ $field }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        - name: operator
          image: "{{ trimSuffix "/" .Values.images.registry }}/operator:{{ include "omnistage.tag" . }}{{ with .Values.images.digests.operator }}@{{ . }}{{ end }}"
          imagePullPolicy: {{ .Values.images.pullPolicy }}
          command:
            - omnistage
            - operator
            - --health-port=8000
            - "--registry={{ .Values.images.registry }}"
            - "--tag={{ include "omnistage.tag" . }}"
            - --pull-policy={{ .Values.images.pullPolicy }}
            {{- range .Values.images.pullSecrets }}
            - --pull-secret={{ . }}
            {{- end }}
            {{- range $image, $digest := omit .Values.images.digests "operator" }}
            - "--digest={{ $image }}={{ $digest }}"
            {{- end }}
            - "--operator-namespace={{ .Release.Namespace }}"
            - "--operator-service={{ include "omnistage.name" . }}"
            - --provider={{ .Values.autoscaling.provider }}
            {{- if include "omnistage.servesMetricsApi" . }}
            - --metrics-api
            - "8443"
            - {{ include "omnistage.metricsRoleName" . | quote }}
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - {name: OMNISTAGE_LOG_LEVEL, value: {{ .Values.operator.logLevel | quote }}}
            # kopf asks for a user name, and the image may have none for this user ID.
            - {name: USER, value: omnistage}
          ports:
            - {name: http, containerPort: 8000}
            - {name: metrics-api, containerPort: 8443}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
          {{- with .Values.operator.resources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
