"""`autoscaling.idleAction: sleep`. A replica puts its own engine to sleep, and wakes it for any work.

It goes on taking offers meanwhile, so no gateway and no operator has to know. That is how it differs from a
sleep by a control call, under which it takes none.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic

from omnistage.engine import Engine
from omnistage.placement_protocol import SLEEP, WAKE
from omnistage.worker import rpc

logger = logging.getLogger(__name__)
_ENGINE_SECONDS = 300


class IdleSleep:
    def __init__(
        self,
        engine: Engine,
        is_in_use: Callable[[], bool],
        on_change: Callable[[], None],
        on_broken: Callable[[Exception], None],
    ) -> None:
        self.asleep = False
        """From when the engine is told to sleep, until it is awake again."""
        self._engine, self._is_in_use = engine, is_in_use
        self._on_change, self._on_broken = on_change, on_broken
        self._used_at = monotonic()
        self._turn = asyncio.Lock()
        self._waking: asyncio.Task[None] | None = None

    def note_use(self) -> None:
        self._used_at = monotonic()

    async def run(self, seconds: float) -> None:
        """Until it is cancelled."""
        if not {SLEEP, WAKE} <= set(rpc.offered_methods(self._engine)):
            logger.warning("this stage stays awake when it is idle: its engine offers no `sleep` and `wake`")
            return
        self.note_use()
        while True:
            await asyncio.sleep(self._used_at + seconds - monotonic())
            if self.asleep or self._is_in_use():
                self.note_use()
            elif monotonic() >= self._used_at + seconds:
                await self._sleep()

    def rouse(self) -> None:
        """Begins to wake it, for work that is on its way."""
        self.note_use()
        if self.asleep and not self._waking:
            self._waking = asyncio.create_task(self._wake())

    async def wake(self) -> None:
        """An engine that cannot wake is broken. It is not interrupted if whoever waits for it leaves."""
        self.rouse()
        if self._waking:
            await asyncio.shield(self._waking)
        if self.asleep:
            raise RuntimeError("the engine could not wake")

    async def _sleep(self) -> None:
        self.asleep = True
        self._on_change()
        try:
            await self._call(SLEEP)
            logger.info("idle, and asleep until the next request")
        except Exception:
            logger.exception("the engine could not sleep, and stays awake")
            self.rouse()

    async def _wake(self) -> None:
        started = monotonic()
        try:
            await self._call(WAKE)
        except Exception as error:
            self._on_broken(RuntimeError(f"the engine could not wake ({type(error).__name__}: {error})"))
            return
        logger.info("awake after %.2f s", monotonic() - started)
        self.asleep, self._waking = False, None
        self.note_use()
        self._on_change()

    async def _call(self, method: str) -> None:
        async with self._turn, asyncio.timeout(_ENGINE_SECONDS):
            await rpc.invoke(getattr(self._engine, method))
