"""The one HTTP client for every contender: a streamed chat completion."""

import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp


def new_session() -> aiohttp.ClientSession:
    limits = aiohttp.ClientTimeout(total=600)
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=limits, raise_for_status=True, read_bufsize=16 << 20
    )


async def deltas(session: aiohttp.ClientSession, url: str, content: Any, **fields: Any) -> AsyncIterator[Any]:
    body = {"messages": [{"role": "user", "content": content}], "stream": True, **fields}
    async with session.post(f"{url}/v1/chat/completions", json=body) as response:
        rest = b""
        async for block in response.content.iter_any():
            *events, rest = (rest + block).split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]":
                    yield json.loads(event[6:])["choices"][0]["delta"]


async def texts(session: aiohttp.ClientSession, url: str, content: Any, **fields: Any) -> AsyncIterator[str]:
    async for delta in deltas(session, url, content, **fields):
        if text := delta.get("content"):
            yield text
