"""A run's answer, in batches that take little of the loop's time and are counted in the budget."""

from collections import deque
from typing import cast

from msgspec import Raw

from omnistage.gateway.server.budget import Claim
from omnistage.gateway.server.tasks import own_turn
from omnistage.routing.run import Run
from omnistage.transport.messages import Buffer, Record

_AT_ONCE_BYTES = 16 << 10
_BATCH_BYTES = 128 << 10
"""About a thousand tokens."""
_MEDIA_DISCOUNT = 16
"""Samples and pixels are encoded off the loop."""

Batches = list[tuple[str, list[Record]]]


class Reading:
    def __init__(self, run: Run, claim: Claim) -> None:
        """`claim` has counted each record as it arrived."""
        self.run, self.answer, self._claim = run, run.answer, claim
        self._backlog: deque[tuple[str, deque[Record]]] = deque()
        self._given: Batches = []
        self._spent = 0

    @property
    def is_over(self) -> bool:
        """What is left follows without a wait."""
        return self.run.closed and not (self.run.failure or self._backlog)

    async def read(self) -> Batches:
        """Nothing at the end. It empties the batches that it gave before. Raises `Failure`."""
        for _, records in self._given:
            records.clear()
        if not self._backlog:
            self._given = await self.answer.read()
            if (size := _size_of(self._given)) <= _AT_ONCE_BYTES:
                self._spend(size, 0)
                return self._given
            self._backlog += [(output, deque(records)) for output, records in self._given]
        await own_turn()
        self._given = [self._next_batch()]
        self._spend(size := _size_of(self._given), 2 * size)  # as chunks, and encoded for the client
        return self._given

    def _spend(self, size: int, copies: int) -> None:
        """A batch counts until the next is there. A whole answer stays counted, for what is made of it."""
        self._claim.hold(-self._spent)
        self._spent = 0
        if copies:
            self._claim.take_for_answer(copies)
        self._spent = copies + (size if self.run.spec.streamed else 0)

    def _next_batch(self) -> tuple[str, list[Record]]:
        output, waiting = self._backlog[0]
        batch, room = [], _BATCH_BYTES
        undivided = output == "transcript" and len(self.answer.outputs) > 1
        while waiting and (room > 0 or undivided):
            batch.append(record := waiting.popleft())
            room -= record.size // _MEDIA_DISCOUNT if record.buffers else record.size
        if not waiting:
            self._backlog.popleft()
        return output, batch


def values_of(data: list[Record]) -> list[Raw]:
    """As the JSON that they came in."""
    return [Raw(bytes(cast(Buffer, record.buffers[0]))) for record in data]


def _size_of(batches: Batches) -> int:
    return sum([record.size for _, records in batches for record in records])
