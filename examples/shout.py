from collections.abc import AsyncIterator

from omnistage import Engine, Request, Text


class Shout(Engine):
    deterministic = True

    def __init__(self, suffix: str = "") -> None:
        self.suffix = suffix

    async def generate(self, request: Request) -> AsyncIterator[Text]:
        async for chunk in request.input:
            yield Text(chunk.text.upper())
        yield Text(self.suffix)
