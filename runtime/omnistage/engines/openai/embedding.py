"""`task: embedding`: a request for each text."""

from collections.abc import AsyncGenerator
from typing import Any

from omnistage.chunks import Chunk, Data
from omnistage.engine import Request, Usage
from omnistage.engines.openai.server import Server
from omnistage.engines.texts import texts_in
from omnistage.sampling import EMBEDDING_SETTINGS

SETTINGS = EMBEDDING_SETTINGS


async def embed(server: Server, request: Request, fields: dict[str, Any]) -> AsyncGenerator[Chunk, None]:
    tokens = 0
    async for text in texts_in(request.input):
        body = fields | {"input": text, "encoding_format": "float"}
        async with server.post(request, "/embeddings", body) as response:
            answers = [answer async for answer in server.events(response)]
        match answers:
            case [{"data": [{"embedding": list(vector)}]} as answer]:
                tokens += (answer.get("usage") or {}).get("prompt_tokens", 0)
                yield Data(vector)
            case _:
                raise server.fault("sent something other than one embedding")
    request.finish(usage=Usage(tokens))
