"""POST /v1/chat/completions"""

from functools import partial
from time import time

from aiohttp import web

from omnistage.gateway import openings
from omnistage.gateway.conversation import Conversation
from omnistage.gateway.media.urls import FETCHER
from omnistage.gateway.openai.chat_body import ChatBody, without_nesting
from omnistage.gateway.openai.chat_reply import ChatChoice
from omnistage.gateway.openai.choices import complete
from omnistage.gateway.openai.omni_reply import OmniChoice
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.openai.voices import VOICES
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, Pipeline, PipelineRequest
from omnistage.gateway.server.bodies import read_json
from omnistage.gateway.server.budget import CLAIM
from omnistage.gateway.server.errors import invalid
from omnistage.gateway.spoken_turns import SPOKEN_TURNS
from omnistage.routing.failure import Failure
from omnistage.routing.plan import showing_prompt
from omnistage.spec.base import CHAT_OUTPUTS, Output
from omnistage.transport.codec import AUDIO, mask_of


async def chat_completions(request: web.Request) -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    body = parse_body(request, without_nesting(await read_json(request)), ChatBody)
    model = pipeline.model_named(body.model)
    ask = await ask_for(request, body)
    body.check_echo(len(body.echoed))
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = {
        "id": f"chatcmpl-{body.request_id or ask.id}",
        "object": kind,
        "created": int(time()),
        "model": model,
    }
    shape = OmniChoice if pipeline.like_vllm_omni else ChatChoice
    return await complete(request, body, head, [ask], partial(shape, body, head))


async def ask_for(request: web.Request, body: ChatBody) -> PipelineRequest:
    app, pipeline = request.app, request.app[PIPELINE]
    affinity = openings.of_messages(body.messages, body.session(request.headers))
    conversation = Conversation(body.messages, pipeline.taps, request[CLAIM])
    outputs = _outputs(body, pipeline)
    plan = pipeline.plan_chat(mask_of(conversation.kinds), outputs)
    voice = await app[VOICES].settings_for(body.voice, request[CLAIM]) if "audio" in outputs else {}
    await conversation.fetch(app[FETCHER])
    if conversation.has_video and _takes_audio(pipeline, mask_of(conversation.kinds), outputs):
        await conversation.add_sound_tracks()
        plan = pipeline.plan_chat(mask_of(conversation.kinds), outputs)
    if asked := body.prompt_settings():
        plan = showing_prompt(plan, next(iter(asked)))
    settings = body.settings(plan, voice)
    chunks = await conversation.chunks()
    await conversation.read_earlier_turns(plan, app[SPOKEN_TURNS], body.stage_params, body.metadata or {})
    return body.ask(
        id=request[REQUEST_ID],
        plan=plan,
        chunks=chunks,
        streamed=body.stream,
        messages=conversation.for_stage,
        settings=settings,
        affinity=affinity,
    )


def _takes_audio(pipeline: Pipeline, kinds: int, outputs: tuple[Output, ...]) -> bool:
    try:
        return bool(pipeline.plan_chat(kinds | AUDIO, outputs))
    except Failure:
        return False


def _outputs(body: ChatBody, pipeline: Pipeline) -> tuple[Output, ...]:
    graph = pipeline.graph
    if body.modalities is None and pipeline.like_vllm_omni:
        body.modalities = [output for output in CHAT_OUTPUTS if output in graph.outputs] or None
    wanted: set[Output] = set(body.modalities or ["text"])
    if graph.sinks:
        if wanted == {"text"} and not graph.outputs.keys() & CHAT_OUTPUTS:
            wanted.clear()
        wanted.add("data")
    if "audio" in wanted:
        coded = body.audio and body.audio.format not in (None, "pcm16", "pcm")
        if body.stream and coded and not pipeline.like_vllm_omni:
            raise invalid("audio.format", "streamed audio is pcm16; ask for that, or do not stream")
        # The text is the audio's transcript, so it comes along where it costs nothing. A pipeline that only
        # speaks answers ["text", "audio"] too, since that is the one way to ask OpenAI's API for speech.
        text, audio = graph.outputs.get("text"), graph.outputs.get("audio")
        if not text:
            wanted.discard("text")
        elif audio and text in graph.upstream([audio.name]):
            wanted.add("text")
    return tuple(sorted(wanted, reverse=True))
