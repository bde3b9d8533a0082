"""Streamed text as sentences to speak.

It reads a character at a time, so the sentences never depend on how the text was cut into chunks.
"""

import re
from collections.abc import Iterator

from omnistage.engines.piper.markdown import spoken_form

LONGEST = 300
"""Characters. Synthesis takes time and memory that grow faster than a sentence's length."""

STOPS = ".!?…।؟"
UNSPACED_STOPS = "。\N{FULLWIDTH EXCLAMATION MARK}\N{FULLWIDTH QUESTION MARK}"
CLOSERS = "\"')]*_`»”\N{RIGHT SINGLE QUOTATION MARK}"
FENCES = ("```", "~~~")
NOT_AN_END = re.compile(
    r"""
    (?: (?<![\w'\N{RIGHT SINGLE QUOTATION MARK}°])
        (?: (?i: mr|mrs|ms|dr|prof|st|mt|jr|sr|vs|cf|approx|fig|inc|ltd|dept|ave|capt|lt|sgt )
          | Jan|Feb|Aug|Sep|Sept|Oct|Nov|Dec|Gen|Rev|Sen|Gov
          | [A-HJ-Z]                    # an initial
          | (?: [^\W\d]\. )+ [^\W\d]    # e.g, U.S, p.m
        )
      | ^[\s#*>]* \d{1,3}               # a list item's number
    ) \.$
    """,
    re.VERBOSE,
)


class Sentences:
    def __init__(self) -> None:
        self._pending = ""
        self._starts_line = True
        self._in_code = False

    def feed(self, text: str) -> Iterator[str]:
        for character in text:
            if sentence := self._step(character):
                yield sentence

    def finish(self) -> Iterator[str]:
        return self.feed("\n")

    def _step(self, character: str) -> str:
        if character == "\n":
            return self._end_line()
        if self._in_code or self._at_fence():
            self._pending = (self._pending + character).lstrip()[:LONGEST]
            return ""
        if character.isspace() and self._at_end():
            return self._take(len(self._pending))
        self._pending += character
        if character in UNSPACED_STOPS:
            return self._take(len(self._pending))
        return self._take(self._best_break()) if len(self._pending) >= LONGEST else ""

    def _end_line(self) -> str:
        fence = self._at_fence()
        sentence = "" if fence or self._in_code else self._take(len(self._pending))
        self._in_code ^= fence
        self._pending, self._starts_line = "", True
        return sentence

    def _at_fence(self) -> bool:
        line = self._pending.lstrip()
        # Backticks later in the line make it inline code.
        return self._starts_line and line.startswith(FENCES) and "`" not in line.lstrip("`")

    def _at_end(self) -> bool:
        text = self._pending.rstrip(CLOSERS)
        if not text.endswith(tuple(STOPS)):
            return False
        exception = NOT_AN_END.search(text)
        # A number alone is a list item's only at the start of a line.
        return not exception or (text[-2].isdigit() and not self._starts_line)

    def _best_break(self) -> int:
        for marks in ((", ", "; ", ": ", "\N{FULLWIDTH COMMA}"), (" ",)):
            if (place := max(self._pending.rfind(mark) for mark in marks)) >= LONGEST // 3:
                return place + 1
        return len(self._pending)

    def _take(self, length: int) -> str:
        sentence = spoken_form(self._pending[:length], starts_line=self._starts_line)
        self._pending, self._starts_line = self._pending[length:], False
        return sentence
