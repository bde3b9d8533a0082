"""Stream tokens over gRPC, for control.yaml: python examples/grpc_generate.py [127.0.0.1:50051]"""

import sys

import grpc
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub
from transformers import AutoTokenizer

with grpc.insecure_channel(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051") as channel:
    engine = VllmEngineStub(channel)
    tokenizer = AutoTokenizer.from_pretrained(engine.GetModelInfo(pb.GetModelInfoRequest()).tokenizer_path)
    request = pb.GenerateRequest(
        tokenized=pb.TokenizedInput(input_ids=tokenizer.encode("The capital of France is")),
        sampling_params=pb.SamplingParams(temperature=0, max_tokens=12),
        stream=True,
    )
    for response in engine.Generate(request, timeout=120):
        if response.HasField("chunk"):
            print(tokenizer.decode(list(response.chunk.token_ids)), end="", flush=True)
        else:
            print(f"\n({response.complete.finish_reason}, {response.complete.completion_tokens} tokens)")
