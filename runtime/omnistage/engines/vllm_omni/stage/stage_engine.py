"""What a member needs of its engine, whichever kind it is."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from omnistage.engines.vllm_omni.messages import Frame


@dataclass(frozen=True, slots=True)
class Output:
    request: str
    frames: Sequence[Frame]
    finished: bool
    paused: bool = False
    """The request stays in the engine, and waits for more input."""


class Weights(Protocol):
    async def sleep(self, level: Any) -> None: ...
    async def wake(self) -> None: ...


class StageEngine(Protocol):
    client: Any
    """vLLM-Omni's client of the engine's process."""
    chunked: bool
    capacity: int
    deterministic: bool
    """It gives one output for each payload, and a second replica would give as many, of the same lengths."""

    @property
    def weights(self) -> Weights: ...

    async def set_up(self, first_model: str) -> None:
        """`first_model` is the one that the conductor has, whatever weights have come since."""

    def prepare(self, frames: Sequence[Frame]) -> tuple[str, Awaitable[None]]:
        """The id of the request in these frames, and what adds it to the engine."""

    async def abort(self, requests: list[str]) -> None: ...

    async def call_ranks(self, method: Any, args: Any, kwargs: Any) -> list[dict[str, Any]]: ...

    async def outputs(self) -> list[Output]:
        """Waits for some. Raises if the engine has died."""
