"""vLLM-Omni's connector, in an engine's process. Its worker holds the streams: see `ipc.py`."""

import threading
from time import monotonic
from typing import Any

import torch
import zmq
from vllm_omni.distributed.omni_connectors.connectors.base import OmniConnectorBase
from vllm_omni.distributed.omni_connectors.utils.serialization import OmniMsgpackEncoder

from omnistage.engines.staging import STAGED, as_bytes, staging_for
from omnistage.engines.vllm_omni.stage.ipc import FORGET, HERE, LAST, PUT, WANT

_ANSWER_SECONDS = 0.05
_SEND_MILLISECONDS = 30_000


class StagedEncoder(OmniMsgpackEncoder):  # type: ignore[misc]
    """vLLM-Omni's own bytes, for one payload.

    `put` runs in a thread of vLLM-Omni's, whose stream does not wait for the one that the model computes on.
    """

    def __init__(self) -> None:
        super().__init__()
        self._settled: set[torch.device] = set()

    def _encode_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.device.type not in STAGED or not tensor.numel():
            return super()._encode_tensor(tensor)
        staging = staging_for(tensor.device)
        if tensor.device not in self._settled:
            staging.wait(None)
            self._settled.add(tensor.device)
        with staging.copying():
            flat = as_bytes(tensor)
        described = super()._encode_tensor(torch.empty(0, dtype=tensor.dtype, device="cpu"))
        return described | {"shape": list(tensor.shape), "data": staging.download(flat).data}


class StreamConnector(OmniConnectorBase):  # type: ignore[misc]
    def __init__(self, config: dict[str, Any], address: str) -> None:
        self.config = config
        """The connector's `extra`, which holds some of the model's parameters."""
        self.stage_id = config.get("stage_id", -1)
        self._sending, self._receiving = threading.Lock(), threading.Lock()
        self._out, self._in = _dial(address), _dial(address)
        self._asked: dict[bytes, zmq.Frame | None] = {}

    def put(self, from_stage: str, to_stage: str, put_key: str, data: Any) -> tuple[bool, int, None]:
        payload = StagedEncoder().encode(data)
        with self._sending:
            self._out.send_multipart([LAST if _is_last(data) else PUT, put_key.encode(), payload], copy=False)
        return True, len(payload), None

    def get(
        self, from_stage: str, to_stage: str, get_key: str, metadata: Any = None
    ) -> tuple[Any, int] | None:
        """Called until it gives something. Only the first call for a key waits, to hear if it is there."""
        key = get_key.encode()
        with self._receiving:
            if key not in self._asked:
                self._asked[key] = None
                self._in.send_multipart([WANT, key])
                deadline = monotonic() + _ANSWER_SECONDS
                while (left := deadline - monotonic()) > 0 and self._in.poll(int(left * 1000) + 1):
                    if self._hear() == key:
                        break
            while self._asked.get(key) is None and self._in.get(zmq.EVENTS) == zmq.POLLIN | zmq.POLLOUT:
                self._hear()
            if (payload := self._asked.get(key)) is None:
                return None
            del self._asked[key]
        return self.deserialize_obj(payload.buffer), len(payload)

    def get_with_deadline(
        self, from_stage: str, to_stage: str, get_key: str, metadata: Any = None, *, deadline: float
    ) -> tuple[Any, int] | None:
        return self.get(from_stage, to_stage, get_key) if monotonic() < deadline else None

    def cleanup(self, request_id: str) -> None:
        """The worker frees what a request holds, however it ends."""

    def health(self) -> dict[str, Any]:
        return {"status": "healthy"}

    def close(self) -> None:
        with self._sending, self._receiving:
            self._out.close()
            self._in.close()

    def _hear(self) -> bytes:
        verb, name, *payload = self._in.recv_multipart(copy=False)
        key = name.bytes
        if verb.bytes == HERE:
            self._asked[key] = payload[0]
        elif verb.bytes == FORGET:
            self._asked.pop(key, None)
        return key


def _dial(address: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.SNDTIMEO, _SEND_MILLISECONDS)
    socket.setsockopt(zmq.IPV6, "[" in address)
    socket.connect(address)
    return socket


def _is_last(payload: Any) -> bool:
    meta = payload.get("meta") if isinstance(payload, dict) else getattr(payload, "meta", None)
    finished = meta.get("finished") if isinstance(meta, dict) else getattr(meta, "finished", None)
    return finished is not None and bool(finished.all() if hasattr(finished, "all") else finished)
