"""The shape of a pipeline: all that routing needs to know of it, and nothing of engines or pods."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Literal

from pydantic import Field

from omnistage.spec.base import (
    CHAT_OUTPUTS,
    HELPER_ROLES,
    KINDS,
    REQUEST,
    SINK_OUTPUTS,
    Kind,
    Model,
    Output,
    Routing,
    StageName,
)
from omnistage.spec.flow import flow
from omnistage.spec.stage import Stage

Role = Literal[
    "chat", "prefill", "decode", "encode", "omni", "transcription", "speech", "embedding", "custom"
]
RouteName = Literal["speech", "transcription"]

OUTPUT_KIND: Mapping[Output, Kind] = {
    "text": "text",
    "transcript": "text",
    "audio": "audio",
    "image": "image",
    "video": "video",
    "embedding": "data",
    "data": "data",
}
ROUTE_KINDS: Mapping[RouteName, tuple[Kind, Kind]] = {
    "speech": ("text", "audio"),
    "transcription": ("audio", "text"),
}

_ANSWER: list[Kind] = ["reasoning", "toolCall", "text"]
_MEDIA: list[Kind] = ["text", "image", "audio", "video"]
# For each role: what it takes by default, what it can be told to take, and what it yields.
ROLES: Mapping[Role, tuple[Iterable[Kind], Iterable[Kind], Iterable[Kind]]] = {
    "chat": (["text", "image", "tensors"], [*_MEDIA, "tensors"], _ANSWER),
    "prefill": (
        ["text", "image", "tensors", "data"],
        ["text", "image", "tensors", "data"],
        ["tensors", "data"],
    ),
    "decode": (["text", "image", "tensors", "data"], ["text", "image", "tensors", "data"], _ANSWER),
    "encode": (["image"], ["image"], ["tensors", "data"]),
    "omni": (_MEDIA, _MEDIA, _MEDIA),
    "transcription": (["audio"], ["audio"], ["data", "text"]),
    "speech": (["text"], ["text"], ["audio"]),
    "embedding": (["text"], ["text"], ["data"]),
    "custom": (KINDS, KINDS, KINDS),
}


class Span(Model):
    """The stages that serve a route: these two and all between them."""

    from_: StageName = Field(alias="from")
    """The stage that gets the client's input."""
    to: StageName
    """The stage whose chunks are the answer."""


class Routes(Model):
    """Where requests other than chat enter and leave, if the stages' types do not already say it."""

    speech: Span | None = None
    """The stages that serve /v1/audio/speech."""
    transcription: Span | None = None
    """The stages that serve /v1/audio/transcriptions."""


class Node(Model):
    name: str
    role: Role
    inputs: list[str]
    outputs: list[Output]
    """Only a conductor has several."""
    accepts: list[Kind]
    produces: list[Kind]
    members: dict[str, list[Kind]] = Field(default_factory=dict)
    """For a conductor: its model's stages, each with what another stage gets that lists it as an input."""
    calls: list[str] = Field(default_factory=list)
    adapters: list[str] = Field(default_factory=list)
    routing: Routing | None = None
    duplex: bool = False
    routed_experts: bool = False

    @cached_property
    def routes_by_prefix(self) -> bool:
        by_default = self.role in ("chat", "decode", *HELPER_ROLES)
        return self.routing == "prefix" if self.routing else by_default

    def yields(self, stage: str) -> set[Kind]:
        """Of itself, or of a member. The graph's hash names the layout, so it stores only `text`."""
        kinds = set(self.members.get(stage, self.produces))
        return kinds.union(_ANSWER) if self.members and "text" in kinds else kinds

    @property
    def is_sink(self) -> bool:
        return any(output in SINK_OUTPUTS for output in self.outputs)

    @property
    def needs_whole_input(self) -> bool:
        return self.role in ("chat", "transcription", "embedding")

    @property
    def reads_messages(self) -> bool:
        return self.role not in ("speech", "transcription", "embedding")

    @property
    def transcribes(self) -> bool:
        return self.accepts == ["audio"] and "text" in self.produces and "audio" not in self.outputs

    @property
    def is_helper(self) -> bool:
        """It only spares the next stage work. That one gets the same input too, and can go on without it."""
        return self.role in HELPER_ROLES


