"""POST /v1/audio/speech, and vLLM-Omni's /v1/audio/generate for sounds that a text describes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal, cast

from aiohttp import web
from msgspec import Meta

from omnistage.chunks import Audio, Text
from omnistage.gateway.media.audio_out import CONTENT_TYPES, AudioEncoder, AudioFormat, in_base64
from omnistage.gateway.media.urls import FETCHER, is_inline
from omnistage.gateway.openai.fields import ForStages, Name, Prose, Speed, VoiceId, voice_name
from omnistage.gateway.openai.image_fields import Guidance, Steps
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.openai.uploaded_voices import reference_audio
from omnistage.gateway.openai.voices import VOICES
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, PipelineRequest, honoured
from omnistage.gateway.reading import Reading
from omnistage.gateway.server.bodies import read_json
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.server.replies import (
    EVENT_STREAM,
    Piece,
    event_pieces,
    stream_reply,
    usage_of,
    whole_reply,
)
from omnistage.routing.answer import Answer
from omnistage.sampling import Count, Natural, Seed
from omnistage.transport.codec import TEXT, to_chunk
from omnistage.transport.messages import End

MAX_CHARACTERS = 100_000
_OPUS_RATES = (8000, 16_000, 24_000, 48_000)


class SpeechSettings(ForStages, kw_only=True):
    voice: Name | VoiceId | None = None
    speed: Speed | None = None
    instructions: Prose | None = None
    response_format: AudioFormat | None = None
    stream_format: Literal["audio", "sse"] | None = None

    # vLLM-Omni's.
    stream: bool | None = None
    speaker: Name | None = None
    sample_rate: Literal[8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000] | None = None
    language: Name | None = None
    task_type: Name | None = None
    ref_audio: str | None = None
    ref_text: Prose | None = None
    x_vector_only_mode: bool | None = None
    speaker_embedding: Annotated[list[float], Meta(max_length=8192)] | None = None
    max_new_tokens: Count | None = None
    seed: Seed | None = None
    initial_codec_chunk_frames: Natural | None = None
    non_streaming_mode: bool | None = None
    extra_params: dict[str, Any] | None = None
    audio_length: Annotated[float, Meta(gt=0, le=3600)] | None = None
    audio_start: Annotated[float, Meta(ge=0, le=3600)] | None = None
    negative_prompt: Prose | None = None
    num_inference_steps: Steps | None = None
    guidance_scale: Guidance | None = None

    def __post_init__(self) -> None:
        self.instructions, self.voice = self.instructions or None, self.voice or self.speaker
        if self.response_format == "opus" and self.sample_rate not in (None, *_OPUS_RATES):
            raise invalid("sample_rate", f"opus has one of {', '.join(map(str, _OPUS_RATES))}")

    def is_streamed(self, format_: AudioFormat) -> bool:
        """WAV and FLAC begin with their length, so they are sent whole unless a stream is asked for."""
        if self.stream_format or self.stream is not None:
            return bool(self.stream_format or self.stream)
        return format_ not in ("wav", "flac")


class SpeechBody(SpeechSettings, kw_only=True):
    input: Annotated[str, Meta(min_length=1, max_length=MAX_CHARACTERS)]


_FOR_THE_STAGE = (
    "speed",
    "instructions",
    *SpeechSettings.__struct_fields__[SpeechSettings.__struct_fields__.index("language") :],
)


async def generate_sound(request: web.Request) -> web.StreamResponse:
    return await speech(request, "wav")


async def speech(request: web.Request, usual: AudioFormat = "mp3") -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    body = parse_body(request, await read_json(request), SpeechBody)
    format_: AudioFormat = body.response_format or ("wav" if pipeline.like_vllm_omni else usual)
    streamed = body.is_streamed(format_)
    ask = await speech_request(request, body, body.input, request[REQUEST_ID], streamed, request[CLAIM])
    framing = body.stream_format or ("sse" if body.stream and pipeline.like_vllm_omni else "audio")
    async with pipeline.run(ask, request[CLAIM]) as run:
        parts = encoded(run, AudioEncoder(format_, streamed, body.sample_rate), request[CLAIM])
        if framing == "sse":
            events = _events(run.answer, parts, format_ if pipeline.like_vllm_omni else None)
            return await stream_reply(request, EVENT_STREAM, events)
        if streamed:
            return await stream_reply(request, CONTENT_TYPES[format_], parts)
        return whole_reply([piece async for part in parts for piece in part], CONTENT_TYPES[format_])


async def speech_request(
    request: web.Request, body: SpeechSettings, text: str, id_: str, streamed: bool, claim: Claim
) -> PipelineRequest:
    pipeline = request.app[PIPELINE]
    pipeline.model_named(body.model)
    plan = pipeline.plan_route("speech", TEXT)
    settings = body.given(*_FOR_THE_STAGE)
    voice = await request.app[VOICES].settings_for(voice_name(body.voice), claim)
    if body.ref_audio is not None:
        settings["ref_audio"] = await _reference(request, body.ref_audio, claim)
    if body.ref_audio or body.speaker_embedding:  # an uploaded voice's transcript is not this one's
        voice = {name: value for name, value in voice.items() if name == "voice"}
    honours = honoured(plan, {"speech": voice | settings})
    return body.ask(id=id_, plan=plan, chunks=[Text(text)], streamed=streamed, settings=honours)


async def _reference(request: web.Request, url: str, claim: Claim) -> str:
    """A stage never gets a URL to fetch."""
    content: str | bytes = url
    if not is_inline(url):
        (content,) = await request.app[FETCHER].fetch([(url, "ref_audio")], claim)
    return await reference_audio(content, "ref_audio", claim)


async def encoded(run: Reading, encoder: AudioEncoder, claim: Claim) -> AsyncGenerator[list[Piece], None]:
    while batches := await run.read():
        chunks = [cast(Audio, to_chunk(record, output)) for output, records in batches for record in records]
        if not run.run.spec.streamed:  # at a higher rate, the file can be larger than the stage's samples
            claim.take_for_answer(round(2 * encoder.rate * sum(chunk.seconds for chunk in chunks)))
        if part := await encoder.add(chunks):
            yield [part]
    if part := await encoder.finish():
        yield [part]


async def _events(
    answer: Answer, parts: AsyncGenerator[list[Piece], None], named_format: AudioFormat | None
) -> AsyncGenerator[list[Piece], None]:
    """vLLM-Omni names each event in a line of its own, and the format in each delta."""

    def typed(type_: str, **fields: Any) -> list[Piece]:
        return [
            f"event: {type_}\n".encode() if named_format else b"",
            *event_pieces({"type": type_, **fields}),
        ]

    beside = {"response_format": named_format} if named_format else {}
    async with aclosing(parts):
        async for (part,) in parts:
            yield typed("speech.audio.delta", audio=await in_base64(bytes(part)), **beside)
    usage = usage_of(answer.end_of("audio") or End())
    tokens = {"input_tokens": usage["prompt_tokens"], "output_tokens": usage["completion_tokens"]}
    yield typed("speech.audio.done", usage=tokens | {"total_tokens": usage["total_tokens"]})
