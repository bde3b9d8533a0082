"""POST /v1/audio/speech"""

from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal, cast

from aiohttp import web
from msgspec import Meta, Struct

from omnistage.chunks import Audio, Text
from omnistage.gateway.audio_out import CONTENT_TYPES, AudioEncoder, AudioFormat
from omnistage.gateway.bodies import parse, read_json
from omnistage.gateway.chat_body import Speed
from omnistage.gateway.chat_reply import usage_of
from omnistage.gateway.errors import invalid
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, Ask
from omnistage.gateway.replies import EVENT_STREAM, event, stream_reply
from omnistage.routing.answer import Answer
from omnistage.transport.codec import TEXT, to_chunk
from omnistage.transport.messages import End


class SpeechBody(Struct, forbid_unknown_fields=True):
    input: Annotated[str, Meta(min_length=1, max_length=100_000)]
    model: str | None = None
    voice: str | None = None
    speed: Speed | None = None
    instructions: str | None = None
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio", "sse"] | None = None
    stream: bool | None = None
    stage_params: dict[str, dict[str, Any]] = {}

    @property
    def streamed(self) -> bool:
        """WAV and FLAC begin with their length, so they are sent whole unless a stream is asked for."""
        if self.stream_format or self.stream is not None:
            return bool(self.stream_format or self.stream)
        return self.response_format not in ("wav", "flac")


async def speech(request: web.Request) -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    body = parse(await read_json(request), SpeechBody)
    pipeline.model_named(body.model)
    plan = pipeline.plan_route("speech", TEXT)
    if body.instructions and all(step.node.role == "speech" for step in plan):
        raise invalid("instructions", "this voice takes no instructions", "unsupported_parameter")
    settings = {"voice": body.voice, "speed": body.speed, "instructions": body.instructions}
    ask = Ask(
        id=request[REQUEST_ID],
        plan=plan,
        chunks=[Text(body.input)],
        streamed=body.streamed,
        settings={"speech": {name: value for name, value in settings.items() if value}},
        stage_params=body.stage_params,
    )
    content_type = CONTENT_TYPES[body.response_format]
    with pipeline.run(ask) as run:
        parts = _encoded(run.answer, AudioEncoder(body.response_format, body.streamed))
        if body.stream_format == "sse":
            return await stream_reply(request, EVENT_STREAM, _events(run.answer, parts))
        if body.streamed:
            return await stream_reply(request, content_type, parts)
        return web.Response(body=b"".join([part async for part in parts]), content_type=content_type)


async def _encoded(answer: Answer, encoder: AudioEncoder) -> AsyncGenerator[bytes, None]:
    while batches := await answer.read():
        chunks = [cast(Audio, to_chunk(record, output)) for output, records in batches for record in records]
        if part := await encoder.add(chunks):
            yield part
    if part := await encoder.finish():
        yield part


async def _events(answer: Answer, parts: AsyncGenerator[bytes, None]) -> AsyncGenerator[bytes, None]:
    async with aclosing(parts):
        async for part in parts:
            yield event({"type": "speech.audio.delta", "audio": b64encode(part).decode()})
    usage = usage_of(answer.end_of("audio") or End())
    tokens = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
    yield event({"type": "speech.audio.done", "usage": tokens | {"total_tokens": usage["total_tokens"]}})
