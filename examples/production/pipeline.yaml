# Qwen3-Omni on up to eight 80 GB GPUs. The sizes are estimates: measure yours with `omnistage bench`.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: omni
  labels: {team: speech}
spec:
  servedModelNames: [qwen3-omni, Qwen/Qwen3-Omni-30B-A3B-Instruct]
  modelCache: {claimName: models}
  hubTokenSecretRef: {name: hub, key: token}
  networkPolicy:
    enabled: true
    extraIngress:
      - from:
          - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
        ports: [{port: 8000}]
  gateway:
    apiKeysSecretRef: {name: api-keys}
    playground: false
    autoscaling: {minReplicas: 2, maxReplicas: 6}
    disruptionBudget: {minAvailable: 1}
    resources:
      requests: {cpu: 1, memory: 2Gi}
      limits: {memory: 2Gi}
  # The two conductors get these too. A stage's own settings win.
  stageDefaults:
    disruptionBudget: {minAvailable: 1}
    resources:
      requests: {cpu: 2, memory: 8Gi}
  stages:
    - name: thinker
      output: text
      gpu: {count: 1}
      autoscaling: {minReplicas: 2, maxReplicas: 3}
      resources:
        requests: {cpu: 8, memory: 96Gi}
      vllmOmni:
        model: &model Qwen/Qwen3-Omni-30B-A3B-Instruct
        stage: thinker
        args: {max-num-seqs: 64, max-model-len: 32768, gpu-memory-utilization: 0.9}
    - name: talker
      inputs: [thinker]
      gpu: {count: 1}
      autoscaling: {minReplicas: 2, maxReplicas: 3}
      resources:
        requests: {cpu: 4, memory: 32Gi}
      vllmOmni:
        model: *model
        stage: talker
        args: {max-num-seqs: 64, gpu-memory-utilization: 0.9}
    - name: code2wav
      inputs: [talker]
      output: audio
      gpu: {count: 1}
      replicas: 2
      resources:
        requests: {cpu: 4, memory: 16Gi}
      vllmOmni:
        model: *model
        stage: code2wav
        args: {max-num-seqs: 64, gpu-memory-utilization: 0.9}
