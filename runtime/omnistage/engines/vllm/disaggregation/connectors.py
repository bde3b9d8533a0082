"""What vLLM's own KV connectors need, beyond their name in `kv-transfer-config`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

FLAG = "kv-transfer-config"
NIXL_HOST_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST"
NIXL_PORTS = range(5600, 6112)
"""The side channel of each stage in a pod, and then UCX's: one for each rank, thread and interface."""
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


def _given(args: Mapping[str, Any]) -> dict[str, Any]:
    return {flag: value for flag, value in args.items() if flag.partition(".")[0] == FLAG and value}


def uses_nixl(args: Mapping[str, Any]) -> bool:
    """Also inside a `MultiConnector`."""
    return "Nixl" in str(_given(args))


def with_kv_role(args: dict[str, Any], role: str | None) -> dict[str, Any]:
    """The stage's `role` says which side it is."""
    if role not in _ROLES or not (given := _given(args)):
        return args
    if FLAG not in given:
        is_named = any(flag.replace("_", "-") == f"{FLAG}.kv-role" for flag in given)
        return args if is_named else args | {f"{FLAG}.kv-role": _ROLES[role]}
    with suppress(TypeError, ValueError):  # vLLM's parser says what is wrong with it
        config = json.loads(given[FLAG]) if isinstance(given[FLAG], str) else given[FLAG]
        return args | {FLAG: {"kv_role": _ROLES[role]} | config}
    return args
