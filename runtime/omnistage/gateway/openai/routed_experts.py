"""A stage with vLLM's `enable-return-routed-experts` gives them with each whole answer, as vLLM does."""

from omnistage.gateway.openai.fields import Generation
from omnistage.gateway.pipeline import PipelineRequest
from omnistage.gateway.server.errors import unsupported
from omnistage.routing.failure import Failure
from omnistage.routing.plan import showing_prompt
from omnistage.sampling import EXPERTS_START


def ask_for_routed_experts(ask: PipelineRequest, body: Generation) -> None:
    """Where they cannot be had, only a request that speaks of them is refused."""
    start = body.routed_experts_prompt_start
    writer = next((step.node for step in ask.plan if "text" in step.outputs), None)
    try:
        if not (writer and writer.routed_experts):
            raise unsupported(EXPERTS_START, "the stage lacks the flag `enable-return-routed-experts`")
        if body.stream:
            raise unsupported(EXPERTS_START, "routed experts are not streamed")
        ask.plan = showing_prompt(ask.plan, EXPERTS_START)
    except Failure:
        if start is not None:
            raise
        return
    own = {EXPERTS_START: start or 0, **ask.stage_params.get(writer.name, {})}
    ask.stage_params = {**ask.stage_params, writer.name: own}
