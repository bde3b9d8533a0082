"""Where an earlier spoken turn is read, so that each stage gets what its own inputs would have given it."""

from collections.abc import Iterable
from functools import cache, partial

from omnistage.routing.failure import Failure
from omnistage.routing.plan import Plan, plan_route, plan_taps, spoken_flow
from omnistage.spec.base import REQUEST
from omnistage.spec.graph import Graph, Node
from omnistage.transport.codec import AUDIO, TEXT

Taps = dict[str, int]
"""The kinds that are read of each stage. Of `request`, it is the recording itself."""
_LANGUAGE_MODELS = ("chat", "decode", "omni")


class TapPlanner:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._flow = graph, spoken_flow(graph)
        self._plan = cache(partial(plan_taps, graph))
        self.route = _transcription_route(graph)
        self.after_answer = {node.name for node in graph.nodes if _is_after_answer(graph, node)}
        """What these were given for a turn was its answer, which the conversation holds already."""
        self.transcriber = self._transcriber()
        """Where the transcription route ends, if a spoken turn takes the same way there."""

    def plan(self, taps: Taps, given: int = AUDIO) -> Plan:
        return self._plan(frozenset(taps.items()), given)

    def of(self, node: Node) -> Taps:
        """A stage that takes the recording itself gets its transcript instead, where clients do."""
        if not node.reads_messages or node.name in self.after_answer:
            return {}
        taps = self._inputs(node.name)
        if REQUEST in taps and (writer := self.transcriber or self._own_text(node)):
            del taps[REQUEST]
            taps.setdefault(writer, TEXT)
        return taps

    def of_all(self, nodes: Iterable[Node]) -> Taps:
        union: Taps = {}
        for node in nodes:
            for stage, kinds in self.of(node).items():
                union[stage] = union.get(stage, 0) | kinds
        return union

    def takes_recording(self, node: Node) -> bool:
        return node.reads_messages and REQUEST in self._inputs(node.name)

    def _inputs(self, stage: str) -> Taps:
        edges = self._flow[stage].edges if stage in self._flow else []
        return {edge.origin: kinds for edge in edges if (kinds := edge.kinds & (TEXT | AUDIO))}

    def _own_text(self, node: Node) -> str | None:
        """A transcriber has no use for old recordings."""
        return node.name if node.transcribes and not node.outputs else None

    def _transcriber(self) -> str | None:
        if not (route := self.route):
            return None
        same = all(
            step.node.name in self._flow and step.edges == self._flow[step.node.name].edges for step in route
        )
        return route[-1].node.name if same else None


def _transcription_route(graph: Graph) -> Plan | None:
    try:
        return plan_route(graph, "transcription", AUDIO, sinks=False)
    except Failure:
        return None


def _is_after_answer(graph: Graph, node: Node) -> bool:
    """It comes after the `text` output, or is a filter on what a language model writes."""
    before = graph.upstream([node.name])[:-1]
    is_filter = node.role == "custom" and not node.calls
    return any("text" in each.outputs or (is_filter and each.role in _LANGUAGE_MODELS) for each in before)
