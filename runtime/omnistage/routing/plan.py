"""The stages that one request needs, and what each of them reads. It follows from types alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from omnistage.routing.failure import Failure
from omnistage.spec.base import GATEWAY, KINDS, REQUEST, Output
from omnistage.spec.flow import flow
from omnistage.spec.graph import Graph, Node, RouteName
from omnistage.transport.codec import (
    AUDIO,
    DATA,
    IMAGE,
    KIND_BITS,
    REASONING,
    TEXT,
    TOOL_CALL,
    VIDEO,
    mask_of,
)

CLIENT_KINDS: Mapping[str, int] = {
    "text": TEXT | REASONING | TOOL_CALL,
    "transcript": TEXT | DATA,
    "audio": AUDIO,
    "image": IMAGE,
    "video": VIDEO | AUDIO,
    "embedding": DATA,
    "data": DATA,
}
_ROUTE_OUTPUT: Mapping[RouteName, Output] = {"speech": "audio", "transcription": "transcript"}
_TAP = "tap:"


@dataclass
class Edge:
    origin: str
    via: str
    kinds: int


@dataclass
class Step:
    node: Node
    edges: list[Edge]
    outputs: list[str]
    """What the gateway reads of this stage: the pipeline's outputs, or a tap."""
    consumers: dict[str, int] = field(default_factory=dict)
    """The kinds that each later stage, and the gateway, takes from this one."""
    alias: str = ""

    @property
    def name(self) -> str:
        """Its stage's, unless a plan holds that stage more than once."""
        return self.alias or self.node.name


Outputs = dict[str, list[str]]
Plan = list[Step]
"""Each step after those that it reads."""


def plan_chat(graph: Graph, kinds: int, outputs: Iterable[Output]) -> Plan:
    """A transcript comes along where its stage runs. So do sinks, whose `data` is read if it is asked for."""
    wanted: Outputs = {}
    for output in outputs:
        if output in graph.outputs:
            wanted.setdefault(graph.outputs[output].name, []).append(output)
        elif output != "data":
            raise Failure(400, f"this pipeline has no {output} output", param="modalities")
    optional = _sinks(graph, "data" in outputs)
    names = {*graph.for_sinks, *(node.name for node in graph.upstream(wanted))}
    if (writer := graph.outputs.get("transcript")) and "embedding" not in outputs:
        optional[writer.name] = ["transcript"]
        names.update(node.name for node in graph.upstream([writer.name]))
    return _plan(graph, names, None, kinds, wanted, optional)


def plan_route(graph: Graph, route: RouteName, kinds: int, *, sinks: bool = True) -> Plan:
    span = getattr(graph.routes, route)
    if span is None:
        raise Failure(404, not_served(route), code="route_not_served")
    return _plan(
        graph,
        {*graph.for_sinks, *(node.name for node in graph.between(span))},
        None if span.from_ == REQUEST else graph.node_of(span.from_),
        kinds,
        {graph.node_of(span.to): [_ROUTE_OUTPUT[route]]},
        _sinks(graph, route == "transcription") if sinks else {},
    )


def plan_session(graph: Graph) -> Plan:
    """Events go to a full-duplex model and come back, as data."""
    node = next(node for node in graph.nodes if node.duplex).model_copy(update={"accepts": ["data"]})
    return [Step(node, [Edge(REQUEST, REQUEST, DATA)], ["session"], {GATEWAY: DATA})]


def _sinks(graph: Graph, shows_data: bool) -> Outputs:
    return {sink.name: list(sink.outputs) if shows_data else ["none"] for sink in graph.sinks}


def showing_prompt(plan: Plan, param: str) -> Plan:
    """The gateway also reads the data in which the `text` output tells of its prompt."""
    steps = {step.name: step for step in plan}
    if not (writer := next((step for step in plan if "text" in step.outputs), None)):
        raise Failure(400, f"{param}: it needs a text output", param=param, code="unsupported_parameter")
    for origin in (steps[edge.origin] for edge in writer.edges if edge.origin != REQUEST):
        if not (origin.node.is_helper or "transcript" in origin.outputs):
            message = f"{param}: the prompt holds what stage {origin.name!r} yields, which is no output"
            raise Failure(400, message, param=param, code="unsupported_parameter")
    consumers = writer.consumers | {GATEWAY: writer.consumers[GATEWAY] | DATA}
    return [replace(step, consumers=consumers) if step is writer else step for step in plan]


def not_served(route: RouteName) -> str:
    what = "speaks" if route == "speech" else "yields the text that clients may see"
    return (
        f"this pipeline serves no {route}; set `output: {_ROUTE_OUTPUT[route]}` on the stage that {what}, "
        f"or name the route's stages in routes.{route}"
    )


def plan_taps(graph: Graph, taps: Iterable[tuple[str, int]], given: int) -> Plan:
    """A turn's way to these stages. The gateway reads these kinds of each, and not for the client."""
    kinds = dict(taps)
    names = {node.name for node in graph.upstream(kinds)}
    plan = _plan(graph, names, None, given, {stage: [_TAP + stage] for stage in kinds}, {})
    for step in plan:
        if step.outputs:
            step.consumers[GATEWAY] = kinds[step.node.name]
    return plan


def spoken_flow(graph: Graph) -> dict[str, Step]:
    """What each stage would read of a spoken turn."""
    return _flow(graph, set(graph.by_name), None, AUDIO, {})


def _plan(
    graph: Graph, names: set[str], entry: str | None, kinds: int, wanted: Outputs, optional: Outputs
) -> Plan:
    steps = _flow(graph, names, entry, kinds, optional | wanted)
    needed = {*wanted, *optional}
    # That an audit would store a picture does not mean that the answer takes it into account.
    answering = {name for name in needed if optional.get(name) != ["none"] or not wanted}
    taken = 0
    for step in reversed(steps.values()):
        if step.node.name not in needed:
            continue
        for output in step.outputs:
            step.consumers[GATEWAY] = step.consumers.get(GATEWAY, 0) | CLIENT_KINDS.get(output, 0)
        for edge in step.edges:
            needed.add(edge.origin)
            if edge.origin != REQUEST:
                steps[edge.origin].consumers[step.node.name] = edge.kinds
            if step.node.name in answering:
                answering.add(edge.origin)
                taken |= edge.kinds if edge.origin == REQUEST else 0
    if left := [kind for kind, bit in KIND_BITS.items() if bit & kinds & ~taken]:
        raise Failure(400, f"no stage that this request needs takes {' or '.join(left)}", param="messages")
    for name in wanted.keys() - steps.keys():
        raise Failure(400, "the request holds nothing that leads to its input", stage=name, param="messages")
    return [step for name, step in steps.items() if name in needed]


def _flow(graph: Graph, names: set[str], entry: str | None, kinds: int, outputs: Outputs) -> dict[str, Step]:
    """A step for each stage that can get a chunk."""
    nodes = [node for node in graph.nodes if node.name in names]
    feeds = flow(nodes, [kind for kind in KINDS if KIND_BITS[kind] & kinds], entry, beside=graph.for_sinks)
    steps = {}
    for node in nodes:
        if edges := [
            Edge(origin, feed.via, mask_of(feed.kinds)) for origin, feed in feeds[node.name].items()
        ]:
            steps[node.name] = Step(node, edges, outputs.get(node.name, []))
    return steps
