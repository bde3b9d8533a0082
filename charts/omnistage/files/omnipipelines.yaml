# Written by scripts/generate.py from runtime/omnistage/spec. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: omnipipelines.omnistage.io
spec:
  group: omnistage.io
  scope: Namespaced
  names:
    kind: OmniPipeline
    plural: omnipipelines
    singular: omnipipeline
    shortNames:
    - omni
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Stages
      type: string
      jsonPath: .status.readyStages
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].status
    - name: URL
      type: string
      jsonPath: .status.url
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: An omni model, served as a graph of stages.
        required:
        - spec
        properties:
          spec:
            description: A graph of stages behind one gateway.
            required:
            - stages
            type: object
            properties:
              stages:
                description: The stages, in any order. Their `inputs` must form no cycle.
                maxItems: 32
                minItems: 1
                type: array
                items:
                  description: A step of the graph, run by pods of its own.
                  required:
                  - name
                  type: object
                  properties:
                    resources:
                      description: The container's CPU and memory.
                      type: object
                      properties:
                        requests:
                          description: What the scheduler sets aside.
                          type: object
                          additionalProperties:
                            x-kubernetes-preserve-unknown-fields: true
                        limits:
                          description: The most that the container may use.
                          type: object
                          additionalProperties:
                            x-kubernetes-preserve-unknown-fields: true
                    podTemplate:
                      description: Merged last into the pod template, lists by name. The container is `worker`,
                        or `gateway`.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    disruptionBudget:
                      description: 'Default: one pod at a time, and all if its replacement cannot run.'
                      type: object
                      properties:
                        minAvailable:
                          description: 'Pods that must stay: a number, or a percentage.'
                          x-kubernetes-preserve-unknown-fields: true
                        maxUnavailable:
                          description: Pods that may be away.
                          x-kubernetes-preserve-unknown-fields: true
                    drainSeconds:
                      description: 'How long a leaving pod may go on to finish its requests. Unset: `gateway.requestTimeoutSeconds`.'
                      maximum: 86400
                      minimum: 0
                      type: integer
                    replicas:
                      description: How many pods run the stage.
                      maximum: 10000
                      minimum: 0
                      type: integer
                    autoscaling:
                      description: Follow the stage's queue depth, in place of `replicas`.
                      required:
                      - maxReplicas
                      type: object
                      properties:
                        minReplicas:
                          description: The fewest pods. With 0, an idle stage stops, and a request wakes it. A gateway
                            needs at least 1.
                          maximum: 10000
                          minimum: 0
                          type: integer
                        maxReplicas:
                          description: The most pods.
                          maximum: 10000
                          minimum: 1
                          type: integer
                        targetQueueDepth:
                          description: 'Requests waiting or computing, for each pod. Default: 70% of `maxConcurrency`;
                            100 for a gateway.'
                          maximum: 1000000
                          minimum: 0.001
                          type: number
                        idleSeconds:
                          description: How long no request must have needed the stage before it stops or sleeps.
                          maximum: 604800
                          minimum: 1
                          type: integer
                        idleAction:
                          description: '`stop` needs `minReplicas: 0`. With `sleep` a pod stays, frees its GPU''s
                            memory and wakes quickly.'
                          enum:
                          - stop
                          - sleep
                          type: string
                        behavior:
                          description: How fast the count moves.
                          type: object
                          properties:
                            scaleUp:
                              description: 'Default: at once, by at most 4 pods or 100% a minute.'
                              type: object
                              properties:
                                stabilizationWindowSeconds:
                                  description: How long the need for a change must last.
                                  maximum: 3600
                                  minimum: 0
                                  type: integer
                                selectPolicy:
                                  description: Which of the policies counts.
                                  enum:
                                  - Max
                                  - Min
                                  - Disabled
                                  type: string
                                policies:
                                  description: Limits on the pace.
                                  maxItems: 16
                                  minItems: 1
                                  type: array
                                  items:
                                    description: How far the count may move in one period.
                                    required:
                                    - type
                                    - value
                                    - periodSeconds
                                    type: object
                                    properties:
                                      type:
                                        description: What `value` counts.
                                        enum:
                                        - Pods
                                        - Percent
                                        type: string
                                      value:
                                        description: The largest change.
                                        maximum: 1000000
                                        minimum: 1
                                        type: integer
                                      periodSeconds:
                                        description: The period.
                                        maximum: 1800
                                        minimum: 1
                                        type: integer
                                tolerance:
                                  description: The share by which the depth may miss its target. It needs the cluster's
                                    HPAConfigurableTolerance.
                                  x-kubernetes-preserve-unknown-fields: true
                            scaleDown:
                              description: 'Default: after 10 minutes, by at most 1 pod or 25% a minute.'
                              type: object
                              properties:
                                stabilizationWindowSeconds:
                                  description: How long the need for a change must last.
                                  maximum: 3600
                                  minimum: 0
                                  type: integer
                                selectPolicy:
                                  description: Which of the policies counts.
                                  enum:
                                  - Max
                                  - Min
                                  - Disabled
                                  type: string
                                policies:
                                  description: Limits on the pace.
                                  maxItems: 16
                                  minItems: 1
                                  type: array
                                  items:
                                    description: How far the count may move in one period.
                                    required:
                                    - type
                                    - value
                                    - periodSeconds
                                    type: object
                                    properties:
                                      type:
                                        description: What `value` counts.
                                        enum:
                                        - Pods
                                        - Percent
                                        type: string
                                      value:
                                        description: The largest change.
                                        maximum: 1000000
                                        minimum: 1
                                        type: integer
                                      periodSeconds:
                                        description: The period.
                                        maximum: 1800
                                        minimum: 1
                                        type: integer
                                tolerance:
                                  description: The share by which the depth may miss its target. It needs the cluster's
                                    HPAConfigurableTolerance.
                                  x-kubernetes-preserve-unknown-fields: true
                        triggers:
                          description: More KEDA triggers. They need the chart's `autoscaling.provider` to be KEDA.
                          maxItems: 32
                          type: array
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                      x-kubernetes-validations:
                      - rule: '!has(self.minReplicas) || self.minReplicas <= self.maxReplicas'
                        message: maxReplicas is below minReplicas
                    rollout:
                      description: How the stage's pods are replaced.
                      type: object
                      properties:
                        maxSurge:
                          description: 'Extra pods during a rollout: a number, or a percentage of the replicas.'
                          x-kubernetes-preserve-unknown-fields: true
                        maxUnavailable:
                          description: 'Pods that may be missing when there is no room to surge. Default: one, but
                            never the last.'
                          x-kubernetes-preserve-unknown-fields: true
                        waitSeconds:
                          description: How long a new pod waits for a node or a quota before an old one makes room
                            for it.
                          maximum: 86400
                          minimum: 0
                          type: integer
                    maxConcurrency:
                      description: Requests that one replica works on at once. Each engine has a default.
                      maximum: 65536
                      minimum: 1
                      type: integer
                    stuckSeconds:
                      description: A replica that has work to compute and shows no progress for this long fails
                        its liveness probe.
                      maximum: 86400
                      minimum: 1
                      type: integer
                    gpu:
                      description: Run on GPU nodes. Unset, the stage runs on the CPU.
                      type: object
                      properties:
                        count:
                          description: GPUs for each pod.
                          maximum: 64
                          minimum: 1
                          type: integer
                        resource:
                          description: The resource that the device plugin offers, such as `nvidia.com/mig-1g.10gb`
                            or `amd.com/gpu`.
                          maxLength: 253
                          pattern: ^[a-z0-9.-]+/[\w.-]+$
                          type: string
                        nodeSelector:
                          description: Labels that the node must have, such as the GPU's product name.
                          type: object
                          additionalProperties:
                            type: string
                    image:
                      description: The container image. Unset, the operator picks one for the engine.
                      maxLength: 1024
                      pattern: ^\S+$
                      type: string
                    env:
                      description: The container's environment variables.
                      maxItems: 256
                      type: array
                      items:
                        description: An environment variable, as in a Pod.
                        required:
                        - name
                        type: object
                        properties:
                          name:
                            description: The variable's name.
                            maxLength: 253
                            pattern: ^[ -<>-~]+$
                            type: string
                          value:
                            description: Its value.
                            type: string
                          valueFrom:
                            description: Where its value comes from, such as a `secretKeyRef`.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                    name:
                      description: The stage's name, unique in the pipeline. `request` and `gateway` are taken.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    inputs:
                      description: The stages that this one reads. `request` is the client's request.
                      maxItems: 32
                      minItems: 1
                      type: array
                      items:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                    calls:
                      description: 'For a `python` stage: those that it may call. One with no `inputs` runs only
                        when it is called.'
                      maxItems: 32
                      type: array
                      items:
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                    output:
                      description: What the client gets from this stage. `transcript` is what the user said, and
                        `none` is nothing.
                      enum:
                      - text
                      - audio
                      - image
                      - video
                      - transcript
                      - embedding
                      - data
                      - none
                      type: string
                    routing:
                      description: '`prefix` keeps a conversation on one replica, and is a language model''s default.'
                      enum:
                      - prefix
                      - leastLoaded
                      type: string
                    accepts:
                      description: The chunk types that the stage takes; the others pass it by. Each engine has
                        a default.
                      maxItems: 8
                      minItems: 1
                      type: array
                      items:
                        enum:
                        - text
                        - audio
                        - image
                        - video
                        - tensors
                        - toolCall
                        - reasoning
                        - data
                        type: string
                    params:
                      description: Defaults for a request's settings at this stage, such as `temperature` or `voice`.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    colocateWith:
                      description: Run in that stage's pod, on its GPUs, and scale with it.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    nodes:
                      description: Pods in one replica, for a model that no one node holds. `gpu` and `resources`
                        are for each pod.
                      maximum: 64
                      minimum: 1
                      type: integer
                    vllm:
                      description: Run a model on vLLM.
                      required:
                      - model
                      type: object
                      properties:
                        model:
                          description: A Hugging Face model name, or the path of a folder.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        task:
                          description: '`chat` answers a conversation. `transcription` turns speech into text, `embedding`
                            text to vectors.'
                          enum:
                          - chat
                          - transcription
                          - embedding
                          type: string
                        role:
                          description: Do one part of a chat model's work. A `decode` stage reads the `prefill`
                            or `encode` stage.
                          enum:
                          - prefill
                          - decode
                          - encode
                          type: string
                        minPromptTokens:
                          description: 'With `role: prefill`, a shorter prompt is left to `decode`, which is quicker
                            than moving its cache.'
                          maximum: 10000000
                          minimum: 0
                          type: integer
                        adapters:
                          description: 'LoRA adapters of a chat model: a name for clients'' `model`, and a Hugging
                            Face name or a folder.'
                          type: object
                          additionalProperties:
                            maxLength: 1024
                            minLength: 1
                            type: string
                        args:
                          description: 'Engine flags of `vllm serve`, such as `max-model-len: 2048`. `_` and `-`
                            are the same.'
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    vllmOmni:
                      description: Run one stage of a vLLM-Omni model.
                      required:
                      - model
                      - stage
                      type: object
                      properties:
                        model:
                          description: A Hugging Face model name, or the path of a folder. All stages of a model
                            name the same.
                          maxLength: 1024
                          minLength: 1
                          type: string
                        stage:
                          description: The stage's name in vLLM-Omni, such as `thinker`.
                          maxLength: 128
                          minLength: 1
                          type: string
                        args:
                          description: Engine settings of this stage, as in vLLM-Omni's deploy files. `_` and `-`
                            are the same.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    piper:
                      description: Speak with Piper.
                      required:
                      - voice
                      type: object
                      properties:
                        voice:
                          description: A voice of rhasspy/piper-voices, such as `en_US-ljspeech-medium`, or the
                            path of an .onnx file.
                          maxLength: 1024
                          minLength: 1
                          type: string
                    python:
                      description: Run a class of your own.
                      required:
                      - class
                      type: object
                      properties:
                        class:
                          description: '`module:Class`. Imported from the file''s folder locally; from the image
                            or ConfigMap in a cluster.'
                          maxLength: 512
                          pattern: ^[A-Za-z_][\w.]*:[A-Za-z_][\w.]*$
                          type: string
                        options:
                          description: Keyword arguments for the class.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        configMapRef:
                          description: A ConfigMap of Python files to import from. Editing it rolls the stage.
                          required:
                          - name
                          type: object
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              minLength: 1
                              type: string
                    openai:
                      description: Use another server that has OpenAI's API.
                      required:
                      - baseUrl
                      - model
                      type: object
                      properties:
                        baseUrl:
                          description: Such as `http://sglang.models.svc:30000/v1`. It holds no credentials.
                          maxLength: 2048
                          pattern: ^https?://[^\s/@?#]+(/[^\s?#]*)?$
                          type: string
                        model:
                          description: The server's name for the model.
                          maxLength: 256
                          minLength: 1
                          type: string
                        task:
                          description: Which of the server's routes to use.
                          enum:
                          - chat
                          - transcription
                          - speech
                          - embedding
                          type: string
                        apiKeySecretRef:
                          description: Its API key. The default `key` is `token`. Locally, set OPENAI_API_KEY in
                            the stage's `env`.
                          required:
                          - name
                          type: object
                          properties:
                            name:
                              description: The Secret's name.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                              type: string
                            key:
                              description: The one key to read.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                  x-kubernetes-validations:
                  - rule: '(has(self.vllm) ? 1 : 0) + (has(self.vllmOmni) ? 1 : 0) + (has(self.piper) ? 1 : 0) +
                      (has(self.python) ? 1 : 0) + (has(self.openai) ? 1 : 0) >= 1'
                    messageExpression: '"stage ''%s'' has no engine; set one of vllm, vllmOmni, piper, python, openai".format([self.name])'
                  - rule: '(has(self.vllm) ? 1 : 0) + (has(self.vllmOmni) ? 1 : 0) + (has(self.piper) ? 1 : 0) +
                      (has(self.python) ? 1 : 0) + (has(self.openai) ? 1 : 0) <= 1'
                    messageExpression: '"stage ''%s'' has more than one engine; keep one of vllm, vllmOmni, piper,
                      python, openai".format([self.name])'
                  - rule: '!(self.name in [''request'', ''gateway''])'
                    messageExpression: '"''%s'' is reserved; give the stage another name".format([self.name])'
                    fieldPath: .name
                  - rule: '!has(self.inputs) || !(self.name in self.inputs)'
                    messageExpression: '"stage ''%s'' reads itself: its inputs form a cycle".format([self.name])'
                    fieldPath: .inputs
                  - rule: '!has(self.replicas) || !has(self.autoscaling)'
                    message: set `replicas` or `autoscaling`, not both
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-validations:
                - rule: self.exists(s, has(s.output))
                  message: no stage has an `output`; set it on those that answer the client
                - rule: '!self.exists(s, has(s.inputs) && s.inputs.exists(i, i != ''request'' && !self.exists(t,
                    t.name == i)))'
                  messageExpression: '"stage ''%s'', inputs: unknown input ''%s''; use a stage''s name or ''request''".format([self.filter(s,
                    has(s.inputs) && s.inputs.exists(i, i != ''request'' && !self.exists(t, t.name == i)))[0].name,
                    self.map(s, has(s.inputs) && s.inputs.exists(i, i != ''request'' && !self.exists(t, t.name ==
                    i)), s.inputs.filter(i, i != ''request'' && !self.exists(t, t.name == i))[0])[0]])'
                - rule: '!self.exists(s, has(s.output) && !(s.output in [''data'', ''none'']) && self.exists(t,
                    t.name != s.name && has(t.output) && t.output == s.output))'
                  messageExpression: '"stage ''%s'', output: another stage has the same output; join the two in
                    one stage".format([self.filter(s, has(s.output) && !(s.output in [''data'', ''none'']) && self.exists(t,
                    t.name != s.name && has(t.output) && t.output == s.output))[0].name])'
              servedModelNames:
                description: 'What clients put in `model`. Default: the pipeline''s name.'
                maxItems: 64
                minItems: 1
                type: array
                items:
                  maxLength: 256
                  minLength: 1
                  type: string
              routes:
                description: Where speech and transcription requests enter and leave.
                type: object
                properties:
                  speech:
                    description: The stages that serve /v1/audio/speech.
                    required:
                    - from
                    - to
                    type: object
                    properties:
                      from:
                        description: The stage that gets the client's input.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                      to:
                        description: The stage whose chunks are the answer.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                  transcription:
                    description: The stages that serve /v1/audio/transcriptions.
                    required:
                    - from
                    - to
                    type: object
                    properties:
                      from:
                        description: The stage that gets the client's input.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
                      to:
                        description: The stage whose chunks are the answer.
                        maxLength: 63
                        pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                        type: string
              stageDefaults:
                description: Settings for every stage. A stage's own win; maps and `env` are merged.
                type: object
                properties:
                  resources:
                    description: The container's CPU and memory.
                    type: object
                    properties:
                      requests:
                        description: What the scheduler sets aside.
                        type: object
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                      limits:
                        description: The most that the container may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Merged last into the pod template, lists by name. The container is `worker`, or
                      `gateway`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  disruptionBudget:
                    description: 'Default: one pod at a time, and all if its replacement cannot run.'
                    type: object
                    properties:
                      minAvailable:
                        description: 'Pods that must stay: a number, or a percentage.'
                        x-kubernetes-preserve-unknown-fields: true
                      maxUnavailable:
                        description: Pods that may be away.
                        x-kubernetes-preserve-unknown-fields: true
                  drainSeconds:
                    description: 'How long a leaving pod may go on to finish its requests. Unset: `gateway.requestTimeoutSeconds`.'
                    maximum: 86400
                    minimum: 0
                    type: integer
                  replicas:
                    description: How many pods run the stage.
                    maximum: 10000
                    minimum: 0
                    type: integer
                  autoscaling:
                    description: Follow the stage's queue depth, in place of `replicas`.
                    required:
                    - maxReplicas
                    type: object
                    properties:
                      minReplicas:
                        description: The fewest pods. With 0, an idle stage stops, and a request wakes it. A gateway
                          needs at least 1.
                        maximum: 10000
                        minimum: 0
                        type: integer
                      maxReplicas:
                        description: The most pods.
                        maximum: 10000
                        minimum: 1
                        type: integer
                      targetQueueDepth:
                        description: 'Requests waiting or computing, for each pod. Default: 70% of `maxConcurrency`;
                          100 for a gateway.'
                        maximum: 1000000
                        minimum: 0.001
                        type: number
                      idleSeconds:
                        description: How long no request must have needed the stage before it stops or sleeps.
                        maximum: 604800
                        minimum: 1
                        type: integer
                      idleAction:
                        description: '`stop` needs `minReplicas: 0`. With `sleep` a pod stays, frees its GPU''s
                          memory and wakes quickly.'
                        enum:
                        - stop
                        - sleep
                        type: string
                      behavior:
                        description: How fast the count moves.
                        type: object
                        properties:
                          scaleUp:
                            description: 'Default: at once, by at most 4 pods or 100% a minute.'
                            type: object
                            properties:
                              stabilizationWindowSeconds:
                                description: How long the need for a change must last.
                                maximum: 3600
                                minimum: 0
                                type: integer
                              selectPolicy:
                                description: Which of the policies counts.
                                enum:
                                - Max
                                - Min
                                - Disabled
                                type: string
                              policies:
                                description: Limits on the pace.
                                maxItems: 16
                                minItems: 1
                                type: array
                                items:
                                  description: How far the count may move in one period.
                                  required:
                                  - type
                                  - value
                                  - periodSeconds
                                  type: object
                                  properties:
                                    type:
                                      description: What `value` counts.
                                      enum:
                                      - Pods
                                      - Percent
                                      type: string
                                    value:
                                      description: The largest change.
                                      maximum: 1000000
                                      minimum: 1
                                      type: integer
                                    periodSeconds:
                                      description: The period.
                                      maximum: 1800
                                      minimum: 1
                                      type: integer
                              tolerance:
                                description: The share by which the depth may miss its target. It needs the cluster's
                                  HPAConfigurableTolerance.
                                x-kubernetes-preserve-unknown-fields: true
                          scaleDown:
                            description: 'Default: after 10 minutes, by at most 1 pod or 25% a minute.'
                            type: object
                            properties:
                              stabilizationWindowSeconds:
                                description: How long the need for a change must last.
                                maximum: 3600
                                minimum: 0
                                type: integer
                              selectPolicy:
                                description: Which of the policies counts.
                                enum:
                                - Max
                                - Min
                                - Disabled
                                type: string
                              policies:
                                description: Limits on the pace.
                                maxItems: 16
                                minItems: 1
                                type: array
                                items:
                                  description: How far the count may move in one period.
                                  required:
                                  - type
                                  - value
                                  - periodSeconds
                                  type: object
                                  properties:
                                    type:
                                      description: What `value` counts.
                                      enum:
                                      - Pods
                                      - Percent
                                      type: string
                                    value:
                                      description: The largest change.
                                      maximum: 1000000
                                      minimum: 1
                                      type: integer
                                    periodSeconds:
                                      description: The period.
                                      maximum: 1800
                                      minimum: 1
                                      type: integer
                              tolerance:
                                description: The share by which the depth may miss its target. It needs the cluster's
                                  HPAConfigurableTolerance.
                                x-kubernetes-preserve-unknown-fields: true
                      triggers:
                        description: More KEDA triggers. They need the chart's `autoscaling.provider` to be KEDA.
                        maxItems: 32
                        type: array
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: '!has(self.minReplicas) || self.minReplicas <= self.maxReplicas'
                      message: maxReplicas is below minReplicas
                  rollout:
                    description: How the stage's pods are replaced.
                    type: object
                    properties:
                      maxSurge:
                        description: 'Extra pods during a rollout: a number, or a percentage of the replicas.'
                        x-kubernetes-preserve-unknown-fields: true
                      maxUnavailable:
                        description: 'Pods that may be missing when there is no room to surge. Default: one, but
                          never the last.'
                        x-kubernetes-preserve-unknown-fields: true
                      waitSeconds:
                        description: How long a new pod waits for a node or a quota before an old one makes room
                          for it.
                        maximum: 86400
                        minimum: 0
                        type: integer
                  maxConcurrency:
                    description: Requests that one replica works on at once. Each engine has a default.
                    maximum: 65536
                    minimum: 1
                    type: integer
                  stuckSeconds:
                    description: A replica that has work to compute and shows no progress for this long fails its
                      liveness probe.
                    maximum: 86400
                    minimum: 1
                    type: integer
                  gpu:
                    description: Run on GPU nodes. Unset, the stage runs on the CPU.
                    type: object
                    properties:
                      count:
                        description: GPUs for each pod.
                        maximum: 64
                        minimum: 1
                        type: integer
                      resource:
                        description: The resource that the device plugin offers, such as `nvidia.com/mig-1g.10gb`
                          or `amd.com/gpu`.
                        maxLength: 253
                        pattern: ^[a-z0-9.-]+/[\w.-]+$
                        type: string
                      nodeSelector:
                        description: Labels that the node must have, such as the GPU's product name.
                        type: object
                        additionalProperties:
                          type: string
                  image:
                    description: The container image. Unset, the operator picks one for the engine.
                    maxLength: 1024
                    pattern: ^\S+$
                    type: string
                  env:
                    description: The container's environment variables.
                    maxItems: 256
                    type: array
                    items:
                      description: An environment variable, as in a Pod.
                      required:
                      - name
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          pattern: ^[ -<>-~]+$
                          type: string
                        value:
                          description: Its value.
                          type: string
                        valueFrom:
                          description: Where its value comes from, such as a `secretKeyRef`.
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                x-kubernetes-validations:
                - rule: '!has(self.replicas) || !has(self.autoscaling)'
                  message: set `replicas` or `autoscaling`, not both
              gpuBudget:
                description: The most GPUs that all stages may hold together. Autoscaled ones share them by the
                  work they have.
                maximum: 10000
                minimum: 1
                type: integer
              modelCache:
                description: Where stages keep what they download, and find models that you put there.
                required:
                - claimName
                type: object
                properties:
                  claimName:
                    description: A PersistentVolumeClaim, mounted at `/models`. To be shared across nodes it must
                      be ReadWriteMany.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  readOnly:
                    description: Use only the models that are there already, and never the network.
                    type: boolean
              hubTokenSecretRef:
                description: A Hugging Face token for gated and private models. The default `key` is `token`.
                required:
                - name
                type: object
                properties:
                  name:
                    description: The Secret's name.
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                  key:
                    description: The one key to read.
                    maxLength: 253
                    pattern: ^[-._a-zA-Z0-9]+$
                    type: string
              networkPolicy:
                description: NetworkPolicies that follow the graph.
                type: object
                properties:
                  enabled:
                    description: Admit only the gateway, the operator, and the stages that can read a stage's chunks.
                    type: boolean
                  extraIngress:
                    description: 'More ingress rules for every stage, as in a NetworkPolicy: for Prometheus and
                      the like.'
                    maxItems: 64
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
              runtimeVersion:
                description: Our images' tag. Unset, a pipeline keeps the version that it has until its spec next
                  changes.
                maxLength: 128
                pattern: ^\w[\w.-]*$
                type: string
              encryption:
                description: Encrypt all traffic between pods with CURVE. Large tensors then move several times
                  slower.
                type: boolean
              gateway:
                description: The pods that serve OpenAI's API and route to the stages.
                type: object
                properties:
                  queueTimeoutSeconds:
                    description: How long a request may wait for a free slot at one stage, or for the stage to wake
                      from zero.
                    maximum: 86400
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                  requestTimeoutSeconds:
                    description: How long a request may take in all.
                    maximum: 86400
                    type: number
                    minimum: 0
                    exclusiveMinimum: true
                  maxQueuedRequests:
                    description: How many requests may wait for one stage at one gateway. Past it, new ones get
                      429.
                    maximum: 1000000
                    minimum: 1
                    type: integer
                  mediaHosts:
                    description: 'Hosts that media URLs may be fetched from: `host`, `host:port` or `*.domain`.
                      Default: none.'
                    maxItems: 256
                    type: array
                    items:
                      maxLength: 260
                      pattern: ^(\*\.)?[A-Za-z0-9.:\[\]-]+$
                      type: string
                  cors:
                    description: Let web pages from other origins call the API.
                    required:
                    - origins
                    type: object
                    properties:
                      origins:
                        description: Those that may call the API, such as `https://app.example.com`, with no path.
                          `*` is any.
                        maxItems: 256
                        minItems: 1
                        type: array
                        items:
                          maxLength: 300
                          pattern: ^(\*|[A-Za-z][A-Za-z0-9+.-]*://[A-Za-z0-9.:\[\]-]+)$
                          type: string
                  strictParameters:
                    description: 'Refuse a field of a request that we do not know. Default: ignore it, and name
                      it in a header.'
                    type: boolean
                  playground:
                    description: Serve the playground at `/`.
                    type: boolean
                  audioChunks:
                    description: 'The shape of audio in chat answers: OpenAI''s, or the one that vLLM-Omni''s clients
                      expect.'
                    enum:
                    - openai
                    - vllmOmni
                    type: string
                  grpc:
                    description: Also serve vLLM's gRPC API, on port 50051.
                    type: boolean
                  resources:
                    description: The container's CPU and memory.
                    type: object
                    properties:
                      requests:
                        description: What the scheduler sets aside.
                        type: object
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                      limits:
                        description: The most that the container may use.
                        type: object
                        additionalProperties:
                          x-kubernetes-preserve-unknown-fields: true
                  podTemplate:
                    description: Merged last into the pod template, lists by name. The container is `worker`, or
                      `gateway`.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  disruptionBudget:
                    description: 'Default: one pod at a time, and all if its replacement cannot run.'
                    type: object
                    properties:
                      minAvailable:
                        description: 'Pods that must stay: a number, or a percentage.'
                        x-kubernetes-preserve-unknown-fields: true
                      maxUnavailable:
                        description: Pods that may be away.
                        x-kubernetes-preserve-unknown-fields: true
                  drainSeconds:
                    description: 'How long a leaving pod may go on to finish its requests. Unset: `gateway.requestTimeoutSeconds`.'
                    maximum: 86400
                    minimum: 0
                    type: integer
                  replicas:
                    description: 'How many pods run the gateway. Unset on a cluster: 2 if any stage can have several.'
                    maximum: 10000
                    minimum: 0
                    type: integer
                  autoscaling:
                    description: Follow the number of live requests, in place of `replicas`.
                    required:
                    - maxReplicas
                    type: object
                    properties:
                      minReplicas:
                        description: The fewest pods. With 0, an idle stage stops, and a request wakes it. A gateway
                          needs at least 1.
                        maximum: 10000
                        minimum: 0
                        type: integer
                      maxReplicas:
                        description: The most pods.
                        maximum: 10000
                        minimum: 1
                        type: integer
                      targetQueueDepth:
                        description: 'Requests waiting or computing, for each pod. Default: 70% of `maxConcurrency`;
                          100 for a gateway.'
                        maximum: 1000000
                        minimum: 0.001
                        type: number
                      idleSeconds:
                        description: How long no request must have needed the stage before it stops or sleeps.
                        maximum: 604800
                        minimum: 1
                        type: integer
                      idleAction:
                        description: '`stop` needs `minReplicas: 0`. With `sleep` a pod stays, frees its GPU''s
                          memory and wakes quickly.'
                        enum:
                        - stop
                        - sleep
                        type: string
                      behavior:
                        description: How fast the count moves.
                        type: object
                        properties:
                          scaleUp:
                            description: 'Default: at once, by at most 4 pods or 100% a minute.'
                            type: object
                            properties:
                              stabilizationWindowSeconds:
                                description: How long the need for a change must last.
                                maximum: 3600
                                minimum: 0
                                type: integer
                              selectPolicy:
                                description: Which of the policies counts.
                                enum:
                                - Max
                                - Min
                                - Disabled
                                type: string
                              policies:
                                description: Limits on the pace.
                                maxItems: 16
                                minItems: 1
                                type: array
                                items:
                                  description: How far the count may move in one period.
                                  required:
                                  - type
                                  - value
                                  - periodSeconds
                                  type: object
                                  properties:
                                    type:
                                      description: What `value` counts.
                                      enum:
                                      - Pods
                                      - Percent
                                      type: string
                                    value:
                                      description: The largest change.
                                      maximum: 1000000
                                      minimum: 1
                                      type: integer
                                    periodSeconds:
                                      description: The period.
                                      maximum: 1800
                                      minimum: 1
                                      type: integer
                              tolerance:
                                description: The share by which the depth may miss its target. It needs the cluster's
                                  HPAConfigurableTolerance.
                                x-kubernetes-preserve-unknown-fields: true
                          scaleDown:
                            description: 'Default: after 10 minutes, by at most 1 pod or 25% a minute.'
                            type: object
                            properties:
                              stabilizationWindowSeconds:
                                description: How long the need for a change must last.
                                maximum: 3600
                                minimum: 0
                                type: integer
                              selectPolicy:
                                description: Which of the policies counts.
                                enum:
                                - Max
                                - Min
                                - Disabled
                                type: string
                              policies:
                                description: Limits on the pace.
                                maxItems: 16
                                minItems: 1
                                type: array
                                items:
                                  description: How far the count may move in one period.
                                  required:
                                  - type
                                  - value
                                  - periodSeconds
                                  type: object
                                  properties:
                                    type:
                                      description: What `value` counts.
                                      enum:
                                      - Pods
                                      - Percent
                                      type: string
                                    value:
                                      description: The largest change.
                                      maximum: 1000000
                                      minimum: 1
                                      type: integer
                                    periodSeconds:
                                      description: The period.
                                      maximum: 1800
                                      minimum: 1
                                      type: integer
                              tolerance:
                                description: The share by which the depth may miss its target. It needs the cluster's
                                  HPAConfigurableTolerance.
                                x-kubernetes-preserve-unknown-fields: true
                      triggers:
                        description: More KEDA triggers. They need the chart's `autoscaling.provider` to be KEDA.
                        maxItems: 32
                        type: array
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                    x-kubernetes-validations:
                    - rule: '!has(self.minReplicas) || self.minReplicas <= self.maxReplicas'
                      message: maxReplicas is below minReplicas
                  service:
                    description: The Service in front of the gateway.
                    type: object
                    properties:
                      type:
                        description: The Service's type. Any but ClusterIP publishes only the API and the playground.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                      port:
                        description: The Service's port.
                        maximum: 65535
                        minimum: 1
                        type: integer
                      annotations:
                        description: Annotations for the Service, such as a cloud load balancer's.
                        type: object
                        additionalProperties:
                          type: string
                  route:
                    description: Publish the gateway through the Gateway API.
                    required:
                    - parentRefs
                    type: object
                    properties:
                      parentRefs:
                        description: The Gateways that publish it.
                        maxItems: 32
                        minItems: 1
                        type: array
                        items:
                          description: A Gateway of the Gateway API.
                          required:
                          - name
                          type: object
                          properties:
                            name:
                              description: Its name.
                              maxLength: 253
                              minLength: 1
                              type: string
                            namespace:
                              description: 'Default: the pipeline''s.'
                              maxLength: 63
                              minLength: 1
                              type: string
                            sectionName:
                              description: One of its listeners.
                              maxLength: 253
                              minLength: 1
                              type: string
                            port:
                              description: Its listeners on this port.
                              maximum: 65535
                              minimum: 1
                              type: integer
                            group:
                              description: For a parent of another kind.
                              maxLength: 253
                              type: string
                            kind:
                              description: For a parent of another kind.
                              maxLength: 63
                              minLength: 1
                              type: string
                      hostnames:
                        description: 'Default: those of the Gateways'' listeners.'
                        maxItems: 16
                        type: array
                        items:
                          maxLength: 253
                          pattern: ^(\*\.)?[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          type: string
                  apiKeysSecretRef:
                    description: 'Require an API key: any line of any of the Secret''s values, or of `key`. Edits
                      need no restart.'
                    required:
                    - name
                    type: object
                    properties:
                      name:
                        description: The Secret's name.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      key:
                        description: The one key to read.
                        maxLength: 253
                        pattern: ^[-._a-zA-Z0-9]+$
                        type: string
                  storage:
                    description: 'Where uploaded voices and videos are kept. Locally: `omnistage up --data-dir`.'
                    required:
                    - claimName
                    type: object
                    properties:
                      claimName:
                        description: A PersistentVolumeClaim. For gateways on several nodes it must be ReadWriteMany.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                x-kubernetes-validations:
                - rule: '!has(self.replicas) || !has(self.autoscaling)'
                  message: set `replicas` or `autoscaling`, not both
          status:
            description: What the operator last saw.
            type: object
            properties:
              observedGeneration:
                description: The `metadata.generation` that the operator last looked at.
                type: integer
              conditions:
                description: '`Ready`, `Progressing` and `Degraded`.'
                type: array
                items:
                  description: One aspect of the pipeline's state.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                  properties:
                    type:
                      description: '`Ready`: able to serve. `Progressing`: moving to the spec. `Degraded`: needs
                        your attention.'
                      enum:
                      - Ready
                      - Progressing
                      - Degraded
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: One of a fixed set of words, for programs.
                      type: string
                    message:
                      description: What is going on and what to do, for people.
                      type: string
                    observedGeneration:
                      description: The `metadata.generation` that this was judged from.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              stages:
                description: A row for each stage that runs, also one that is on its way out.
                type: array
                items:
                  description: The pods of one stage, or of the gateway.
                  required:
                  - name
                  - deployment
                  - revision
                  - replicas
                  - readyReplicas
                  - updatedReplicas
                  type: object
                  properties:
                    name:
                      description: The stage's name.
                      type: string
                    deployment:
                      description: The Deployment that runs it.
                      type: string
                    revision:
                      description: The `omnistage.io/revision` label of its up-to-date pods.
                      type: string
                    replicas:
                      description: Pods wanted.
                      type: integer
                    readyReplicas:
                      description: Pods that are ready, of any revision.
                      type: integer
                    updatedReplicas:
                      description: Pods of the newest revision, ready or not.
                      type: integer
                    sleepingReplicas:
                      description: Ready pods that sleep, by a control call or because they are idle.
                      type: integer
                    minReplicas:
                      description: The fewest pods, if they are autoscaled.
                      type: integer
                    maxReplicas:
                      description: The most pods, if they are autoscaled.
                      type: integer
                    ceiling:
                      description: The most pods that `gpuBudget` allows it just now.
                      type: integer
                    reason:
                      description: Why its pods cannot run, roll or scale, if so.
                      type: string
                    message:
                      description: The cause, and what to do.
                      type: string
              gateway:
                description: The gateway's pods.
                required:
                - name
                - deployment
                - revision
                - replicas
                - readyReplicas
                - updatedReplicas
                type: object
                properties:
                  name:
                    description: The stage's name.
                    type: string
                  deployment:
                    description: The Deployment that runs it.
                    type: string
                  revision:
                    description: The `omnistage.io/revision` label of its up-to-date pods.
                    type: string
                  replicas:
                    description: Pods wanted.
                    type: integer
                  readyReplicas:
                    description: Pods that are ready, of any revision.
                    type: integer
                  updatedReplicas:
                    description: Pods of the newest revision, ready or not.
                    type: integer
                  sleepingReplicas:
                    description: Ready pods that sleep, by a control call or because they are idle.
                    type: integer
                  minReplicas:
                    description: The fewest pods, if they are autoscaled.
                    type: integer
                  maxReplicas:
                    description: The most pods, if they are autoscaled.
                    type: integer
                  ceiling:
                    description: The most pods that `gpuBudget` allows it just now.
                    type: integer
                  reason:
                    description: Why its pods cannot run, roll or scale, if so.
                    type: string
                  message:
                    description: The cause, and what to do.
                    type: string
              bottleneck:
                description: With `gpuBudget`, and while a stage has more requests than its replicas are meant to
                  take.
                required:
                - stage
                - message
                type: object
                properties:
                  stage:
                    description: Its name.
                    type: string
                  message:
                    description: Why it has no more replicas.
                    type: string
              readyStages:
                description: Stages with a ready pod, out of all, such as `2/3`.
                type: string
              runtime:
                description: What an upgrade of the operator leaves as it is.
                required:
                - version
                - generation
                type: object
                properties:
                  version:
                    description: Their tag.
                    type: string
                  generation:
                    description: The `metadata.generation` that it was chosen for.
                    type: integer
                  digests:
                    description: The digests that the chart gave for that tag, by image.
                    type: object
                    additionalProperties:
                      type: string
              url:
                description: The base URL for OpenAI clients inside the cluster.
                type: string
