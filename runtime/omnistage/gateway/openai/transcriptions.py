"""POST /v1/audio/transcriptions and /v1/audio/translations"""

from collections.abc import AsyncGenerator
from math import ceil
from time import time
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, field

from omnistage.chunks import Chunk, Text
from omnistage.gateway.media.audio import decode_audio
from omnistage.gateway.media.decoding import decoded
from omnistage.gateway.openai.fields import Prose, Sampling
from omnistage.gateway.openai.subtitles import Transcript
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID
from omnistage.gateway.reading import Reading, values_of
from omnistage.gateway.server.budget import CLAIM
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.gateway.server.forms import missing, read_fields
from omnistage.gateway.server.replies import (
    DONE,
    EVENT_STREAM,
    JsonList,
    JsonText,
    Piece,
    answer_reply,
    event_pieces,
    stream_reply,
    usage_of,
    whole_reply,
)
from omnistage.gateway.server.tasks import in_thread
from omnistage.transport.codec import AUDIO, to_chunk
from omnistage.transport.messages import End


class TranscriptionBody(Sampling, kw_only=True):
    language: Annotated[str, Meta(max_length=32)] | None = None
    prompt: Prose | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["segment", "word"]] = field(default_factory=list)
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False
    # vLLM's. A client that sends one reads vLLM's events.
    stream_include_usage: bool | None = None
    stream_continuous_usage_stats: bool | None = None

    def __post_init__(self) -> None:
        if "word" in self.timestamp_granularities:
            raise unsupported("timestamp_granularities", "only `segment` is supported")
        if self.timestamp_granularities and not self.timed:
            raise invalid("timestamp_granularities", "it needs `response_format: verbose_json`")
        if self.stream and self.timed:
            raise unsupported("stream", f"{self.response_format} is not streamed; ask for json")

    @property
    def timed(self) -> bool:
        return self.response_format in ("verbose_json", "srt", "vtt")


async def translations(request: web.Request) -> web.StreamResponse:
    return await transcriptions(request, "translate")


async def transcriptions(request: web.Request, task: str = "transcribe") -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    plan = pipeline.plan_route("transcription", AUDIO)
    files, fields = await read_fields(request, "file")
    if not files:
        raise missing("file")
    file = files.pop()
    body = parse_body(request, fields, TranscriptionBody, from_form=True)
    model = pipeline.model_named(body.model)
    audio = await decoded(decode_audio, file, "file", request[CLAIM])
    chunks: list[Chunk] = [audio]
    seconds = audio.seconds
    request[CLAIM].hold(-len(file))
    del file, audio
    settings = (
        body.sampling() | body.given("language", "prompt") | ({"timestamps": True} if body.timed else {})
    )
    if task == "translate":
        settings["task"] = task
    ask = body.ask(
        id=request[REQUEST_ID],
        plan=plan,
        chunks=chunks,
        streamed=body.stream,
        settings={"transcription": settings},
    )
    async with pipeline.run(ask, request[CLAIM]) as run:
        if body.stream:
            of_vllm = pipeline.like_vllm_omni or body.given(
                "stream_include_usage", "stream_continuous_usage_stats"
            )
            kind = "translation.chunk" if task == "translate" else "transcription.chunk"
            head = {"id": f"{task}-{ask.id}", "object": kind, "created": int(time()), "model": model}
            events = _vllm_events(run, body, head) if of_vllm else _events(run)
            return await stream_reply(request, EVENT_STREAM, events)
        transcript, data = Transcript(seconds, body.language), JsonList()
        async for chunks in _transcript(run, data):
            transcript.add(chunks)
    if body.response_format == "text":
        return whole_reply([transcript.text.encode(), b"\n"], "text/plain; charset=utf-8")
    if body.response_format == "srt":
        return whole_reply([(await in_thread(transcript.srt)).encode()], "text/plain; charset=utf-8")
    if body.response_format == "vtt":
        return whole_reply([(await in_thread(transcript.vtt)).encode()], "text/vtt; charset=utf-8")
    details = transcript.details() | {"task": task} if body.timed else {}
    usage = {"type": "duration", "seconds": ceil(seconds)}
    return answer_reply({"text": transcript.text, **details, "usage": usage} | _shown(run, data))


async def _transcript(run: Reading, data: JsonList) -> AsyncGenerator[list[Chunk], None]:
    while batches := await run.read():
        for output, records in batches:
            if output == "data":
                data.extend(values_of(records))
            else:
                yield [to_chunk(record, output) for record in records]


def _shown(run: Reading, data: JsonList) -> dict[str, Any]:
    return {"data": data} if run.answer.has_data else {}


async def _pieces(run: Reading, data: JsonList) -> AsyncGenerator[str, None]:
    async for chunks in _transcript(run, data):
        if piece := "".join(chunk.text for chunk in chunks if isinstance(chunk, Text)):
            yield piece


async def _events(run: Reading) -> AsyncGenerator[list[Piece], None]:
    text, data = JsonText(), JsonList()
    async for piece in _pieces(run, data):
        text.add(piece)
        yield event_pieces({"type": "transcript.text.delta", "delta": piece})
    yield event_pieces({"type": "transcript.text.done", "text": text} | _shown(run, data))


async def _vllm_events(
    run: Reading, body: TranscriptionBody, head: dict[str, Any]
) -> AsyncGenerator[list[Piece], None]:
    data = JsonList()
    async for piece in _pieces(run, data):
        yield event_pieces(head | {"choices": [{"delta": {"content": piece}}]})
    end = run.answer.end_of("transcript") or End()
    last = {"delta": {"content": ""} | _shown(run, data), "finish_reason": end.reason or "stop"}
    yield event_pieces(head | {"choices": [last]})
    if body.stream_include_usage or body.stream_continuous_usage_stats:
        yield event_pieces(head | {"choices": [], "usage": usage_of(end)})
    yield [DONE]
