# ByteDance-Seed/BAGEL-7B-MoT, one stage to a pod: thinker -> dit.
# omnistage adds the conductor, which builds each stage's requests and needs no GPU.
# `args` are the settings of a stage in vLLM-Omni's deploy files. They lie over vLLM-Omni's defaults.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: bagel-7b-mot
spec:
  servedModelNames: [bagel-7b-mot, ByteDance-Seed/BAGEL-7B-MoT]
  # Stages share GPUs as in vLLM-Omni's deploy file. Give those with `gpu` `replicas` or `autoscaling`.
  # For a stage to scale alone, replace its `colocateWith` with `gpu`, and raise `gpu-memory-utilization`.
  stages:
    - name: thinker
      output: text
      gpu: {count: 1}
      vllmOmni:
        model: ByteDance-Seed/BAGEL-7B-MoT
        stage: thinker
        args:
          max-num-seqs: 3
          gpu-memory-utilization: 0.9
    - name: dit
      inputs: [thinker]
      output: image
      gpu: {count: 1}
      vllmOmni:
        model: ByteDance-Seed/BAGEL-7B-MoT
        stage: dit
        args:
          max-num-seqs: 1
