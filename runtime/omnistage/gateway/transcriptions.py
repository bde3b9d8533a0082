"""POST /v1/audio/transcriptions"""

from collections.abc import AsyncGenerator
from math import ceil
from typing import Annotated, Any, Literal, cast

from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import Meta, Struct

from omnistage.chunks import Chunk, Text
from omnistage.gateway.bodies import MAX_BODY_BYTES, check_length, parse, too_large
from omnistage.gateway.errors import invalid
from omnistage.gateway.media_in import decode_audio, decoded
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, Ask, Pipeline
from omnistage.gateway.replies import EVENT_STREAM, event, json_reply, stream_reply
from omnistage.routing.answer import Answer
from omnistage.transport.codec import AUDIO, to_chunk

_MAX_FIELDS = 64


class TranscriptionBody(Struct, forbid_unknown_fields=True):
    model: str | None = None
    language: Annotated[str, Meta(max_length=32)] | None = None
    prompt: Annotated[str, Meta(max_length=100_000)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    response_format: Literal["json", "text"] = "json"
    stream: bool = False


async def transcriptions(request: web.Request) -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    plan = pipeline.plan_route("transcription", AUDIO)
    file, fields = await _read_form(request)
    body = parse(fields, TranscriptionBody, from_form=True)
    pipeline.model_named(body.model)
    audio = await decoded(decode_audio, file, "file")
    settings = {"language": body.language, "prompt": body.prompt, "temperature": body.temperature}
    ask = Ask(
        id=request[REQUEST_ID],
        plan=plan,
        chunks=[audio],
        streamed=body.stream,
        settings={"transcription": {name: value for name, value in settings.items() if value is not None}},
    )
    with pipeline.run(ask) as run:
        if body.stream:
            return await stream_reply(request, EVENT_STREAM, _events(run.answer))
        text = "".join([piece async for piece in _pieces(run.answer)])
    if body.response_format == "text":
        return web.Response(text=text + "\n")
    return json_reply({"text": text, "usage": {"type": "duration", "seconds": ceil(audio.seconds)}})


async def transcribe(pipeline: Pipeline, id_: str, audio: Chunk, stage_params: dict[str, Any]) -> str:
    plan = pipeline.plan_route("transcription", AUDIO)
    with pipeline.run(
        Ask(id=id_, plan=plan, chunks=[audio], streamed=False, stage_params=stage_params)
    ) as run:
        return "".join([piece async for piece in _pieces(run.answer)])


async def _pieces(answer: Answer) -> AsyncGenerator[str, None]:
    while batches := await answer.read():
        chunks = (to_chunk(record, output) for output, records in batches for record in records)
        yield "".join(cast(Text, chunk).text for chunk in chunks)


async def _events(answer: Answer) -> AsyncGenerator[bytes, None]:
    pieces = []
    async for piece in _pieces(answer):
        pieces.append(piece)
        yield event({"type": "transcript.text.delta", "delta": piece})
    yield event({"type": "transcript.text.done", "text": "".join(pieces)})


async def _read_form(request: web.Request) -> tuple[bytes, dict[str, Any]]:
    """In memory, since a pod's file system may be read-only."""
    check_length(request)
    if request.content_type != "multipart/form-data":
        raise invalid(None, "the body must be multipart/form-data, with the audio in the field `file`")
    parts: dict[str, bytes] = {}
    size = count = 0
    try:
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or not part.name or (count := count + 1) > _MAX_FIELDS:
                raise ValueError("a part has no name, or there are too many")
            blocks = []
            while block := await part.read_chunk(1 << 18):
                if (size := size + len(block)) > MAX_BODY_BYTES:
                    raise too_large()
                blocks.append(block)
            parts[part.name] = b"".join(blocks)
        file = parts.pop("file", None)
        fields = {name: value.decode() for name, value in parts.items() if value}
    except (ValueError, AssertionError, KeyError, RuntimeError, HttpProcessingError) as error:
        raise invalid(None, f"the form is malformed: {str(error)[:200]}") from None
    if file is None:
        raise invalid("file", "this parameter is required", "missing_required_parameter")
    return file, fields
