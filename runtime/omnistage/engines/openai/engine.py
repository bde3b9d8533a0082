"""The settings that go to the server, and the task that sends them."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from omnistage.chunks import Chunk
from omnistage.engine import Engine, Request, RequestError
from omnistage.engines.openai import chat, embedding, speech, transcription
from omnistage.engines.openai.descriptor import OpenaiSource
from omnistage.engines.openai.server import Server
from omnistage.spec.stage import Stage

_TASKS = {
    "chat": (chat.SETTINGS, chat.answer),
    "embedding": (embedding.SETTINGS, embedding.embed),
    "speech": (speech.SETTINGS, speech.speak),
    "transcription": (transcription.SETTINGS, transcription.transcribe),
}


class OpenaiEngine(Engine):
    _server: Server | None = None

    def __init__(self, source: OpenaiSource, stage: Stage) -> None:
        self._source, self._name = source, stage.name
        settings, self._task = _TASKS[source.task]
        self._settings = settings | stage.params.keys()
        """With any other, a client could spend the stage's key on what the pipeline does not offer."""

    async def setup(self) -> None:
        self._server = Server(self._source.base_url, self._name)

    async def generate(self, request: Request) -> AsyncIterator[Chunk]:
        assert self._server
        settings = {name: value for name, value in request.params.items() if value is not None}
        for name in settings.keys() - self._settings:
            message = f"{name[:70]} is not a setting of this stage"
            raise RequestError(message, param=name[:70], code="unsupported_parameter")
        async with aclosing(
            self._task(self._server, request, settings | {"model": self._source.model})
        ) as chunks:
            async for chunk in chunks:
                yield chunk

    async def close(self) -> None:
        if self._server:
            await self._server.close()
