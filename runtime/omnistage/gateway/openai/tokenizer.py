"""POST /tokenize and /detokenize, as in vLLM. A replica answers beside its requests, in none of its slots."""

from typing import Annotated, Any

from aiohttp import web
from msgspec import Meta, json

from omnistage.gateway.conversation import Conversation
from omnistage.gateway.openai.chat_body import MAX_MESSAGES
from omnistage.gateway.openai.fields import Fields
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, Pipeline
from omnistage.gateway.server.bodies import read_json
from omnistage.gateway.server.budget import CLAIM
from omnistage.gateway.server.errors import invalid, unsupported
from omnistage.gateway.server.replies import whole_reply
from omnistage.routing.failure import Failure, stage_failure
from omnistage.sampling import Natural

_MOST_BYTES = 1 << 20
"""A call shares its connection with tokens."""
_CALL_SECONDS = 30


class TokenizeBody(Fields, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1, max_length=MAX_MESSAGES)] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=1024)] | None = None

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise invalid("prompt", "give either this or `messages`", "missing_required_parameter")
        if self.continue_final_message and self.add_generation_prompt is None:
            self.add_generation_prompt = False


class DetokenizeBody(Fields, kw_only=True):
    model: str | None = None
    tokens: list[Natural]


async def tokenize(request: web.Request) -> web.StreamResponse:
    body = parse_body(request, await read_json(request), TokenizeBody)
    if body.messages and Conversation(body.messages, request.app[PIPELINE].taps, request[CLAIM]).has_media:
        raise unsupported("messages", "only text can be tokenized")
    return await _call(request, "tokenize", body.given(*body.__struct_fields__))


async def detokenize(request: web.Request) -> web.StreamResponse:
    body = parse_body(request, await read_json(request), DetokenizeBody)
    return await _call(request, "detokenize", body.given(*body.__struct_fields__))


async def _call(request: web.Request, method: str, fields: dict[str, Any]) -> web.StreamResponse:
    pipeline = request.app[PIPELINE]
    pipeline.model_named(fields.pop("model", None))
    if len(arguments := json.encode(fields)) > _MOST_BYTES:
        raise Failure(413, f"this route takes {_MOST_BYTES >> 20} MiB at most", code="body_too_large")
    pool = pipeline.router.pools[_model_stage(pipeline)]
    pool.needed += 1  # which wakes a stage at zero
    replicas = [each for each in pool.replicas.values() if each.listed and each.state]
    if not (replica := min(replicas, key=lambda each: each.busy, default=None)) or not replica.state:
        raise Failure(503, "no replica is ready", stage=pool.stage, code="stage_unavailable")
    if method not in replica.state.methods:
        raise Failure(404, f"its engine cannot {method}", stage=pool.stage, code="route_not_served")
    reply = await replica.call(method, arguments, _CALL_SECONDS)
    if reply.error and reply.refused:
        raise Failure(400, reply.error, stage=pool.stage)
    if reply.error:
        raise stage_failure(502, pool.stage, f"to {method}", reply.error, request[REQUEST_ID])
    return whole_reply([reply.result], "application/json")


def _model_stage(pipeline: Pipeline) -> str:
    """The first language model on the way to the text, or else the stage that writes or embeds."""
    graph = pipeline.graph
    if not (last := graph.outputs.get("text") or graph.outputs.get("embedding")):
        raise Failure(404, "this pipeline has no text or embedding output", code="route_not_served")
    models = (node for node in graph.upstream([last.name]) if node.role in ("chat", "decode"))
    return next(models, last).name
