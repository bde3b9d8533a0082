"""The work on a turn that is not committed yet. It is taken over if nothing changes, or else thrown away."""

import asyncio

from omnistage.chunks import Audio
from omnistage.gateway.realtime.audio.hearing import Hearing
from omnistage.gateway.realtime.audio.turn import Turn
from omnistage.gateway.realtime.items import Item
from omnistage.gateway.realtime.response import Response

_LONGEST_WAIT_SECONDS = 15
"""On the wall's clock, for a client that stops sending in the middle of a pause."""


class Draft:
    def __init__(self, hearing: Hearing) -> None:
        self.turn: Turn | None = None
        self.response: Response | None = None
        self.has_told = False
        """The client has deltas of a live turn that was thrown away, and so gets no others for it."""
        self._hearing = hearing
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, turn: Turn) -> None:
        self.discard()
        self.turn, turn.tells_deltas = turn, not self.has_told
        self._hearing.begin(turn)
        if turn.way == "speculative":
            self._timer = asyncio.get_running_loop().call_later(_LONGEST_WAIT_SECONDS, self.discard)

    def discard(self) -> None:
        self.discard_response()
        if turn := self._take_turn():
            self.has_told |= turn.has_told
            turn.item.drop()

    def discard_response(self) -> None:
        if self.response:
            self.response.discard()
        self.response = None

    def end_turn(self, audio: Audio) -> Turn | None:
        """What was begun for the turn that is committed as this recording, unless that has failed."""
        if self.turn and self.turn.part.failure:
            self.discard()
        if turn := self._take_turn():
            turn.seconds = audio.seconds
            if turn.way == "live":
                turn.add_audio(Audio(audio.samples[turn.samples :], audio.sample_rate))
                turn.part.audio = None if turn.is_heard and self._hearing.replaces_audio else audio
        return turn

    def take_response(self, items: list[Item]) -> Response | None:
        """If it is the answer to just this conversation."""
        if self.response and self.response.wish.items != items:
            self.discard_response()
        response, self.response = self.response, None
        return response

    def _take_turn(self) -> Turn | None:
        if self._timer:
            self._timer.cancel()
        turn, self.turn, self._timer = self.turn, None, None
        return turn
