"""Streamed text as sentences to speak.

It reads a character at a time, so the sentences never depend on how the text was cut into chunks.
"""

import re
import unicodedata
from collections.abc import AsyncIterable, AsyncIterator, Iterator

from omnistage.chunks import Chunk, Text

LONGEST = 300
"""Characters. Synthesis takes time and memory that grow faster than a sentence's length."""

FIRST_CLAUSE = 24
"""Characters. The first sentence is spoken from a clause as long as this, and each later piece of it is at
least twice all that went before, which is playing meanwhile."""

CLAUSE_ENDS = (",", ";", ":", "\N{EM DASH}")
UNSPACED_CLAUSE_ENDS = "\N{FULLWIDTH COMMA}\N{FULLWIDTH SEMICOLON}\N{IDEOGRAPHIC COMMA}"
STOPS = ".!?…।؟"
UNSPACED_STOPS = "。\N{FULLWIDTH EXCLAMATION MARK}\N{FULLWIDTH QUESTION MARK}"
CLOSERS = "\"')]»”\N{RIGHT SINGLE QUOTATION MARK}"
NOT_AN_END = re.compile(
    r"""
    (?: (?<![\w'\N{RIGHT SINGLE QUOTATION MARK}°])
        (?: (?i: mr|mrs|ms|dr|prof|st|mt|jr|sr|vs|cf|approx|fig|inc|ltd|dept|ave|capt|lt|sgt )
          | Jan|Feb|Aug|Sep|Sept|Oct|Nov|Dec|Gen|Rev|Sen|Gov
          | [A-HJ-Z]                    # an initial
          | (?: [^\W\d]\. )+ [^\W\d]    # e.g, U.S, p.m
        )
      | ^\s* \d{1,3}                    # a list item's number
    ) \.$
    """,
    re.VERBOSE,
)


async def sentences_in(chunks: AsyncIterable[Chunk]) -> AsyncIterator[str]:
    # One splitter a source: two stages that write at once must not garble each other's sentences.
    splitters: dict[str, Sentences] = {}
    async for chunk in chunks:
        if isinstance(chunk, Text):
            for sentence in splitters.setdefault(chunk.source, Sentences()).feed(chunk.text):
                yield sentence
    for splitter in splitters.values():
        for sentence in splitter.finish():
            yield sentence


class Sentences:
    def __init__(self, splits_first: bool = True) -> None:
        self._pending = ""
        self._starts_line = True
        self._clauses: int | None = 0 if splits_first else None
        """The characters of the first sentence that have been given. None once all have."""

    def feed(self, text: str) -> Iterator[str]:
        for character in text:
            if sentence := self._step(character):
                yield sentence

    def finish(self) -> Iterator[str]:
        return self.feed("\n")

    def _step(self, character: str) -> str:
        if character == "\n":
            sentence, self._starts_line = self._take(len(self._pending)), True
            return sentence
        if character.isspace() and self._at_end():
            return self._take(len(self._pending))
        if character.isspace() and self._pending.endswith(CLAUSE_ENDS) and (clause := self._take_clause()):
            return clause
        self._pending += character
        if character in UNSPACED_CLAUSE_ENDS and (clause := self._take_clause()):
            return clause
        if character in UNSPACED_STOPS:
            return self._take(len(self._pending))
        return self._take(self._best_break()) if len(self._pending) >= LONGEST else ""

    def _at_end(self) -> bool:
        text = self._pending.rstrip(CLOSERS)
        if not text.endswith(tuple(STOPS)):
            return False
        exception = NOT_AN_END.search(text)
        # A number alone is a list item's only at the start of a line.
        return not exception or (text[-2].isdigit() and not self._starts_line)

    def _take_clause(self) -> str:
        if (given := self._clauses) is None or len(self._pending) < max(FIRST_CLAUSE, 2 * given):
            return ""
        clause = self._take(len(self._pending))
        self._clauses = given + len(clause)
        return clause

    def _best_break(self) -> int:
        for marks in ((", ", "; ", ": ", "\N{FULLWIDTH COMMA}"), (" ",)):
            if (place := max(self._pending.rfind(mark) for mark in marks)) >= LONGEST // 3:
                return place + 1
        return len(self._pending)

    def _take(self, length: int) -> str:
        sentence = _as_text(self._pending[:length])
        self._pending, self._starts_line = self._pending[length:], False
        self._clauses = None if sentence else self._clauses
        return sentence


def _as_text(text: str) -> str:
    """Piper would take [[this]] for phonemes. Empty if there is nothing to say."""
    text = "".join(" " if c in "[]" or unicodedata.category(c) in ("Cc", "Cs") else c for c in text)
    return " ".join(text.split()) if any(c.isalnum() for c in text) else ""
