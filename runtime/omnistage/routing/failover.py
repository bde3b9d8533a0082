"""Carries a request past a lost replica: fence its consumers, take stock, and run again what is needed."""

import logging
from collections.abc import Callable

from omnistage.placement_protocol import Failed, Fence, Fenced
from omnistage.routing.failure import Failure
from omnistage.routing.placement import History, Placement, State
from omnistage.routing.recovery import decide, take_stock
from omnistage.routing.run_state import RunState
from omnistage.transport.messages import End

logger = logging.getLogger(__name__)


class Failover:
    def __init__(self, run: RunState, advance: Callable[[], None]) -> None:
        self._run, self._advance = run, advance
        self._round = 0
        self._lost: list[Placement] = []
        self._reasons: dict[str, str | Failed] = {}
        self._awaited: set[Placement] = set()

    @property
    def active(self) -> bool:
        """No stage is placed while it is unknown which streams will be there."""
        return bool(self._lost)

    def lose(self, placement: Placement, reason: str | Failed) -> None:
        """A loss during a round starts another, for all that is lost by then."""
        run = self._run
        assert placement.replica
        placement.had_company = placement.replica.had_company(placement)
        placement.lost, placement.avoid = True, placement.replica
        self._lost.append(placement)
        self._reasons[placement.name] = reason
        for other in run.placements.values():
            if other is placement or other.state is State.QUEUED:
                run.unplace(other)
        self._round += 1
        self._awaited = set()
        # Producers are asked too: once they answer, the gateway has all that a lost consumer had read.
        for other in run.placements.values():
            if other.replica:
                other.replica.link.send(Fence(other.stream, self._round, [lost.name for lost in self._lost]))
                self._awaited.add(other)
        placement.pool.dispatch()
        self._settle()

    def on_fenced(self, placement: Placement, fenced: Fenced) -> None:
        if fenced.round == self._round:
            placement.positions |= fenced.positions
            placement.history.replayable &= fenced.replayable
            self.excuse(placement)

    def excuse(self, placement: Placement) -> None:
        self._awaited.discard(placement)
        self._settle()

    def _settle(self) -> None:
        run = self._run
        if self._awaited or not self._lost:
            return
        take_stock(run.placements, self._lost)
        lost, self._lost = self._lost, []
        if run.closed:
            return
        for placement in lost:
            self._stand_in_for(placement)
        decision = decide(run.placements)
        if decision.hopeless:
            placement, why = decision.hopeless
            reason = self._reasons[placement.name]
            message = (
                reason.message
                if isinstance(reason, Failed)
                else f"its replica was lost ({reason}), and {why}"
            )
            if placement.suspect:
                placement.pool.clear_suspects()
            failure = Failure(502, message, stage=placement.name, code="stage_lost")
            failure.may_start_over = not placement.retried
            run.fail(failure)
            return
        for placement in decision.same:
            self._reset(placement)
            if (reader := placement.history.reader) and placement.history.recovery == "resume":
                placement.history.resumed = list(reader.kept or ())
        for placement in decision.fresh:
            self._reset(placement)
            placement.history = History()
        for placement in decision.fresh:
            placement.pool.dispatch()
        self._advance()

    def _stand_in_for(self, placement: Placement) -> None:
        """A stream that the gateway has whole needs no replica, and a helper's just ends where it is."""
        reader = placement.history.reader
        if placement.step.node.is_helper:
            placement.state, placement.stream, placement.lost = State.SKIPPED, "", False
            placement.produced, placement.end = 0, End()
            self._run.redirect_to(placement)
        elif reader and reader.kept is not None and reader.end is not None:
            self._run.stand_in(placement, reader.kept, reader.end)
            self._run.redirect_to(placement)

    def _reset(self, placement: Placement) -> None:
        if placement.lost:
            fields = {"request": self._run.spec.id}
            logger.info("moving to another replica of %r", placement.name, extra={"fields": fields})
            placement.retries += 1
            placement.suspect = placement.retries > 1
            # During an update, the last replica with its weights may start on new ones before it answers.
            if placement.history.weights >= placement.pool.weight_sync.weights.version:
                placement.probe = placement.pool.probe()
        self._run.unplace(placement)
        placement.state, placement.stream, placement.lost = State.PENDING, "", False
        placement.produced, placement.first, placement.end = 0, None, None
