"""The agent's client of the API server."""

import asyncio
import json
import logging
import ssl
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any, Self

import aiohttp

log = logging.getLogger(__name__)

Object = dict[str, Any]


def timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


class ApiError(Exception):
    """The API server refused a request, or with `status` 0, did not answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def transient(self) -> bool:
        return self.status in (0, 429) or self.status >= 500


class Api:
    def __init__(self, server: str, context: ssl.SSLContext) -> None:
        self._session = aiohttp.ClientSession(
            server,
            connector=aiohttp.TCPConnector(ssl=context),
            timeout=aiohttp.ClientTimeout(total=30),
            read_bufsize=4 << 20,  # a watch sends a whole object as one line
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def request(self, method: str, path: str, body: Object | None = None) -> Object:
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        try:
            async with self._session.request(
                method, path, json=body, headers={"Content-Type": kind}
            ) as reply:
                is_json = reply.content_type == "application/json"
                answer: Object = await reply.json() if is_json else {"message": await reply.text()}
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ApiError(0, f"{method} {path}: {error!r}") from error
        if not reply.ok:
            raise ApiError(reply.status, answer.get("message", ""))
        return answer

    async def insist(self, method: str, path: str, body: Object | None = None) -> Object:
        """Like `request`, but outlasts a restart of the API server."""
        async with asyncio.timeout(300):
            while True:
                try:
                    return await self.request(method, path, body)
                except ApiError as error:
                    if not error.transient:
                        raise
                await asyncio.sleep(0.5)

    async def wait_for(self, path: str) -> None:
        async with asyncio.timeout(90):
            while True:
                try:
                    await self.request("GET", path)
                    return
                except ApiError:
                    await asyncio.sleep(0.2)

    async def follow(self, path: str) -> AsyncIterator[tuple[Object, bool]]:
        """Yields each object of a collection, and again at each change, with whether it still exists."""
        known: dict[str, Object] = {}
        while True:
            try:
                listing = await self.request("GET", path)
                before, known = known, {item["metadata"]["uid"]: item for item in listing["items"]}
                for uid, item in (before | known).items():
                    yield item, uid in known
                async for event in self._watch(path, listing["metadata"]["resourceVersion"]):
                    item, exists = event["object"], event["type"] != "DELETED"
                    known[item["metadata"]["uid"]] = item
                    if not exists:
                        del known[item["metadata"]["uid"]]
                    yield item, exists
            except (ApiError, aiohttp.ClientError, TimeoutError) as error:
                log.warning("Lost the watch on %s: %r", path, error)
            await asyncio.sleep(0.5)

    async def _watch(self, path: str, version: str) -> AsyncIterator[Object]:
        query = {"watch": "true", "resourceVersion": version, "timeoutSeconds": "600"}
        timeout = aiohttp.ClientTimeout(total=630)
        async with self._session.get(path, params=query, timeout=timeout, raise_for_status=True) as reply:
            async for line in reply.content:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                yield event
