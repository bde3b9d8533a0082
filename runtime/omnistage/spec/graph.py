"""The shape of a pipeline: all that routing needs to know of it, and nothing of engines or pods."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Literal

from omnistage.spec.base import KINDS, REQUEST, Kind, Model, Output
from omnistage.spec.pipeline import OmniPipeline, Routes, Span
from omnistage.spec.stage import Stage

Role = Literal["chat", "transcription", "speech", "custom"]
RouteName = Literal["speech", "transcription"]

OUTPUT_KIND: Mapping[Output, Kind] = {"text": "text", "transcript": "text", "audio": "audio"}
ROUTE_KINDS: Mapping[RouteName, tuple[Kind, Kind]] = {
    "speech": ("text", "audio"),
    "transcription": ("audio", "text"),
}

# For each role: what it takes by default, what it can be told to take, and what it yields.
ROLES: Mapping[Role, tuple[Iterable[Kind], Iterable[Kind], Iterable[Kind]]] = {
    "chat": (["text"], ["text"], ["text", "reasoning"]),
    "transcription": (["audio"], ["audio"], ["text"]),
    "speech": (["text"], ["text"], ["audio"]),
    "custom": (KINDS, KINDS, KINDS),
}


class Node(Model):
    name: str
    role: Role
    inputs: list[str]
    output: Output | None
    accepts: list[Kind]
    produces: list[Kind]

    @property
    def needs_whole_input(self) -> bool:
        return self.role in ("chat", "transcription")


class Graph(Model):
    nodes: list[Node]
    """Each after all of its inputs."""
    routes: Routes

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def outputs(self) -> dict[Output, Node]:
        return {node.output: node for node in self.nodes if node.output}

    def upstream(self, names: Iterable[str]) -> list[Node]:
        """These stages and all that they read, directly or not."""
        wanted = set(names)
        for node in reversed(self.nodes):
            if node.name in wanted:
                wanted.update(node.inputs)
        return [node for node in self.nodes if node.name in wanted]

    def between(self, span: Span) -> list[Node]:
        """The stages on a path from one end of the span to the other; none if there is no path."""
        reached: dict[str, Node] = {}
        for node in self.upstream([span.to]):
            if node.name == span.from_ or any(name in reached for name in node.inputs):
                reached[node.name] = node
        return list(reached.values())

    def route_stages(self) -> dict[str, list[str]]:
        """For each route that the pipeline serves, the stages that can take part."""
        answers = [node.name for output, node in self.outputs.items() if output != "transcript"]
        routes = {"chat": self.upstream(answers)}
        for name in ROUTE_KINDS:
            if span := getattr(self.routes, name):
                routes[name] = self.between(span)
        return {route: [node.name for node in nodes] for route, nodes in routes.items() if nodes}


def role_of(stage: Stage) -> Role:
    if stage.vllm:
        return stage.vllm.task
    return "speech" if stage.piper else "custom"


def build_graph(pipeline: OmniPipeline) -> Graph:
    stages = {stage.name: stage for stage in pipeline.stages}
    order = TopologicalSorter({name: stage.inputs for name, stage in stages.items()}).static_order()
    nodes = [_node(stages[name]) for name in order if name != REQUEST]
    given = pipeline.spec.routes
    routes = Routes(
        speech=given.speech or _alone(_speakers(nodes)),
        transcription=given.transcription or _alone(_listeners(nodes)),
    )
    return Graph(nodes=nodes, routes=routes)


def _node(stage: Stage) -> Node:
    role = role_of(stage)
    accepts, _, produces = ROLES[role]
    return Node(
        name=stage.name,
        role=role,
        inputs=stage.inputs,
        output=stage.output,
        accepts=sorted(set(stage.accepts or accepts)),
        produces=sorted(produces),
    )


def _speakers(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.output == "audio" and "text" in node.accepts] or [
        node for node in nodes if node.role == "speech"
    ]


def _listeners(nodes: list[Node]) -> list[Node]:
    hearing = [node for node in nodes if "audio" in node.accepts]
    return (
        [node for node in hearing if node.output == "transcript"]
        or [node for node in hearing if node.role == "transcription"]
        or [node for node in hearing if node.accepts == ["audio"] and _is_read_as_text(node, nodes)]
    )


def _is_read_as_text(node: Node, nodes: list[Node]) -> bool:
    readers = [other for other in nodes if node.name in other.inputs]
    return node.output != "audio" and all("text" in reader.accepts for reader in readers)


def _alone(candidates: list[Node]) -> Span | None:
    if len(candidates) != 1:
        return None
    return Span.model_validate({"from": candidates[0].name, "to": candidates[0].name})
