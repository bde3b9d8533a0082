# A model that sees, in three stages: its vision encoder, the prompt, and the answer.
# For one stage, keep `decode` alone, without `inputs` and `role`.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: vision
spec:
  stages:
    - name: encode
      vllm:
        role: encode
        model: &model HuggingFaceTB/SmolVLM-256M-Instruct
        args: &args
          max-model-len: 2048
          max-num-seqs: 8
          limit-mm-per-prompt: {image: 4}
          mm-processor-kwargs: {size: {longest_edge: 1024}}
          dtype: float32                      # CPU
          enforce-eager: true                 # CPU
          skip-mm-profiling: true             # CPU
          kv-cache-memory-bytes: 268435456    # CPU
    - name: prefill
      inputs: [encode]
      vllm: {role: prefill, minPromptTokens: 0, model: *model, args: *args}
    - name: decode
      inputs: [prefill]
      output: text
      params: {max_tokens: 256}
      vllm: {role: decode, model: *model, args: *args}
