"""API keys: every line of every file in a folder, as a mounted Secret is. They follow its changes."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import Annotated

import webencodings
from aiohttp import web
from msgspec import DecodeError, Meta, Struct, json

from omnistage.gateway.pipeline import CLIENT
from omnistage.routing.failure import Failure
from omnistage.routing.fair_queue import Client
from omnistage.spec.configs import API_KEYS_VARIABLE

logger = logging.getLogger(__name__)
_FRESH_SECONDS = 1


class _Line(Struct, forbid_unknown_fields=True, rename="camel"):
    key: Annotated[str, Meta(pattern=r"\S")]
    name: Annotated[str, Meta(max_length=128)] = ""
    max_concurrency: Annotated[int, Meta(ge=1)] | None = None
    priority: int = 0


class Key(Struct, frozen=True):
    digest: bytes
    client: Client
    """Keys of one name are one client, so that a rotation doubles no share."""
    max_concurrency: int | None = None


_ANYONE = Key(b"", Client())


class Keys:
    def __init__(self) -> None:
        path = os.environ.get(API_KEYS_VARIABLE)
        self.required = bool(path)
        self._path = Path(path or "")
        self._keys: dict[bytes, Key] = {} if path else {b"": _ANYONE}
        self._texts: dict[str, bytes] | None = None
        self._read_at = -float("inf")
        self._active: Counter[str] = Counter()

    def check(self, authorization: str | None) -> Key:
        """Takes the header's value. With a path that holds no key, nobody gets in."""
        if not self.required:
            return _ANYONE
        return self.with_digest(_digest(bearer(authorization)))

    def with_digest(self, digest: bytes) -> Key:
        if key := self.current().get(digest):
            return key
        raise Failure(401, "send a valid API key, as `Authorization: Bearer KEY`", code="invalid_api_key")

    def current(self) -> dict[bytes, Key]:
        if self.required and monotonic() - self._read_at > _FRESH_SECONDS:
            self._read()
        return self._keys

    @contextmanager
    def using(self, key: Key) -> Iterator[None]:
        """For one request or session. What it runs is queued and counted as this key's."""
        if key.max_concurrency and self._active[key.client.id] >= key.max_concurrency:
            message = f"this key has {key.max_concurrency} requests under way already; try again later"
            raise Failure(429, message, code="key_limit")
        token = CLIENT.set(key.client)
        try:
            with self.counting(key):
                yield
        finally:
            CLIENT.reset(token)

    @contextmanager
    def counting(self, key: Key) -> Iterator[None]:
        """Also for a job, which outlasts the request that was let in for it."""
        self._active[key.client.id] += 1
        try:
            yield
        finally:
            self._active[key.client.id] -= 1
            if not self._active[key.client.id]:
                del self._active[key.client.id]

    def _read(self) -> None:
        self._read_at = monotonic()
        try:
            files = sorted(self._path.iterdir()) if self._path.is_dir() else [self._path]
            texts = {f.name: f.read_bytes() for f in files if not f.name.startswith("..") and f.is_file()}
        except OSError as error:  # caught in the middle of a rotation
            logger.warning("cannot read the API keys, and keeping the last ones: %s", error)
            return
        if texts != self._texts:
            self._texts = texts
            self._keys = {key.digest: key for name, text in texts.items() for key in _keys_in(name, text)}
            if not self._keys:
                logger.warning("%s holds no API key, so every request is refused", self._path)


def bearer(authorization: str | None) -> str:
    scheme, _, key = (authorization or "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


def _keys_in(file: str, content: bytes) -> Iterator[Key]:
    lines = webencodings.decode(content, webencodings.UTF8)[0].splitlines()
    for number, text in enumerate(map(str.strip, lines), 1):
        try:
            line = json.decode(text, type=_Line) if text.startswith("{") else _Line(text)
        except DecodeError:  # whose message could quote the key
            shape = '{"key": "...", "name": "...", "maxConcurrency": 8, "priority": 0}'
            logger.error(
                "line %d of the API keys in %r lets nobody in: it is not like %s", number, file, shape
            )
            continue
        if text:
            digest = _digest(line.key)
            client = Client(f"name:{line.name}" if line.name else digest.hex(), line.name, line.priority)
            yield Key(digest, client, line.max_concurrency)


def _digest(key: str) -> bytes:
    """Looking up a digest tells nothing of a key through its timing."""
    return hashlib.sha256(key.strip().encode(errors="surrogatepass")).digest()


KEYS = web.AppKey("keys", Keys)
KEY = web.RequestKey("key", Key)
