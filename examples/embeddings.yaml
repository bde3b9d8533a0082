# /v1/embeddings, on the CPU. For a GPU, add `gpu: {count: 1}` and drop the flags.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: embeddings
spec:
  stages:
    - name: embed
      output: embedding
      vllm:
        model: sentence-transformers/all-MiniLM-L6-v2
        task: embedding
        args: {dtype: float32, enforce-eager: true, kv-cache-memory-bytes: 67108864}
