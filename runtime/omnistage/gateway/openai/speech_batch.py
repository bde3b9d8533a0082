"""vLLM-Omni's POST /v1/audio/speech/batch. Each item succeeds or fails by itself."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta
from msgspec.structs import replace

from omnistage.gateway.media.audio_out import CONTENT_TYPES, AudioEncoder, in_base64
from omnistage.gateway.openai.speech import SpeechBody, SpeechSettings, encoded, speech_request
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID
from omnistage.gateway.server.bodies import read_json
from omnistage.gateway.server.budget import CLAIM
from omnistage.gateway.server.errors import unsupported
from omnistage.gateway.server.replies import answer_reply
from omnistage.gateway.server.tasks import all_of
from omnistage.routing.failure import Failure
from omnistage.transport.codec import TEXT


class SpeechBatchBody(SpeechSettings, kw_only=True):
    """The other fields are the items' defaults."""

    items: Annotated[list[SpeechBody], Meta(min_length=1, max_length=32)]


async def speech_batch(request: web.Request) -> web.StreamResponse:
    pipeline, claim = request.app[PIPELINE], request[CLAIM]
    batch = parse_body(request, await read_json(request), SpeechBatchBody)
    pipeline.model_named(batch.model)
    if any(each.stream or each.stream_format for each in (batch, *batch.items)):
        raise unsupported("stream", "a batch is not streamed")
    defaults = batch.given(*SpeechSettings.__struct_fields__)

    async def result(index: int, item: SpeechBody) -> dict[str, Any]:
        try:
            own = {name: value for name, value in item.given(*defaults).items() if value not in ({}, [])}
            body = replace(item, **(defaults | own))
            format_ = body.response_format or "wav"
            ask = await speech_request(
                request, body, body.input, f"{request[REQUEST_ID]}-{index}", False, claim
            )
            async with pipeline.run(ask, claim) as run:
                parts = encoded(run, AudioEncoder(format_, False, body.sample_rate), claim)
                file = b"".join([piece async for part in parts for piece in part])
        except Failure as failure:
            return {"index": index, "status": "error", "error": str(failure)}
        claim.take_for_answer(len(file) * 4 // 3)
        sound = {"audio_data": await in_base64(file), "media_type": CONTENT_TYPES[format_]}
        return {"index": index, "status": "success"} | sound

    # No more than the stages take, or the last items would run out of time in their queues.
    at_once = max(1, pipeline.slots_for(pipeline.plan_route("speech", TEXT)))
    results = await all_of([result(index, item) for index, item in enumerate(batch.items)], at_once)
    failed = sum("error" in each for each in results)
    counts = {"total": len(results), "succeeded": len(results) - failed, "failed": failed}
    return answer_reply({"id": f"speech-batch-{request[REQUEST_ID]}", "results": results} | counts)
