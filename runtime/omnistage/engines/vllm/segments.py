"""A speech model's timestamp tokens, as the segments of a subtitle file."""

from collections.abc import Iterator, Sequence

TICK_SECONDS = 0.02


def split_segments(ids: Sequence[int], zero: int, seconds: float) -> Iterator[tuple[float, float, list[int]]]:
    """Each run of words with its start and end. `zero` is the first timestamp token; times never go back."""
    start = 0.0
    words: list[int] = []
    for token in ids:
        if token < zero:
            words.append(token)
            continue
        time = min(max(start, (token - zero) * TICK_SECONDS), seconds)
        if words:
            yield start, time, words
        start, words = time, []
    if words:
        yield start, seconds, words
