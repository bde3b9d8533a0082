groups:
  - name: omnistage
    rules:
      - alert: OmnistageOperatorDown
        expr: absent(omnistage_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No omnistage operator is leading."
          description: "Pipelines serve on, but nothing scales, wakes or rolls, and their status is stale."
      - alert: OmnistageGatewaysDown
        expr: max by (namespace, pipeline) (omnistage_gateways_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No gateway of {{ $labels.pipeline }} is ready, so no request reaches it."
          description: "`omnistage status` says why its pods are not ready."
      - alert: OmnistageDegraded
        expr: max by (namespace, pipeline) (omnistage_pipeline_condition{type="Degraded"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }} is degraded."
          description: "`omnistage status` has the cause, and what to do."
      - alert: OmnistageErrors
        expr: >-
          sum by (namespace, pipeline) (rate(omnistage_requests_total{status=~"5.."}[5m]))
          / sum by (namespace, pipeline) (rate(omnistage_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.pipeline }} fail."
          description: "omnistage_stage_errors_total names the stage, and `omnistage status` its problems."
      - alert: OmnistageStageDown
        expr: >-
          max by (namespace, pipeline, stage) (omnistage_stage_replicas) == 0
          and sum by (namespace, pipeline, stage) (omnistage_stage_waiting) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait for {{ $labels.pipeline }}/{{ $labels.stage }}, which has no replica."
          description: "`omnistage status` says why its pods are not ready."
      - alert: OmnistageOverloaded
        expr: sum by (namespace, pipeline, stage) (rate(omnistage_stage_errors_total{status="429"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.pipeline }}/{{ $labels.stage }} is turning requests away."
          description: "Raise its replicas or maxReplicas."
      - alert: OmnistageReplicasDying
        expr: sum by (namespace, pipeline, stage) (increase(omnistage_failovers_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep being moved off lost replicas of {{ $labels.pipeline }}/{{ $labels.stage }}."
          description: "Look for restarts, evictions and out-of-memory kills among its pods."
      - alert: OmnistageSpeechStutters
        expr: >-
          60 * sum by (namespace, pipeline, stage) (rate(omnistage_playback_underruns_total[5m]))
          / sum by (namespace, pipeline, stage) (rate(omnistage_audio_seconds_total[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Speech from {{ $labels.pipeline }}/{{ $labels.stage }} has {{ $value | printf "%.1f" }} gaps a minute.'
          description: "If its real-time factor is near 1 it is too slow itself; if not, the stage before it is."
