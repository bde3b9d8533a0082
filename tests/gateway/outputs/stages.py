from pathlib import Path

import numpy as np

from omnistage import Audio, Data, Engine, RequestError, Text, Usage, rpc


async def text_of(request):
    return "".join([chunk.text async for chunk in request.input])


class Listen(Engine):
    async def generate(self, request):
        async for _ in request.input:
            yield Text("in English" if request.params.get("task") == "translate" else "auf Deutsch")


class Think(Engine):
    async def generate(self, request):
        yield Data({"prompt_token_ids": [7, 8]})
        yield Text(f"You said {await text_of(request)}", token_ids=[1, 2])
        request.finish("stop", Usage(2, 2))

    @rpc
    def tokenize(self, prompt):
        if prompt == "refuse":
            raise RequestError("not that")
        return {"tokens": [10 // len(word) for word in prompt.split(" ")]}


class Speak(Engine):
    async def generate(self, request):
        await text_of(request)
        yield Audio(np.zeros(2400), 24_000)


class Count(Engine):
    async def generate(self, request):
        yield Data({"words": len((await text_of(request)).split())})
        request.finish("length", Usage(10))


class Audit(Engine):
    async def generate(self, request):
        text = await text_of(request)
        if text == "forbidden":
            raise RequestError("this is not stored")
        if file := request.params.get("file"):
            with Path(file).open("a") as log:
                print(text, file=log)
        yield Text("secret")


class Embed(Engine):
    async def generate(self, request):
        text = await text_of(request)
        yield Data("no vector" if text == "wrong" else [len(text), 0.5][: request.params.get("dimensions")])
        request.finish(usage=Usage(len(text)))
