"""Ports that one process must name before another listens on them."""

import socket

_reserved: list[socket.socket] = []


def reserve_port(host: str) -> int:
    """The kernel gives it to nobody who asks for any port, while this process lives. A server can name it."""
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    _reserved.append(holder)
    return int(holder.getsockname()[1])
