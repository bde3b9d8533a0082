"""TCP from the tests into a network namespace that has no route to them.

A socket stays in the namespace where it was made, so the cluster hands out new sockets over a Unix
socket, the door, and the tests connect them.
"""

import logging
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

log = logging.getLogger(__name__)

Address = tuple[str, int]


def serve_door(channel: socket.socket) -> None:
    """The cluster's side. Says that the cluster is up, then answers until the tests hang up."""
    channel.sendall(b"!")
    while family := channel.recv(1):
        with socket.socket(family[0]) as inside:
            socket.send_fds(channel, [b"!"], [inside.fileno()])


class Door:
    """The tests' side."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._lock = threading.Lock()

    def wait_until_open(self, timeout: float) -> None:
        self._channel.settimeout(timeout)
        if not self._channel.recv(1):
            raise ConnectionError("it exited")

    def connect(self, address: Address) -> socket.socket:
        family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        with self._lock:
            self._channel.sendall(bytes([family]))
            _, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        if not descriptors:
            raise ConnectionError("The test cluster has exited.")
        connection = socket.socket(fileno=descriptors[0])
        try:
            connection.settimeout(10)
            connection.connect(address)
        except OSError:
            connection.close()
            raise
        connection.settimeout(None)
        return connection


@contextmanager
def tunnel(door: Door, destination: Callable[[], Address]) -> Iterator[int]:
    """Listens on loopback, relays each connection to `destination()`, and yields the port."""

    def relay(client: socket.socket) -> None:
        with client:
            try:
                server = door.connect(destination())
            except OSError as error:
                log.warning("Dropped a forwarded connection: %s", error)
                return
            with server:
                upload = threading.Thread(target=_copy, args=(client, server), daemon=True)
                upload.start()
                _copy(server, client)
                # Wakes the upload, which would otherwise wait for as long as the client stays.
                with suppress(OSError):
                    client.shutdown(socket.SHUT_RD)
                upload.join(10)

    def accept() -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        acceptor = threading.Thread(target=accept, daemon=True)
        acceptor.start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            acceptor.join(10)


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
