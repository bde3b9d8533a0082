# Speech in, text and speech out, on the CPU: about 7 GB of memory and no GPU.
# To run a model on a GPU, add `gpu: {count: 1}` to its stage and drop the flags marked CPU.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: voice
spec:
  stages:
    - name: listen
      output: transcript
      vllm:
        model: openai/whisper-tiny
        task: transcription
        args:
          max-num-seqs: 8
          dtype: float32                      # CPU
          enforce-eager: true                 # CPU
          kv-cache-memory-bytes: 268435456    # CPU
    - name: think
      inputs: [listen]
      output: text
      params: {max_tokens: 256}
      vllm:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        args:
          max-model-len: 2048
          max-num-seqs: 16
          dtype: float32                      # CPU
          enforce-eager: true                 # CPU
          kv-cache-memory-bytes: 536870912    # CPU
    - name: speak
      inputs: [think]
      output: audio
      piper: {voice: en_US-ljspeech-medium}
