"""A transcript with its times, as OpenAI's verbose JSON, SubRip or WebVTT."""

from collections.abc import Iterable
from html import escape
from typing import Any

from msgspec import Struct, ValidationError, convert

from omnistage.chunks import Chunk, Data, Text
from omnistage.gateway.cues import Cue, cues_of
from omnistage.routing.failure import Failure


class _Segment(Struct):
    start: float
    end: float
    text: str


class Transcript:
    """Beside its text, a stage can yield `Data({"language": ...})` and `Data({"segment": ...})`."""

    def __init__(self, seconds: float, language: str | None) -> None:
        self._seconds, self._language = seconds, language
        self._pieces: list[str] = []
        self._segments: list[dict[str, Any]] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            if isinstance(chunk, Text):
                self._pieces.append(chunk.text)
            elif isinstance(chunk, Data) and isinstance(chunk.json, dict):
                self._language = chunk.json.get("language", self._language)
                if "segment" in chunk.json:
                    self._add_segment(chunk.json["segment"])

    def details(self) -> dict[str, Any]:
        segments = [{"id": number, **segment} for number, segment in enumerate(self._timed())]
        language = self._language or "unknown"
        return {"language": language, "duration": self._seconds, "segments": segments}

    def srt(self) -> str:
        return "".join(f"{number}\n{_written(cue, ',')}" for number, cue in enumerate(self._cues(), 1))

    def vtt(self) -> str:
        cues = (cue._replace(lines=[escape(line, False) for line in cue.lines]) for cue in self._cues())
        return "WEBVTT\n\n" + "".join(_written(cue, ".") for cue in cues)

    def _cues(self) -> list[Cue]:
        return [cue for each in self._timed() for cue in cues_of(each["text"], each["start"], each["end"])]

    def _add_segment(self, segment: Any) -> None:
        try:
            convert(segment, _Segment)
        except ValidationError as error:
            raise Failure(502, f"the transcribing stage yielded a malformed segment: {error}") from None
        self._segments.append(segment)

    def _timed(self) -> list[dict[str, Any]]:
        segments = self._segments or [{"start": 0.0, "end": self._seconds, "text": self.text}]
        return [segment for segment in segments if segment["text"].strip()]


def _written(cue: Cue, point: str) -> str:
    return "\n".join([f"{_clock(cue.start, point)} --> {_clock(cue.end, point)}", *cue.lines, "\n"])


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
