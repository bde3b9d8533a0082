"""The engine of a `vllm` stage's follower: the leader's configuration, and ranks with no scheduler."""

from omnistage.engines.vllm.engine import VllmEngine, off_loop


class VllmFollower(VllmEngine):
    async def setup(self) -> None:
        await off_loop(self._start_ranks)

    def _start_ranks(self) -> None:
        with self._starting() as (flags, _):
            self._configure(flags)
