# Qwen/Qwen2.5-Omni-7B, one stage to a pod: thinker -> talker -> code2wav.
# omnistage adds the conductor, which builds each stage's requests and needs no GPU.
# `args` are the settings of a stage in vLLM-Omni's deploy files. They lie over vLLM-Omni's defaults.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: qwen2-5-omni-7b
spec:
  servedModelNames: [qwen2-5-omni-7b, Qwen/Qwen2.5-Omni-7B]
  # Stages share GPUs as in vLLM-Omni's deploy file. Give those with `gpu` `replicas` or `autoscaling`.
  # For a stage to scale alone, replace its `colocateWith` with `gpu`, and raise `gpu-memory-utilization`.
  stages:
    - name: thinker
      output: text
      gpu: {count: 1}
      vllmOmni:
        model: Qwen/Qwen2.5-Omni-7B
        stage: thinker
        args:
          max-num-seqs: 1
          gpu-memory-utilization: 0.8
    - name: talker
      inputs: [thinker]
      gpu: {count: 1}
      vllmOmni:
        model: Qwen/Qwen2.5-Omni-7B
        stage: talker
        args:
          max-num-seqs: 1
          gpu-memory-utilization: 0.9
    - name: code2wav
      inputs: [talker]
      output: audio
      colocateWith: thinker
      vllmOmni:
        model: Qwen/Qwen2.5-Omni-7B
        stage: code2wav
        args:
          max-num-seqs: 1
          gpu-memory-utilization: 0.15
