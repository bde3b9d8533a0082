# Qwen/Qwen3-Omni-30B-A3B-Instruct, one stage to a pod: thinker -> talker -> code2wav.
# omnistage adds the conductor, which builds each stage's requests and needs no GPU.
# `args` are the settings of a stage in vLLM-Omni's deploy files. They lie over vLLM-Omni's defaults.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: qwen3-omni-30b-a3b-instruct
spec:
  servedModelNames: [qwen3-omni-30b-a3b-instruct, Qwen/Qwen3-Omni-30B-A3B-Instruct]
  # Stages share GPUs as in vLLM-Omni's deploy file. Give those with `gpu` `replicas` or `autoscaling`.
  # For a stage to scale alone, replace its `colocateWith` with `gpu`, and raise `gpu-memory-utilization`.
  stages:
    - name: thinker
      output: text
      gpu: {count: 1}
      vllmOmni:
        model: Qwen/Qwen3-Omni-30B-A3B-Instruct
        stage: thinker
        args:
          max-num-seqs: 64
          gpu-memory-utilization: 0.9
    - name: talker
      inputs: [thinker]
      gpu: {count: 1}
      vllmOmni:
        model: Qwen/Qwen3-Omni-30B-A3B-Instruct
        stage: talker
        args:
          max-num-seqs: 64
          gpu-memory-utilization: 0.6
    - name: code2wav
      inputs: [talker]
      output: audio
      colocateWith: talker
      vllmOmni:
        model: Qwen/Qwen3-Omni-30B-A3B-Instruct
        stage: code2wav
        args:
          max-num-seqs: 64
          gpu-memory-utilization: 0.1