class Graph(Model):
    nodes: list[Node]
    """Each after all that it reads or calls."""
    routes: Routes

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    def node_of(self, stage: str) -> str:
        """An omni model's stages are reached through their conductor."""
        return next((node.name for node in self.nodes if stage in node.members), stage)

    @cached_property
    def outputs(self) -> dict[Output, Node]:
        return {output: node for node in self.nodes if not node.is_sink for output in node.outputs}

    @cached_property
    def sinks(self) -> list[Node]:
        return [node for node in self.nodes if node.is_sink]

    @cached_property
    def for_sinks(self) -> set[str]:
        """The sinks, and the stages that lead only to them. A sink makes no other stage run."""
        spans = filter(None, (self.routes.speech, self.routes.transcription))
        others = self.upstream([*(node.name for node in self.outputs.values()), *(span.to for span in spans)])
        leading = self.upstream(sink.name for sink in self.sinks)
        return {node.name for node in leading if node.is_sink or node not in others}

    @cached_property
    def adapters(self) -> list[str]:
        return list(dict.fromkeys(name for node in self.nodes for name in node.adapters))

    def upstream(self, names: Iterable[str]) -> list[Node]:
        """These stages and all that they read, directly or not."""
        wanted = set(map(self.node_of, names))
        for node in reversed(self.nodes):
            if node.name in wanted:
                wanted.update(map(self.node_of, node.inputs))
        return [node for node in self.nodes if node.name in wanted]

    def called_by(self, names: Iterable[str]) -> list[str]:
        """The stages that these call, directly or not."""
        callers, called = set(names), set()
        for node in reversed(self.nodes):
            if node.name in callers or node.name in called:
                called.update(node.calls)
        return [node.name for node in self.nodes if node.name in called]

    def callers_of(self, stage: str) -> list[str]:
        return [node.name for node in self.nodes if stage in node.calls]

    def between(self, span: Span) -> list[Node]:
        """The stages on a path from one end of the span to the other; none if there is no path."""
        if span.from_ == REQUEST:
            return self.upstream([span.to])
        reached: dict[str, Node] = {}
        for node in self.upstream([span.to]):
            if node.name == self.node_of(span.from_) or any(self.node_of(n) in reached for n in node.inputs):
                reached[node.name] = node
        return list(reached.values())

    def route_stages(self) -> dict[str, list[str]]:
        """For each route that the pipeline serves, the stages that can take part."""
        answers = [node.name for output, node in self.outputs.items() if output in CHAT_OUTPUTS]
        routes = {"chat": self.upstream(answers or [sink.name for sink in self.sinks])}
        if filmer := self.outputs.get("video"):
            routes["videos"] = self.upstream([filmer.name])
        if embedder := self.outputs.get("embedding"):
            routes["embeddings"] = self.upstream([embedder.name])
        for name in ROUTE_KINDS:
            if span := getattr(self.routes, name):
                routes[name] = self.between(span)
        stages = {}
        for route, nodes in routes.items():
            if names := [node.name for node in nodes]:
                for node in self.nodes:
                    if node.name in self.for_sinks and {REQUEST, *names} & {*map(self.node_of, node.inputs)}:
                        names.append(node.name)
                taking_part = dict.fromkeys([*names, *self.called_by(names)])
                stages[route] = [each for name in taking_part for each in (name, *self.by_name[name].members)]
        return stages


def build_graph(stages: list[Stage], given: Routes) -> Graph:
    found = {s.name: _node(s, stages) for s in stages if s.is_conductor or not s.source.members(stages)}
    conductors = {member: node.name for node in found.values() for member in node.members}
    edges = {
        name: [conductors.get(via, via) for via in (*node.inputs, *node.calls)]
        for name, node in found.items()
    }
    nodes = [found[name] for name in TopologicalSorter(edges).static_order() if name != REQUEST]
    graph = Graph(nodes=nodes, routes=given)
    routes = Routes(
        speech=given.speech or _speech(graph), transcription=given.transcription or _transcription(graph)
    )
    return Graph(nodes=nodes, routes=routes)


