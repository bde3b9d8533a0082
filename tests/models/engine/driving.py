import os
from contextlib import asynccontextmanager
from dataclasses import dataclass
from unittest import mock

from omnistage import Request, Text
from omnistage.engines.torch_arrays import TorchArrays
from omnistage.engines.vllm.descriptor import VllmSource
from omnistage.engines.vllm.engine import VllmEngine
from omnistage.transport.codec import to_chunk, to_record
from tests.models.examples import CHAT_MODEL

FLAGS = {
    "dtype": "float32",
    "enforce-eager": True,
    "kv-cache-memory-bytes": 2**27,
    "max-model-len": 1024,
    "max-num-seqs": 4,
}
FRANCE = "What is the capital of France?"


@asynccontextmanager
async def running(role=None, model=CHAT_MODEL, **flags):
    fields = {"minPromptTokens": 3} if role == "prefill" else {}
    engine = VllmEngine(VllmSource(model=model, role=role, args=FLAGS | flags, **fields))
    try:
        with mock.patch.dict(os.environ):
            await engine.setup()
        yield engine
    finally:
        await engine.close()


def sent(chunk, source):
    """As the next stage gets it."""
    return to_chunk(to_record(chunk, TorchArrays()), source, TorchArrays())


def request(text=FRANCE, *more, resumed=(), **params):
    """`more` holds further chunks of the input, or async iterators of them."""

    async def chunks():
        if text:
            yield Text(text, source="request")
        for item in more:
            if hasattr(item, "__aiter__"):
                async for chunk in item:
                    yield chunk
            else:
                yield item

    params = {"temperature": 0, "max_tokens": 12, **params}
    return Request(id="test", input=chunks(), params=params, resumed=resumed)


@dataclass
class Answer:
    chunks: list
    reason: str
    usage: object

    @property
    def text(self):
        return "".join(chunk.text for chunk in self.chunks if isinstance(chunk, Text))

    @property
    def ids(self):
        return [token for chunk in self.chunks for token in getattr(chunk, "token_ids", ())]


async def ask(engine, *arguments, source="stage", **params):
    asked = request(*arguments, **params)
    chunks = [sent(chunk, source) async for chunk in engine.generate(asked)]
    return Answer(chunks, asked.finish_reason, asked.usage)


def prompt_of(length, start=1000):
    return list(range(start, start + length))
