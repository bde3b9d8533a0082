"""POST /v1/completions"""

from time import time

from aiohttp import web

from omnistage.chunks import Text
from omnistage.gateway import openings
from omnistage.gateway.openai.choices import Choice, complete
from omnistage.gateway.openai.completion_body import CompletionBody, Prompt
from omnistage.gateway.openai.completion_reply import TextChoice
from omnistage.gateway.openai.unknown_fields import parse_body
from omnistage.gateway.pipeline import PIPELINE, REQUEST_ID, PipelineRequest, honoured
from omnistage.gateway.reading import Reading
from omnistage.gateway.server.bodies import read_json
from omnistage.routing.plan import Plan, showing_prompt
from omnistage.spec.base import REQUEST
from omnistage.transport.codec import TEXT


async def completions(request: web.Request) -> web.StreamResponse:
    pipeline, id_ = request.app[PIPELINE], request[REQUEST_ID]
    body = parse_body(request, await read_json(request), CompletionBody)
    model = pipeline.model_named(body.model)
    prompts = body.prompts()
    plan = pipeline.plan_chat(TEXT, ("text",))
    if asked := body.prompt_settings():
        plan = showing_prompt(plan, "echo" if body.stage_echoes else next(iter(asked)))
    sampling = body.sampling()
    if body.logprobs is not None:
        sampling |= {"logprobs": True, "top_logprobs": body.logprobs}
    settings = honoured(plan, {"chat": sampling})
    asks = [
        _with_prompt(body.ask(id=id_, plan=plan, chunks=[], streamed=body.stream, settings=settings), prompt)
        for prompt in prompts
    ]
    for ask, prompt in zip(asks, prompts, strict=True):
        ask.affinity = openings.of_prompt(prompt, body.session(request.headers))
    head = {
        "id": f"cmpl-{body.request_id or id_}",
        "object": "text_completion",
        "created": int(time()),
        "model": model,
    }

    def choice_for(index: int, reading: Reading) -> Choice:
        return TextChoice(body, head, index, reading, prompts[index // body.n])

    return await complete(request, body, head, asks, choice_for)


def _with_prompt(ask: PipelineRequest, prompt: Prompt) -> PipelineRequest:
    ask.chunks = [Text(prompt) if isinstance(prompt, str) else Text("", token_ids=prompt)]
    named = ask.stage_params
    ask.stage_params = {
        **named,
        **{name: {**named.get(name, {}), "prompt": prompt} for name in _first(ask.plan)},
    }
    return ask


def _first(plan: Plan) -> list[str]:
    """A later model reads what the stage before it wrote, and not the prompt."""
    return [step.node.name for step in plan if any(edge.origin == REQUEST for edge in step.edges)]
