# Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice, one stage to a pod: qwen3-tts -> code2wav.
# omnistage adds the conductor, which builds each stage's requests and needs no GPU.
# `args` are the settings of a stage in vLLM-Omni's deploy files. They lie over vLLM-Omni's defaults.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: qwen3-tts-12hz-1-7b-customvoice
spec:
  servedModelNames: [qwen3-tts-12hz-1-7b-customvoice, Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice]
  # Each stage has a GPU to itself, and scales alone: give it `replicas` or `autoscaling`.
  # To put a small stage on another's GPU, replace its `gpu` with `colocateWith: <that stage>`,
  # and share out `gpu-memory-utilization`.
  stages:
    - name: qwen3-tts
      gpu: {count: 1}
      vllmOmni:
        model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
        stage: qwen3_tts
        args:
          max-num-seqs: 64
          max-model-len: 4096
          gpu-memory-utilization: 0.9
    - name: code2wav
      inputs: [qwen3-tts]
      output: audio
      gpu: {count: 1}
      vllmOmni:
        model: Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
        stage: code2wav
        args:
          max-num-seqs: 64
          max-model-len: 65536
          gpu-memory-utilization: 0.9
