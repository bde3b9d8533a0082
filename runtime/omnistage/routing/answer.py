"""A request's output streams, on their way to the client."""

import asyncio

from omnistage.placement_protocol import merged_end
from omnistage.routing.failure import Failure
from omnistage.routing.placement import Placement, State
from omnistage.routing.plan import CLIENT_KINDS
from omnistage.routing.run_state import RunState
from omnistage.spec.base import GATEWAY, REQUEST, SINK_OUTPUTS
from omnistage.transport.codec import AUDIO, DATA, TEXT
from omnistage.transport.messages import ALL_KINDS, End, Record
from omnistage.transport.reader import KEEP_BYTES, Reader

_WINDOW = 1 << 20
"""What the gateway holds of one stream for a client that reads slowly."""


class Answer:
    def __init__(self, run: RunState) -> None:
        self.outputs: dict[str, Placement] = {}
        self._sinks: list[tuple[str, Placement]] = []
        for placement in run.placements.values():
            for output in placement.step.outputs:
                if output in SINK_OUTPUTS:
                    self._sinks.append((output, placement))
                else:
                    self.outputs[output] = placement
        self._only_audio = all(record.kind == AUDIO for record in run.spec.input)
        self._run = run
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def complete(self) -> bool:
        return all(_end_of(placement) is not None for _, placement in (*self.outputs.items(), *self._sinks))

    @property
    def has_data(self) -> bool:
        return any(output == "data" for output, _ in self._sinks)

    @property
    def end(self) -> End:
        """Of the answer, with the tokens that sinks have used too."""
        end = merged_end(filter(None, (self.end_of(name) for name in self.outputs if name != "transcript")))
        for _, sink in self._sinks:
            end.usage |= (_end_of(sink) or End()).usage
        return end

    @property
    def heard_no_speech(self) -> bool:
        """The request held only recordings, which gave the stages that answer nothing to work on."""
        placements = self._run.placements.values()
        first = [p for p in placements if any(edge.origin == REQUEST for edge in p.step.edges)]
        return (
            self._only_audio
            and bool(self.outputs.keys() - {"transcript"})
            and all(p.state is State.SKIPPED for output, p in self.outputs.items() if output != "transcript")
            and not any(placement.produced & (TEXT | AUDIO) for placement in first)
        )

    def end_of(self, output: str) -> End | None:
        return _end_of(self.outputs[output])

    async def read(self, only: str | None = None) -> list[tuple[str, list[Record]]]:
        """What has come since the last call, of all outputs or of one. Empty at the end. Raises `Failure`."""
        run = self._run
        while True:
            if found := self._take(only):
                return found
            if run.failure:
                raise run.failure
            if run.closed or (only and self.end_of(only)):
                return []
            self._waiters.append(waiter := run.router.loop.create_future())
            await waiter

    def discard(self, only: str | None = None) -> None:
        """Nobody will read on, of all outputs or of one."""
        for placement in self._run.placements.values():
            if only and placement.step.outputs not in ([], [only]):
                continue
            placement.history.unread, placement.history.resumed = [], []
            if reader := placement.history.reader:
                reader.kept = None

    def wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)

    def reader_for(self, placement: Placement) -> Reader:
        def on_records(records: list[Record]) -> None:
            placement.run.on_records(placement, records)

        def on_lost(reason: str, permanent: bool) -> None:
            placement.run.lose_stream(placement, reason, permanent)

        if placement.keep:  # never held up by credit, so a round trip to its producer updates the copy
            return Reader(GATEWAY, ALL_KINDS, 2 * KEEP_BYTES, on_records, on_lost, keep=True)
        return Reader(GATEWAY, placement.step.consumers[GATEWAY], _WINDOW, on_records, on_lost)

    def add(self, placement: Placement, records: list[Record]) -> None:
        """What its reader has got."""
        history, step = placement.history, placement.step
        assert history.reader
        wanted, whole = step.consumers.get(GATEWAY, 0), any(map(self._is_whole, step.outputs))
        held = passed = 0
        for record in records:
            if record.kind & wanted:
                history.unread.append(record)
                held += record.size
            else:
                passed += record.size
        self._hold(held)
        self._tell_owner(held if history.reader.kept is None else 2 * held + passed)
        if whole:
            self._count(placement, held)
        history.reader.consumed(passed + held * whole)
        if not whole or history.reader.end is not None:
            self.wake()

    def _is_whole(self, output: str) -> bool:
        """Beside an answer, a transcript is given whole, so that its stage can start over until then."""
        return not self._run.spec.streamed or (output == "transcript" and len(self.outputs) > 1)

    def _hold(self, size: int) -> None:
        if not (self._run.closed or self._run.spec.count):
            self._run.hold(size)

    def _tell_owner(self, size: int) -> None:
        """The copy that is kept for a resume counts too."""
        if count := self._run.spec.count:
            try:
                count(size)
            except Failure as failure:
                self._run.fail(failure.with_traceback(None))

    def _count(self, placement: Placement, size: int) -> None:
        run = self._run
        run.spec.tally.size += size
        if run.spec.tally.size > (limit := run.router.bounds.answer_bytes):
            message = f"the answer is larger than {limit / 2**20:g} MiB; ask for it as a stream"
            run.fail(Failure(400, message, stage=placement.name, param="stream", code="answer_too_large"))

    def _take(self, only: str | None) -> list[tuple[str, list[Record]]]:
        run = self._run
        found: list[tuple[str, list[Record]]] = []
        if not run.spec.streamed and (run.failure or not run.closed):
            return found
        for output, placement in (*self.outputs.items(), *self._sinks):
            history = placement.history
            if not history.unread or not (reader := history.reader) or only not in (None, output):
                continue
            if not self._is_whole(output):
                reader.consumed(size := sum([record.size for record in history.unread]))
                self._hold(-size)
            elif reader.end is None:
                continue
            if len(placement.step.outputs) == 1:
                found.append((output, history.unread))
            else:
                for each in placement.step.outputs:
                    kinds = CLIENT_KINDS[each] | (DATA if each == "text" else 0)  # see `showing_prompt`
                    if records := [record for record in history.unread if record.kind & kinds]:
                        found.append((each, records))
            history.unread, history.exposed = [], True
        return found


def _end_of(placement: Placement) -> End | None:
    if placement.state is State.SKIPPED:
        return placement.end
    return placement.history.reader.end if placement.history.reader else None
