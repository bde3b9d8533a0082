"""Where an engine's processes hand payloads to their worker, and fetch those of the stage before.

Payloads come as often as tokens, so all share one connection. A KV cache that `prefill` hands to `decode` is
one large transfer, and has a line of its own: see `vllm/disaggregation/ipc.py`.
"""

from pathlib import Path

import zmq
import zmq.asyncio

from omnistage.engines.context import Node
from omnistage.transport.addresses import join_address

# From a connector.
PUT, LAST, WANT = b"put", b"last", b"want"
# To a connector.
HERE, LATER, FORGET = b"here", b"later", b"forget"


def leader_address(node: Node) -> str:
    return f"tcp://{join_address(node.leader, node.ports.connectors)}"


class IpcServer:
    def __init__(self, folder: Path, node: Node | None = None) -> None:
        """Only this user can enter `folder`."""
        self.address = leader_address(node) if node else f"ipc://{folder / 'ipc'}"
        self._socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.LINGER, 0)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # a connector is sent only what it has asked for
        self._socket.setsockopt(zmq.IPV6, "[" in self.address)
        self._socket.bind(self.address)

    async def receive(self) -> tuple[bytes, bytes, str, list[memoryview]]:
        """A connector, its verb, the key, and the payload if there is one."""
        connector, verb, key, *payload = await self._socket.recv_multipart(copy=False)
        return connector.bytes, verb.bytes, key.bytes.decode(), [frame.buffer for frame in payload]

    def send(self, connector: bytes, verb: bytes, key: str, *payload: memoryview) -> None:
        if not self._socket.closed:
            self._socket.send_multipart([connector, verb, key.encode(), *payload], copy=False)

    def close(self) -> None:
        self._socket.close()
