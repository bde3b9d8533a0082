"""POST /v1/chat/completions"""

from aiohttp import web

from omnistage.gateway.bodies import parse, read_json
from omnistage.gateway.chat_body import ChatBody
from omnistage.gateway.chat_reply import ChatReply
from omnistage.gateway.conversation import TRANSCRIPTS, Conversation
from omnistage.gateway.errors import invalid
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, Ask
from omnistage.gateway.replies import EVENT_STREAM, json_reply, stream_reply
from omnistage.spec.base import Output
from omnistage.spec.graph import Graph
from omnistage.transport.codec import mask_of


async def chat_completions(request: web.Request) -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    body = parse(await read_json(request), ChatBody)
    model = pipeline.model_named(body.model)
    conversation = Conversation(body.messages)
    plan = pipeline.plan_chat(mask_of(conversation.kinds), _outputs(body, pipeline.graph))
    settings = body.settings(plan)
    chunks = await conversation.chunks()
    await conversation.hear_earlier_turns(pipeline, plan, request.app[TRANSCRIPTS], body.stage_params)
    ask = Ask(
        id=request[REQUEST_ID],
        plan=plan,
        chunks=chunks,
        streamed=body.stream,
        messages=conversation.for_stage,
        settings=settings,
        stage_params=body.stage_params,
        metadata=body.metadata,
    )
    with pipeline.run(ask) as run:
        reply = ChatReply(body, model, run)
        if body.stream:
            return await stream_reply(request, EVENT_STREAM, reply.events())
        return json_reply(await reply.whole())


def _outputs(body: ChatBody, graph: Graph) -> tuple[Output, ...]:
    if "audio" not in (body.modalities or ()):
        return ("text",)
    if body.stream and body.audio and body.audio.format not in (None, "pcm16", "pcm"):
        raise invalid("audio.format", "streamed audio is pcm16; ask for that, or do not stream")
    # The text is the audio's transcript, so it comes along where it costs nothing. A pipeline that only
    # speaks answers ["text", "audio"] too, since that is the one way in which OpenAI's API asks for speech.
    text, audio = graph.outputs.get("text"), graph.outputs.get("audio")
    spoken = text and audio and text in graph.upstream([audio.name])
    return ("text", "audio") if spoken or (text and "text" in (body.modalities or ())) else ("audio",)
