"""What a request may ask of a Piper stage."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from omnistage.engine import RequestError

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
SLOWEST, FASTEST = 0.25, 4.0


@dataclass(frozen=True, slots=True)
class Delivery:
    speaker: int | None = None
    speed: float = 1.0


def read_delivery(params: Mapping[str, Any], own_name: str, speakers: Mapping[str, int]) -> Delivery:
    settings = {name: value for name, value in params.items() if value is not None}
    voice, speed = str(settings.pop("voice", own_name)), settings.pop("speed", 1.0)
    for name in settings:
        raise RequestError(
            f"{name} is not a setting of this stage, which takes speed, voice",
            param=name,
            code="unsupported_parameter",
        )
    if voice != own_name and voice not in speakers and voice not in OPENAI_VOICES:
        known = ", ".join([own_name, *list(speakers)[:10], *OPENAI_VOICES])
        raise RequestError(f"there is no voice {voice[:100]!r}; use one of {known}", param="voice")
    if type(speed) not in (int, float) or not SLOWEST <= speed <= FASTEST:
        raise RequestError(f"speed must be a number from {SLOWEST} to {FASTEST}", param="speed")
    return Delivery(speakers.get(voice), speed)
