"""One stage's part in a split model: its connectors, and what it must have in common with the others."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any

import vllm
from vllm.config import ECTransferConfig, KVTransferConfig

from omnistage.engines.vllm.disaggregation.handshake import IPC
from omnistage.engines.vllm.disaggregation.headers import Encoded, Header
from omnistage.engines.vllm.disaggregation.ipc import IpcServer
from omnistage.engines.vllm.faults import SetupError

CONNECTOR = "StreamConnector"
CALL_SECONDS = 120
"""How long a rank may take to call once its request is computed. It does so after its present step."""


class Mismatch(Exception):
    pass


def add_connectors(arguments: Any, role: str, ipc_path: str) -> None:
    extra = {IPC: ipc_path}
    if arguments.data_parallel_size > 1:
        raise SetupError("a stage with a `role` takes no `data-parallel-size`: give it more `replicas`")
    if arguments.ec_transfer_config is not None:
        raise SetupError("a stage with a `role` has its own encoder connector: remove `ec-transfer-config`")
    arguments.ec_transfer_config = ECTransferConfig(
        ec_connector="StreamEncoderConnector",
        ec_connector_module_path=f"{__package__}.encoder_connector",
        ec_role="ec_producer" if role == "encode" else "ec_consumer",
        ec_connector_extra_config=extra,
    )
    if role != "encode":
        _refuse_other_caches(arguments)
        arguments.kv_transfer_config = arguments.kv_transfer_config or KVTransferConfig(
            kv_connector=CONNECTOR,
            kv_connector_module_path=f"{__package__}.kv_connector",
            kv_role="kv_producer" if role == "prefill" else "kv_consumer",
            kv_connector_extra_config=extra,
        )
        arguments.kv_transfer_config.kv_load_failure_policy = "recompute"


def refuse_recurrent_layers(config: Any) -> None:
    """Their state is not in blocks of tokens."""
    model, transfer = config.model_config, config.kv_transfer_config
    if transfer and transfer.kv_connector == CONNECTOR and (model.is_hybrid or model.is_attention_free):
        raise SetupError(
            f"{model.architecture} has Mamba or linear-attention layers, whose state the built-in KV "
            "connector cannot move: remove `role`, or name a connector that can in `kv-transfer-config`"
        )


def _refuse_other_caches(arguments: Any) -> None:
    if arguments.kv_offloading_size is not None:
        raise SetupError(
            "`kv-offloading-size` would replace the KV connector of a stage with a `role`: remove it"
        )
    if arguments.kv_transfer_config is not None:
        return
    # With these a block holds other tokens than its number says, or is not all in the registered tensors.
    for flag, is_set in {
        "decode-context-parallel-size": arguments.decode_context_parallel_size > 1,
        "prefill-context-parallel-size": arguments.prefill_context_parallel_size > 1,
        "attention-config.hisparse_config": arguments.attention_config.hisparse_config is not None,
    }.items():
        if is_set:
            raise SetupError(
                f"the built-in KV connector cannot move a cache that `{flag}` has laid out: remove the flag, "
                "or name a connector that can in `kv-transfer-config`"
            )


class TransferConfig:
    def __init__(self, config: Any, flags: Namespace, ipc: IpcServer, weights: Callable[[], str]) -> None:
        self.ipc, self.weights = ipc, weights
        model, parallel, self.transfer = (
            config.model_config,
            config.parallel_config,
            config.kv_transfer_config,
        )
        self.ranks: int = parallel.world_size
        self.dtype = model.dtype
        self.block_tokens: int = config.cache_config.block_size
        self.streams_blocks = self.transfer is not None and self.transfer.kv_connector == CONNECTOR
        self.encoder_signature = {
            "model": flags.model,
            "revision": flags.revision,
            "dtype": str(model.dtype),
            "quantization": model.quantization,
        }
        self.signature = self.encoder_signature | {
            "kv_connector": self.transfer and self.transfer.kv_connector
        }
        if self.streams_blocks:
            self.signature |= {
                "vLLM": vllm.__version__,
                "tensor-parallel-size": parallel.tensor_parallel_size,
                "pipeline-parallel-size": parallel.pipeline_parallel_size,
                "block-size": self.block_tokens,
                "kv-cache-dtype": config.cache_config.cache_dtype,
                "kv-cache-dtype-skip-layers": sorted(config.cache_config.kv_cache_dtype_skip_layers),
                "hf-overrides": flags.hf_overrides,
            }

    def can_use(self, header: Header) -> bool:
        """Raises for a stage that could never help this one. Weights differ for a while in an update."""
        ours = self.encoder_signature if isinstance(header, Encoded) else self.signature
        for name, value in ours.items():
            # An older worker names fewer.
            require_same(name, header.signature.get(name, value), value)
        return header.weights == self.weights()


def require_same(name: str, theirs: object, ours: object) -> None:
    if theirs != ours:
        raise Mismatch(
            f"this stage and the one before it differ in {name} ({ours} here, {theirs} there); "
            "give both the same model, flags, image and kind of machine"
        )
