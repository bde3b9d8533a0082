"""The language to try first. Detecting one costs a pass of the encoder, and checking a guess next to none."""

from collections import OrderedDict
from typing import Any

_MOST_SESSIONS = 4096


class WrongGuess(Exception):
    pass


class Languages:
    def __init__(self) -> None:
        self._last = "en"
        self._of_session: OrderedDict[str, str] = OrderedDict()

    def guess(self, session: str) -> str:
        return self._of_session.get(session, self._last)

    def remember(self, session: str, language: str) -> None:
        self._last = self._of_session[session] = language
        self._of_session.move_to_end(session)
        if len(self._of_session) > _MOST_SESSIONS:
            self._of_session.popitem(last=False)


def check_guess(result: Any) -> None:
    """Whisper's second token is the language, and its likeliest one is what detection would choose."""
    if result.prompt_logprobs[1][result.prompt_token_ids[1]].rank != 1:
        raise WrongGuess
