"""Proof that a peer belongs to the pipeline, checked by ZMQ before any frame of its own is read."""

import hmac
import socket
import threading
from dataclasses import dataclass, field
from typing import Any

import zmq
from zmq.utils import z85

from omnistage.transport.addresses import split_address


@dataclass(frozen=True)
class Credentials:
    """The secret itself never travels.

    Without encryption, a dialer's password holds for the one address that it dials. A stranger who has
    inherited a pod's address so learns nothing that another pod accepts, and cannot answer the nonce.
    """

    pipeline: str
    secret: bytes = field(repr=False)
    encrypt: bool = False

    def proof(self, nonce: bytes) -> bytes:
        return self._derive(b"welcome", nonce)

    @property
    def signing_key(self) -> bytes:
        """For what one gateway gives to a client, and any takes back."""
        return self._derive(b"signing", b"")

    def group_token(self, group: str) -> str:
        """What a follower shows its leader. It opens no other replica, and no stream."""
        return self._derive(b"group", group.encode()).hex()

    def present(self, dealer: zmq.Socket[Any], address: str) -> None:
        if self.encrypt:
            dealer.curve_secretkey = self._curve_key(b"dialer")
            dealer.curve_publickey = zmq.curve_public(self._curve_key(b"dialer"))
            dealer.curve_serverkey = zmq.curve_public(self._curve_key(b"listener"))
        else:
            dealer.plain_username = address.encode()
            dealer.plain_password = self._password(address.encode())

    def demand(self, router: zmq.Socket[Any]) -> None:
        """Call it before `bind`, once for each context."""
        router.zap_domain = b"omnistage"
        if self.encrypt:
            router.curve_secretkey = self._curve_key(b"listener")
            router.curve_server = True
        else:
            router.plain_server = True
        judge = router.context.socket(zmq.REP)
        judge.bind("inproc://zeromq.zap.01")
        # In a thread, so that a peer can connect while an engine blocks the loop.
        threading.Thread(target=self._judge, args=(judge,), name="credentials", daemon=True).start()

    def _judge(self, judge: zmq.Socket[Any]) -> None:
        try:
            while True:
                version, number, _, _, _, mechanism, *shown = judge.recv_multipart()
                status = b"200" if self._admits(mechanism, shown) else b"400"
                judge.send_multipart([version, number, status, b"", b"", b""])
        except zmq.ContextTerminated:
            judge.close(0)

    def _admits(self, mechanism: bytes, shown: list[bytes]) -> bool:
        if self.encrypt:
            key = z85.decode(zmq.curve_public(self._curve_key(b"dialer")))
            return mechanism == b"CURVE" and hmac.compare_digest(shown[0], key)
        return (
            mechanism == b"PLAIN"
            and hmac.compare_digest(shown[1], self._password(shown[0]))
            and _is_ours(split_address(shown[0].decode())[0])
        )

    def _password(self, address: bytes) -> bytes:
        return self._derive(b"password", address).hex().encode()

    def _curve_key(self, side: bytes) -> bytes:
        key: bytes = z85.encode(self._derive(b"curve", side))
        return key

    def _derive(self, purpose: bytes, subject: bytes) -> bytes:
        return hmac.digest(self.secret, b"\0".join([self.pipeline.encode(), purpose, subject]), "sha256")


def _is_ours(host: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            trial.bind((host, 0))
    except OSError:
        return False
    return True
