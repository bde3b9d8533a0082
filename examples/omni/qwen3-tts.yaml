# Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice, one stage to a pod: qwen3-tts -> code2wav.
# omnistage adds the conductor, which builds each stage's requests and needs no GPU.
# `args` are the settings of a stage in vLLM-Omni's deploy files. They lie over vLLM-Omni's defaults.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: qwen3-tts-12hz-1-7b-customvoice
spec:
  servedModelNames: [qwen3-tts-12hz-1-7b-customvoice, Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice]
  # Stages share GPUs as in vLLM-Omni's deploy file. Give those with `gpu` `replicas` or `autoscaling`.
  # For a stage to scale alone, replace its `colocateWith` with `gpu`, and raise `gpu-memory-utilization`.
  stages:
    - name: qwen3-tts
      gpu: {count: 1}
      vllmOmni:
        model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
        stage: qwen3_tts
        args:
          max-num-seqs: 64
          max-model-len: 4096
          gpu-memory-utilization: 0.3
    - name: code2wav
      inputs: [qwen3-tts]
      output: audio
      colocateWith: qwen3-tts
      vllmOmni:
        model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
        stage: code2wav
        args:
          max-num-seqs: 64
          max-model-len: 65536
          gpu-memory-utilization: 0.3
