"""A connector's end of the worker's socket: it says who it is, and raw bytes follow."""

import socket
import struct

from msgspec import Struct, json

from omnistage.transport.addresses import split_address

LENGTH = struct.Struct("!H")
BLOCK_RANGE = struct.Struct("!II")
"""A worker asks a `prefill` rank for its blocks from the one up to the other."""
BUFFER_BYTES = 4 << 20
IPC = "ipc"
"""The key in a connector's extra config of the socket's path, or with `nodes` of its `host:port`."""


class Handshake(Struct):
    transfer_id: str
    """The request's, which only the worker and its engine know."""
    rank: int = 0
    layout: str = ""
    first: int = 0
    """The first block that the rank lacks."""
    name: str = ""
    shape: tuple[int, ...] = ()


def open_socket(path: str) -> tuple[socket.socket, str | tuple[str, int]]:
    """And the address to bind or connect it to."""
    if path.startswith("/"):
        return socket.socket(socket.AF_UNIX), path
    host, port = split_address(path)
    return socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET), (host, port)


def widen(line: socket.socket) -> None:
    if line.family == socket.AF_UNIX:
        line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, BUFFER_BYTES)
    else:  # TCP sizes its own buffers
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def call(path: str, handshake: Handshake) -> socket.socket:
    """It has no time-out: the worker hangs up when the request ends, and a request has a deadline."""
    line, address = open_socket(path)
    try:
        widen(line)
        line.connect(address)
        line.sendall(LENGTH.pack(len(text := json.encode(handshake))) + text)
    except OSError:
        line.close()
        raise
    return line


def receive_into(line: socket.socket, buffer: memoryview) -> int:
    """How many bytes came: all, unless the worker hung up."""
    filled = 0
    while filled < len(buffer) and (count := line.recv_into(buffer[filled:], 0, socket.MSG_WAITALL)):
        filled += count
    return filled