def _node(stage: Stage, stages: list[Stage]) -> Node:
    role = stage.source.graph_role
    accepts, _, produces = ROLES[role]
    members = stage.source.members(stages)
    first = members[0] if members else stage
    node = Node(
        name=stage.name,
        role=role,
        inputs=[] if is_only_called(stage, stages) else first.inputs,
        outputs=[each.output for each in members or [stage] if each.output],
        accepts=sorted(set(first.accepts or accepts)),
        produces=sorted(produces),
        members={member.name: _yields(member, member is members[-1]) for member in members},
    )
    called = [part for name in stage.calls for part in _called_for(name, stages)]
    # Only where they are used, since the graph's hash names the layout, and an older gateway refuses them.
    rare = {
        "calls": list(dict.fromkeys(called)),
        "adapters": stage.source.adapter_names,
        "routing": stage.routing,
        "duplex": first.source.is_duplex,
        "routed_experts": first.source.gives_routed_experts,
    }
    return node.model_copy(update={name: value for name, value in rare.items() if value})


def is_only_called(stage: Stage, stages: list[Stage]) -> bool:
    """A model of several stages is called as a whole."""
    members = stage.source.members(stages)
    first, names = (members or [stage])[0], {each.name for each in members or helped_by(stage, stages)}
    return "inputs" not in first.model_fields_set and any(names & set(each.calls) for each in stages)


def helpers_of(stage: Stage, stages: list[Stage]) -> list[Stage]:
    """Direct or not, and each after its own."""
    direct = [each for each in stages if each.name in stage.inputs and each.source.is_helper]
    return list({each.name: each for one in direct for each in (*helpers_of(one, stages), one)}.values())


def helped_by(stage: Stage, stages: list[Stage]) -> list[Stage]:
    """With itself."""
    return [stage, *(each for each in stages if stage in helpers_of(each, stages))]


def _called_for(name: str, stages: list[Stage]) -> list[str]:
    """An omni model's conductor, or else the stage and its helpers."""
    stage = next(each for each in stages if each.name == name)
    conductors = [each for each in stages if each.is_conductor and stage in each.source.members(stages)]
    return [each.name for each in conductors or (*helpers_of(stage, stages), stage)]


def _yields(member: Stage, is_last: bool) -> list[Kind]:
    if member.output and member.output in OUTPUT_KIND:
        return [OUTPUT_KIND[member.output]]
    return _MEDIA if is_last else ["text"]


def speakers(graph: Graph) -> list[Node]:
    """The last stages to take text on the way to the `audio` output. Those after them take audio."""
    wanted = {node.name for node in graph.nodes if "audio" in node.outputs}
    found = []
    for node in reversed(graph.nodes):
        if node.name not in wanted or "audio" not in node.produces:
            continue
        inputs = [graph.by_name.get(graph.node_of(name)) for name in node.inputs]
        if "text" in node.accepts and not all(each and each.role == "speech" for each in inputs):
            found.append(node)
        elif "audio" in node.accepts:
            wanted.update(each.name for each in inputs if each)
    return found


def _speech(graph: Graph) -> Span | None:
    found = speakers(graph)
    found = [node for node in found if node.role == "speech"] or found
    return _span(found[0].name, graph.outputs["audio"].name) if len(found) == 1 else None


def _transcription(graph: Graph) -> Span | None:
    """It ends at an output, and leaves out no stage on the way there: one of them may be a guard."""
    written = graph.outputs.get("text")
    last = graph.outputs.get("transcript") or (written if written and written.transcribes else None)
    if not last:
        return None
    feeds = flow(graph.upstream([last.name]), ["audio"], at_most=True)
    takers = [name for name in feeds if REQUEST in feeds[name]]
    return _span(takers[0] if len(takers) == 1 else REQUEST, last.name) if takers else None


def _span(first: str, last: str) -> Span:
    return Span.model_validate({"from": first, "to": last})
