"""`omnistage.testing.run`"""

import numpy as np
import pytest

from omnistage import Data, Engine, RequestError, StageError, Tensors, Text, Usage
from omnistage.testing import run


class Upper(Engine):
    def __init__(self):
        self.life = []

    async def setup(self):
        self.life.append("setup")

    def generate(self, request):
        for chunk in request.input:
            if chunk.text == "refuse":
                raise RequestError("no", status=422, param="input")
            if chunk.text == "break":
                raise KeyError("mine")
            yield Text(chunk.text.upper() + request.params.get("end", ""))
        request.finish("stop", Usage(1, 2))

    async def close(self):
        self.life.append("close")


class Agent(Engine):
    async def generate(self, request):
        first = request.call("a", request.input, params={"end": "!"})
        second = request.call("b", first, params={"end": "?"})
        try:
            async for chunk in second:
                yield chunk
        except StageError as error:
            yield Text(f"{error.stage} failed")
        else:
            yield Data(second.usage.completion_tokens)


async def test_it_returns_the_chunks_between_setup_and_close():
    engine = Upper()
    assert await run(engine, Text("a"), Text("b"), params={"end": "."}) == [Text("A."), Text("B.")]
    assert engine.life == ["setup", "close"]
    assert await run(engine, messages=[{"role": "user", "content": "c"}]) == [Text("C")]


async def test_calls_run_on_the_engines_that_are_named():
    calls = {"a": Upper(), "b": Upper()}
    assert await run(Agent(), Text("x"), calls=calls) == [Text("X!?"), Data(2)]
    assert await run(Agent(), Text("break"), calls=calls) == [Text("a failed")]
    with pytest.raises(ValueError, match="does not list 'b'"):
        await run(Agent(), Text("x"), calls={"a": Upper()})
    with pytest.raises(ValueError, match="does not list 'a'"):
        await run(Agent(), Text("x"))


async def test_what_the_engine_raises_is_raised():
    with pytest.raises(KeyError, match="mine"):
        await run(engine := Upper(), Text("break"))
    assert engine.life == ["setup", "close"]
    with pytest.raises(RequestError) as refused:
        await run(engine, Text("refuse"))
    assert (refused.value.status, refused.value.param) == (422, "input")


async def test_chunks_come_from_their_sources_and_cross_the_real_codec():
    class Join(Engine):
        async def generate(self, request):
            async for chunk in request.inputs["encode"]:
                yield Data([chunk.source, float(chunk.tensors["x"].sum()), request.messages[-1]["content"]])
            yield "plain" if request.params else Text("done")

    chunks = Text("q"), Tensors({"x": np.ones(100_000)}, source="encode")
    assert await run(Join(), *chunks) == [Data(["encode", 100_000, "q"]), Text("done")]
    with pytest.raises(TypeError, match="a stage yields chunks"):
        await run(Join(), *chunks, params={"wrong": True})
