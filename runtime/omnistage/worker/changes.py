"""Sleep, wake and weight updates at one replica: one at a time, and never under a running request."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any

from msgspec import json
from msgspec.structs import replace

from omnistage.engine import Engine, RequestError
from omnistage.placement_protocol import (
    SLEEP,
    TRAITS,
    UPDATE_WEIGHTS,
    WAKE,
    Call,
    Change,
    ReplicaState,
    Reply,
)
from omnistage.spec.stage import Stage
from omnistage.worker import rpc

logger = logging.getLogger(__name__)
_ENGINE_SECONDS = 1800
"""An engine is not interrupted when its caller stops waiting, since that would leave it half changed."""
_REPLY_SECONDS = 0.5
"""For the caller to hear why a replica is about to exit."""


class Changes:
    def __init__(
        self,
        stage: Stage,
        engine: Engine,
        busy: Callable[[], int],
        on_change: Callable[[], None],
        on_broken: Callable[[Exception], None],
    ) -> None:
        traits = {name: bool(said) for name in TRAITS if (said := getattr(engine, name)) is not None}
        self.state = ReplicaState(
            rpc.offered_methods(engine), _model_of(stage), Change(), Change(), False, {}, traits
        )
        """Replaced whole when it changes."""
        self._engine, self._busy, self._on_change, self._on_broken = engine, busy, on_change, on_broken
        self._pending: dict[int, asyncio.Task[Reply]] = {}
        self._replies: dict[str, Reply] = {}
        self._spoilt = False
        self._turn = asyncio.Lock()
        self._stirred = asyncio.Event()

    @property
    def asleep(self) -> bool:
        return self.state.sleep_state.method == SLEEP

    def stir(self) -> None:
        """A request has ended."""
        self._stirred.set()

    def publish_holds(self, holds: dict[int, list[str]]) -> None:
        self.state = replace(self.state, holds=holds)
        self._on_change()

    async def answer(self, call: Call) -> Reply:
        """Several gateways may ask for the same change. It is made once, and each gets its result."""
        if call.version not in self._pending:
            try:
                bound = self._bind(call)
            except RequestError as error:
                return rpc.failure(call, error)
            if call.version <= self._last_like(call).version:
                return self._repeat(call)
            self._pending[call.version] = asyncio.create_task(self._carry_out(call, bound))
            self._publish()
        task = self._pending[call.version]
        await asyncio.wait([task], timeout=call.seconds + 0.1)  # after the task's own wait, which says more
        if not task.done():
            return rpc.failure(call, f"not done in {call.seconds:g} s, and it goes on")
        return Reply(call.id, task.result().result, task.result().error)

    def _bind(self, call: Call) -> partial[Any]:
        bound = rpc.bind(self._engine, call)
        if not call.version:
            raise RequestError(f"{call.method} needs a version: call it through the gateway")
        if call.method == SLEEP and WAKE not in self.state.methods:
            raise RequestError("the engine offers `sleep` but no `wake`")
        return bound

    def _last_like(self, call: Call) -> Change:
        return self.state.weights if call.method == UPDATE_WEIGHTS else self.state.sleep_state

    def _repeat(self, call: Call) -> Reply:
        if call.version < (last := self._last_like(call)).version:
            return rpc.failure(call, f"a later {last.method} has taken its place")
        return Reply(call.id, self._replies[call.method].result, self._replies[call.method].error)

    async def _carry_out(self, call: Call, bound: partial[Any]) -> Reply:
        made = None
        try:
            try:
                async with asyncio.timeout(call.seconds):
                    while (
                        call.method != WAKE and self._busy() and call.version > self._last_like(call).version
                    ):
                        self._stirred.clear()
                        await self._stirred.wait()
            except TimeoutError:
                return rpc.failure(call, f"requests still ran after {call.seconds:g} s, so it has not begun")
            async with self._turn:
                if call.version <= self._last_like(call).version:
                    return self._repeat(call)
                async with asyncio.timeout(_ENGINE_SECONDS):
                    result = None if self._is_so_already(call) else await rpc.invoke(bound)
                made = Change(call.version, call.method, call.arguments, self.state.model)
                self._replies[call.method] = reply = rpc.success(call, result)
                logger.info("%s is done, as version %d", call.method, call.version)
                return reply
        except Exception as error:
            if isinstance(error, RequestError) or call.method != UPDATE_WEIGHTS:
                return rpc.failure(call, error)
            text = f"{call.method} failed ({type(error).__name__}: {error}) and may be half done"
            self._spoilt = True
            asyncio.get_running_loop().call_later(_REPLY_SECONDS, self._on_broken, RuntimeError(text))
            return rpc.failure(call, f"{text}, so the replica restarts")
        finally:
            del self._pending[call.version]
            self._publish(made)

    def _is_so_already(self, call: Call) -> bool:
        if call.method == SLEEP:
            return self.asleep and call.arguments == self.state.sleep_state.arguments
        return call.method == WAKE and not self.asleep

    def _publish(self, made: Change | None = None) -> None:
        weights, sleep_state = self.state.weights, self.state.sleep_state
        if made:
            weights, sleep_state = (made, sleep_state) if made.method == UPDATE_WEIGHTS else (weights, made)
        changing = bool(self._pending) or self._spoilt
        self.state = replace(self.state, weights=weights, sleep_state=sleep_state, changing=changing)
        self.stir()
        self._on_change()


def _model_of(stage: Stage) -> str:
    """An edit that names another model must not have the old one's checkpoint loaded over it."""
    return sha256(json.encode(stage.source.weights, order="sorted")).hexdigest()[:12]
