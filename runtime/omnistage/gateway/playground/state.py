"""What the page shows of a pipeline: its shape, its routes and its load, and nothing of any request."""

from typing import Any

from omnistage.gateway.pipeline import Pipeline
from omnistage.gateway.playground.sight import Sight
from omnistage.routing.failure import Failure
from omnistage.routing.pool import Pool
from omnistage.spec.base import CHAT_OUTPUTS, REQUEST, Output
from omnistage.spec.graph import Graph, Node
from omnistage.transport.codec import IMAGE, mask_of

_INPUTS = ("text", "audio", "image", "video")


async def state_of(pipeline: Pipeline, sight: Sight) -> dict[str, Any]:
    graph = pipeline.graph
    return {
        "pipeline": pipeline.config.pipeline,
        "outputs": list(graph.outputs),
        "chat": [kind for kind in _INPUTS if await _takes(pipeline, kind, sight)],
        "speech": bool(graph.routes.speech),
        "transcription": bool(graph.routes.transcription),
        "stages": [_shape(pipeline, node) | _load(pipeline.router.pools[node.name]) for node in graph.nodes],
    }


def _answers(graph: Graph) -> tuple[Output, ...]:
    """What the page asks of the chat route. Nothing, where that would only run another route's audit."""
    if graph.outputs.keys() & CHAT_OUTPUTS:
        said = tuple(output for output in graph.outputs if output in ("text", "audio"))
        return said and (*said, "data")
    return ("data",) if not graph.outputs or any("data" in sink.outputs for sink in graph.sinks) else ()


async def _takes(pipeline: Pipeline, kind: str, sight: Sight) -> bool:
    answers = _answers(pipeline.graph)
    try:
        plan = pipeline.plan_chat(mask_of([kind]), answers) if answers else []
    except Failure:
        return False
    for step in plan:
        gets_picture = any(edge.origin == REQUEST and edge.kinds & IMAGE for edge in step.edges)
        if gets_picture and await sight.is_blind(pipeline.router.pools[step.node.name]):
            return False
    return bool(plan)


def _shape(pipeline: Pipeline, node: Node) -> dict[str, Any]:
    inputs = [pipeline.graph.node_of(name) for name in node.inputs]
    return {
        "name": node.name,
        "role": node.role,
        "inputs": inputs,
        "calls": node.calls,
        "outputs": node.outputs,
        "members": [*node.members],
    }


def _load(pool: Pool) -> dict[str, Any]:
    replicas = [{"busy": replica.busy, "capacity": replica.capacity} for replica in pool.replicas.values()]
    return {"replicas": replicas, "waiting": pool.waiting.count}
