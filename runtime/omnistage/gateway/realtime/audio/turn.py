"""One recording on its way through the stages that hear it, and what its client is told of that."""

from typing import Any, Literal

from omnistage.chunks import Audio, Chunk
from omnistage.gateway.playground.waterfall import Waterfall
from omnistage.gateway.realtime.items import Message
from omnistage.gateway.realtime.outbox import Outbox
from omnistage.gateway.realtime.settings import Settings
from omnistage.gateway.server.errors import error_body
from omnistage.routing.run import Run
from omnistage.transport.codec import to_record

Way = Literal["whole", "speculative", "live"]
"""Heard once it is committed; in a pause that may be its end; or while it is spoken."""
_EVENT = "conversation.item.input_audio_transcription"


class Turn:
    def __init__(
        self,
        item: Message,
        place: int,
        settings: Settings,
        waterfall: Waterfall,
        outbox: Outbox | None,
        way: Way,
    ) -> None:
        self.item, self.part = item, item.parts[place]
        self.settings, self.waterfall, self.way = settings, waterfall, way
        self.seconds = self.part.audio.seconds if self.part.audio else 0.0
        self.is_committed = self.is_heard = self.has_told = False
        self.tells_deltas = True
        self.data: list[Any] = []
        self.samples = 0
        """That a live turn has been given."""
        is_shown = settings.audio.input.transcription or settings.type == "transcription"
        self._outbox, self._place = outbox if is_shown else None, place
        self._run: Run | None = None
        self._unsent: list[Audio] = []
        self._untold = ""

    def first_chunks(self) -> list[Chunk]:
        return [self.part.audio] if self.part.audio and self.way != "live" else []

    def attach(self, run: Run) -> None:
        self._run = run
        self._catch_up()

    def add_audio(self, audio: Audio) -> None:
        self.samples += len(audio.samples)
        if len(audio.samples):
            self._unsent.append(audio)
            self._catch_up()

    def add_text(self, delta: str) -> None:
        self._untold += delta
        if self._untold and self.tells_deltas and (self.is_committed or self.way == "live"):
            self._tell("delta", delta=self._untold)
            self._untold, self.has_told = "", True

    def commit(self) -> None:
        self.is_committed = True
        self.add_text("")
        self._catch_up()

    def finish(self) -> None:
        self._run = None
        if failure := self.part.failure:
            self._tell("failed", error=error_body(failure)["error"])
        else:
            usage = {"type": "duration", "seconds": self.seconds}
            self._tell(
                "completed",
                transcript=self.part.text,
                usage=usage,
                **{"data": self.data} if self.data else {},
            )

    def _catch_up(self) -> None:
        if self._run and self.way == "live":
            self._run.add_input([to_record(audio) for audio in self._unsent], self.is_committed)
            self._unsent = []
        elif self._run and self.is_committed:
            self._run.confirm()

    def _tell(self, ending: str, **fields: object) -> None:
        if self._outbox:
            self._outbox.send(f"{_EVENT}.{ending}", item_id=self.item.id, content_index=self._place, **fields)
