# One chat model in two stages: `prefill` reads prompts and `decode` writes answers, and each scales by itself.
# To run them on GPUs, add `gpu: {count: 1}` to both and drop the flags marked CPU.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: chat
spec:
  stages:
    - name: prefill
      vllm:
        role: prefill
        model: &model HuggingFaceTB/SmolLM2-135M-Instruct
        args: &args
          max-model-len: 2048
          max-num-seqs: 16
          dtype: float32                      # CPU
          enforce-eager: true                 # CPU
          kv-cache-memory-bytes: 536870912    # CPU
    - name: decode
      inputs: [prefill]
      output: text
      params: {max_tokens: 256}
      vllm: {role: decode, model: *model, args: *args}
