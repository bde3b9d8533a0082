"""A stage's call of another, together with the calls that are its inputs. The caller is their gateway."""

import asyncio
from collections.abc import Mapping

from omnistage.routing.affinity import Affinity
from omnistage.routing.failure import Failure
from omnistage.routing.placement import Placement, State
from omnistage.routing.plan import Edge, Step
from omnistage.routing.router import Router
from omnistage.routing.run import Run
from omnistage.routing.run_spec import RunSpec
from omnistage.spec.base import GATEWAY, REQUEST, stage_of
from omnistage.spec.graph import Node
from omnistage.transport.codec import mask_of
from omnistage.transport.messages import ALL_KINDS, End, Record
from omnistage.transport.reader import Reader


class CallRun(Run):
    """It places nothing until `begin`, and holds its streams until it is read to its end or closed."""

    def __init__(
        self,
        router: Router,
        id_: str,
        parts: Mapping[str, tuple[Node, bytes]],
        origins: list[str],
        seconds: float,
        yields: int,
        wanted: int | None,
        affinity: Affinity | None,
    ) -> None:
        """`parts` are the stage's helpers and then the stage, each with its context, by a name that is unique
        among a request's calls. All read what the caller gives, in the streams that `origins` name.

        `yields` are the kinds that anyone may read of it, by which an omni model knows which stages to run.
        The caller reads those that are `wanted` even if the call becomes another's input.
        """
        steps: list[Step] = []
        for name, (node, _) in parts.items():
            kinds, helpers = mask_of(node.accepts), [step for step in steps if step.node.name in node.inputs]
            sources = [*origins, *(helper.name for helper in helpers)]
            node = node.model_copy(update={"inputs": list(dict.fromkeys([REQUEST, *sources]))})
            steps.append(Step(node, [Edge(source, source, kinds) for source in sources], [], {}, name))
            for helper in helpers:
                helper.consumers[name] = kinds
        self.output, self.origins = f"call:{name}", origins
        steps[-1].outputs, steps[-1].consumers = [self.output], {GATEWAY: yields & (wanted or yields)}
        self._begun, self._is_shared = False, wanted is not None
        self._yields = yields
        self._read: set[Placement] = set()
        contexts = {name: context for name, (_, context) in parts.items()}
        super().__init__(
            router,
            RunSpec(id_, steps, (), contexts, True, max(seconds, 1e-3), affinity=affinity, is_open=True),
        )
        self._under_way = True
        self.parts = list(self.placements.values())
        self.call = self.parts[-1]
        self._inputs = {(part, origin): f"{id_}/{origin}/to/{name}" for part in parts for origin in origins}
        for stream in set(self._inputs.values()):
            self.open_stream(stream, {step.node.name: mask_of(step.node.accepts) for step in steps})

    @property
    def is_failing_over(self) -> bool:
        return self._failover.active

    def begin(self) -> None:
        try:
            self.router.admit(self.spec)  # again, since a burst of calls is all made before any is queued
        except Failure as failure:
            self.fail(failure)
        self._begun = True
        self.advance()

    def give(self, placement: Placement, origin: str, record: Record) -> None:
        self.log_of(placement, origin).append(record)
        self.hold(record.size)
        if placement.state is State.PENDING:
            self.advance()

    def has_room(self, placement: Placement, origin: str, kept_bytes: int | None) -> bool:
        before, room = (log := self.log_of(placement, origin)).size, log.make_room(kept_bytes)
        self.hold(log.size - before)
        return room

    async def progress_of(self, placement: Placement, origin: str) -> None:
        """Returns once the stage has read more of what it was given."""
        progress = asyncio.Event()
        self.log_of(placement, origin).on_progress = progress.set
        await progress.wait()

    def end_input(self, placement: Placement, origin: str) -> None:
        self.log_of(placement, origin).finish(End())
        self.advance()

    def read_by_caller(self, placement: Placement) -> None:
        self._read.add(placement)
        if not placement.keep and placement.state in (State.RUNNING, State.ENDED):
            self._subscribe(placement)
        self.check_complete()

    async def absorb(self, other: "CallRun") -> None:
        """The other call becomes an input of this one, and its placements ours, wherever they stand."""
        producer, readers = other.call, {}
        for step in (part.step for part in self.parts):
            readers[step.name] = kinds = mask_of(step.node.accepts) & other._yields
            step.edges.append(Edge(producer.name, producer.name, kinds))
            step.node.inputs.append(producer.name)
        if other._is_shared:  # it has not been offered yet
            producer.step.consumers |= readers
        else:
            producer.step.outputs, producer.step.consumers = [], readers
            self._hand_over(producer)
        self.answer.outputs |= {name: p for name, p in other.answer.outputs.items() if p.step.outputs}
        self._read |= other._read
        for placement in other.placements.values():
            placement.run = self
            if placement.state is State.QUEUED:  # its timer is the other's
                other.unplace(placement)
        self.placements = other.placements | self.placements
        self.spec.contexts = {**other.spec.contexts, **self.spec.contexts}
        self._inputs |= other._inputs
        self._held_streams += other._held_streams
        self._held_bytes += other._held_bytes
        other.placements, other._held_streams, other._held_bytes, other.on_closed = {}, [], 0, None
        other.answer.outputs = {}
        other.close()
        if producer.replica:  # the notice would replace the next stage's own subscription, if it came later
            await producer.replica.round_trip()

    def check_complete(self) -> None:
        if self._read.issuperset(self.answer.outputs.values()):
            super().check_complete()

    def advance(self) -> None:
        if self._begun:
            super().advance()

    def input_of(self, placement: Placement, origin: str) -> str:
        return self._inputs[placement.name, origin]

    def _subscribe(self, placement: Placement) -> None:
        """Until the caller reads, the call may yet become another's input, which must find all of it."""
        if placement in self._read or placement.keep:
            super()._subscribe(placement)

    def _hand_over(self, producer: Placement) -> None:
        """A worker that was told that the caller reads its stream must now keep it for the next stage."""
        history = producer.history
        records, history.unread = history.unread, []
        if history.reader and history.reader.end is not None and producer.lost:
            self.stand_in(producer, records, history.reader.end)
        elif history.reader and not producer.keep:
            history.reader = None
        if producer.replica:
            leaving = {} if history.reader else {GATEWAY: ALL_KINDS}
            for name, kinds in (producer.step.consumers | leaving).items():
                notice = Reader(stage_of(name), kinds, 0, lambda records: None, lambda *why: None)
                notice.attach(producer.replica.link, producer.stream)
                notice.detach(permanent=name in leaving)
