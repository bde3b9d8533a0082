"""The folder that a pipeline's gateways share. A file in it is whole, or not there."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from secrets import token_hex
from typing import TypeVar

from aiohttp import web
from msgspec import DecodeError, Struct, json

from omnistage.gateway.server.tasks import in_thread
from omnistage.routing.failure import Failure
from omnistage.spec.configs import DATA_VARIABLE

VERSION = 1
"""Of all that is stored. docs/api.md has the formats."""

Result = TypeVar("Result")


class Stored(Struct, kw_only=True):
    version: int = VERSION


Record = TypeVar("Record", bound=Stored)


class Storage:
    def __init__(self, pipeline: str) -> None:
        root = os.environ.get(DATA_VARIABLE)
        self.exists = bool(root)
        self._folder = Path(root or "", pipeline)

    async def use(self, kind: str, work: Callable[[Path], Result]) -> Result:
        """`work` gets the folder for things of that kind, in a thread. The folder may not exist yet."""
        if not self.exists:
            message = f"{kind} are stored: set `gateway.storage`, or give `omnistage up` a --data-dir"
            raise Failure(404, message, code="route_not_served")
        try:
            return await in_thread(lambda: work(self._folder / kind))
        except OSError as error:
            message = f"the gateway's storage cannot be used: {error.strerror}"
            raise Failure(503, message, code="storage_failed") from error


def write(file: Path, *pieces: bytes | memoryview) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    unfinished = file.with_name(f".{token_hex(8)}")
    try:
        with unfinished.open("wb") as opened:
            opened.writelines(pieces)
            opened.flush()
            os.fsync(opened.fileno())
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def read(file: Path, shape: type[Record]) -> Record | None:
    """Its first line."""
    with suppress(FileNotFoundError), file.open("rb") as opened:
        return parse(file, opened.readline(), shape)
    return None


def parse(file: Path, line: bytes, shape: type[Record]) -> Record:
    try:
        if json.decode(line, type=Stored).version <= VERSION:
            return json.decode(line, type=shape)
        why = "a later release wrote it"
    except DecodeError:
        why = "it is damaged"
    raise Failure(500, f"the stored file {file.name} cannot be read: {why}", code="storage_failed")


STORAGE = web.AppKey("storage", Storage)
