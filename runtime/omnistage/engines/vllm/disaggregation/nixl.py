"""The addresses on which vLLM's NixlConnector listens."""

import os
import socket
from contextlib import suppress
from importlib.util import find_spec

from omnistage.engines.vllm.disaggregation.connectors import NIXL_HOST_VARIABLE, NIXL_PORTS
from omnistage.engines.vllm.faults import SetupError
from omnistage.transport.ports import reserve_port

_SIDE_CHANNELS = 32


def prepare_nixl() -> None:
    """Call before vLLM is imported. A stage's `env` wins."""
    if not (find_spec("nixl") or find_spec("nixl_rocm")):
        raise SetupError("NixlConnector needs the package `nixl`: install it, or use an `image` that has it")
    if host := os.environ.get(NIXL_HOST_VARIABLE):  # in a pod, whose NetworkPolicy opens only these
        port = next((each for each in NIXL_PORTS[:_SIDE_CHANNELS] if _is_free(host, each)), NIXL_PORTS[0])
        os.environ.setdefault("UCX_TCP_PORT_RANGE", f"{NIXL_PORTS[_SIDE_CHANNELS]}-{NIXL_PORTS[-1]}")
    else:
        port = reserve_port(os.environ.setdefault(NIXL_HOST_VARIABLE, "127.0.0.1"))
        os.environ.setdefault("UCX_NET_DEVICES", socket.if_indextoname(1))
    os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_PORT", str(port))


def _is_free(host: str, port: int) -> bool:
    with suppress(OSError):
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        return True
    return False
