# One chat stage, with gRPC: for collective_rpc.py, update_weights.py and grpc_generate.py.
# On a GPU, add `gpu: {count: 1}` and the flag `enable-sleep-mode: true`, and drop the flags marked CPU.
apiVersion: omnistage.io/v1alpha1
kind: OmniPipeline
metadata:
  name: policy
spec:
  gateway: {grpc: true}
  stages:
    - name: think
      output: text
      vllm:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
        args:
          max-model-len: 1024
          max-num-seqs: 8
          dtype: float32                      # CPU
          enforce-eager: true                 # CPU
          kv-cache-memory-bytes: 268435456    # CPU
