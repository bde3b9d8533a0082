"""POST /v1/embeddings. Each input is a run of its own, so they spread over replicas and pass guards alone."""

from base64 import b64encode
from typing import Annotated, Any, Literal, cast

import numpy as np
from aiohttp import web
from msgspec import DecodeError, Meta, json

from omnistage.chunks import Text
from omnistage.gateway.openai.completion_body import Prompt, Prompts, as_list
from omnistage.gateway.openai.fields import ForStages, Priority
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, Pipeline, PipelineRequest
from omnistage.gateway.reading import values_of
from omnistage.gateway.server.bodies import read_json
from omnistage.gateway.server.budget import CLAIM, Claim
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.gateway.server.replies import JsonList, answer_reply, usage_of
from omnistage.gateway.server.tasks import all_of, own_turn
from omnistage.routing.failure import Failure
from omnistage.sampling import Count
from omnistage.transport.codec import TEXT

MAX_INPUTS = 2048
_AT_ONCE = 64


class EmbeddingBody(ForStages, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**31)] | None = None
    add_special_tokens: bool | None = None
    priority: Priority = 0
    user: str | None = None


async def embeddings(request: web.Request) -> web.StreamResponse:
    pipeline, claim = request.app[PIPELINE], request[CLAIM]
    if "embedding" not in pipeline.graph.outputs:
        raise Failure(404, "this pipeline has no stage with `output: embedding`", code="route_not_served")
    body = parse_body(request, await read_json(request), EmbeddingBody)
    model, plan = pipeline.model_named(body.model), pipeline.plan_chat(TEXT, ("embedding",))
    inputs = as_list(body.input, "input")
    if len(inputs) > MAX_INPUTS or not all(inputs):
        raise invalid("input", f"there may be {MAX_INPUTS} at most, and none may be empty", "invalid_value")
    if not isinstance(inputs[0], str) and any(step.node.role != "embedding" for step in plan):
        raise unsupported("input", "this pipeline has stages that need text, not token ids")
    settings = {"embedding": body.given("dimensions", "truncate_prompt_tokens", "add_special_tokens")}

    async def embed(index: int, prompt: Prompt) -> tuple[Any, int]:
        chunk = Text(prompt) if isinstance(prompt, str) else Text("", token_ids=prompt)
        ask = body.ask(
            id=f"{request[REQUEST_ID]}-{index}",
            plan=plan,
            chunks=[chunk],
            streamed=False,
            messages=lambda node: [{"role": "user", "content": chunk.text}] if node.reads_messages else [],
            settings=settings,
            priority=body.priority,
        )
        return await _vector(pipeline, ask, body.encoding_format, claim)

    vectors = await all_of([embed(*each) for each in enumerate(inputs)], _AT_ONCE)
    data = JsonList()
    for index, (vector, _) in enumerate(vectors):
        data.extend([{"object": "embedding", "index": index, "embedding": vector}])
        if index % _AT_ONCE == _AT_ONCE - 1:
            await own_turn()
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), sum(tokens for _, tokens in vectors))
    return answer_reply({"object": "list", "data": data, "model": model, "usage": usage})


async def _vector(pipeline: Pipeline, ask: PipelineRequest, format_: str, claim: Claim) -> tuple[Any, int]:
    values = []
    async with pipeline.run(ask) as reading:
        while batches := await reading.read():
            values += values_of([record for _, records in batches for record in records])
    stage = reading.answer.outputs["embedding"].name
    if len(values) != 1:
        raise Failure(502, f"it yielded {len(values)} embeddings for one input", stage=stage)
    try:
        numbers = json.decode(values[0], type=list[float])
    except DecodeError:
        raise Failure(502, "its embedding is not Data that holds a list of numbers", stage=stage) from None
    claim.take_for_answer(2 * len(values[0]))
    vector = values[0] if format_ == "float" else b64encode(np.array(numbers, "<f4").tobytes()).decode()
    return vector, cast(int, usage_of(reading.answer.end)["prompt_tokens"])
