"""A run's chunks as one choice of a plain completion, whole or in events."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import json

from omnistage.chunks import Data, Text
from omnistage.gateway.openai.choices import Choice, Head
from omnistage.gateway.openai.completion_body import CompletionBody, Prompt
from omnistage.gateway.openai.prompt_details import PromptDetails
from omnistage.gateway.reading import Batches, Reading
from omnistage.gateway.server.errors import unsupported
from omnistage.gateway.server.replies import JsonList, JsonText, Piece, event_pieces
from omnistage.transport.codec import to_chunk


class TextChoice(Choice):
    def __init__(
        self, body: CompletionBody, head: Head, index: int, reading: Reading, prompt: Prompt
    ) -> None:
        super().__init__(body, head, index, reading)
        self._body, self._awaits_echo = body, body.stage_echoes
        self._echoed = prompt if body.echo and isinstance(prompt, str) else ""
        self._offset = 0
        self._scored = body.logprobs is not None
        self._about_prompt: dict[str, Any] = {}

    async def whole(self) -> list[dict[str, Any]]:
        text, ids = JsonText(), JsonList()
        columns = {name: JsonList() for name in self._columns([]) or ()}
        text.add("" if self._awaits_echo else self._echoed)
        while batches := await self.reading.read():
            chunks = list(self._texts(batches))
            text.add("".join([chunk.text for chunk in chunks]))
            ids.extend([token for chunk in chunks for token in chunk.token_ids] if self.shows_ids else ())
            scored = self._columns([item for chunk in chunks for item in chunk.logprobs]) or {}
            for name, items in scored.items():
                columns[name].extend(items)
        shown = {"logprobs": columns or None} | ({"token_ids": ids} if self.shows_ids else {})
        return [self._choice(text, self._reason()) | shown | self._about_prompt]

    def greeting(self) -> list[Piece]:
        return self._event(self._choice(self._echoed)) if self._echoed and not self._awaits_echo else []

    async def events(self, lead: list[Piece], tail: Callable[[], bytes]) -> AsyncGenerator[list[Piece], None]:
        reading, before = self.reading, self.opening(self.head) + b'"text":'
        plain = None if self._scored or self.counts or self.shows_ids else self.closing(None, ())
        parts = lead
        while batches := await reading.read():
            for chunk in self._texts(batches):
                if self._about_prompt:
                    parts += self._event(self._choice("") | self._about_prompt)
                    self._about_prompt = {}
                after = plain or self.closing(self._columns(chunk.logprobs), chunk.token_ids)
                if chunk.text or chunk.logprobs or (self.shows_ids and chunk.token_ids):
                    parts += (before, json.encode(chunk.text), after)
            if parts and not reading.is_over:
                yield parts
                parts = []
        yield [*parts, *self._event(self._choice("", self._reason()) | self._about_prompt), tail()]

    def _texts(self, batches: Batches) -> Iterator[Text]:
        for record in (record for output, records in batches if output == "text" for record in records):
            if isinstance(chunk := to_chunk(record, "text"), Data):
                yield from self._take(PromptDetails.of(chunk))
            elif isinstance(chunk, Text):
                if self._awaits_echo:
                    raise unsupported("echo", "this stage echoes only a text prompt, and without `logprobs`")
                yield chunk

    def _take(self, details: PromptDetails) -> Iterator[Text]:
        if details.routed_experts:
            self._about_prompt["routed_experts"] = details.routed_experts
            return
        if self.shows_ids:
            self._about_prompt["prompt_token_ids"] = details.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            self._about_prompt["prompt_logprobs"] = details.scores()
        if self._awaits_echo:
            self._awaits_echo, first = False, {"token": details.first_token, "logprob": None}
            scored = [first, *(details.prompt_logprobs or ())] if self._scored else []
            yield Text(self._echoed or details.prompt_text, logprobs=scored)

    def _reason(self) -> str:
        return self.run.answer.end.reason or "stop"

    def _choice(self, text: str | JsonText, reason: str | None = None) -> dict[str, Any]:
        return {"index": self.index, "text": text, "logprobs": None, "finish_reason": reason}

    def _event(self, choice: dict[str, Any]) -> list[Piece]:
        return event_pieces(self.head | {"choices": [choice]})

    def _columns(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any] | None:
        """This route's older shape of logprobs. Its alternatives always include the token that was chosen."""
        if not self._scored:
            return None
        offsets = []
        for item in items:
            offsets.append(self._offset)
            self._offset += len(item["token"])
        return {
            "tokens": [item["token"] for item in items],
            "token_logprobs": [item["logprob"] for item in items],
            "top_logprobs": [None if item["logprob"] is None else _alternatives(item) for item in items],
            "text_offset": offsets,
        }


def _alternatives(item: Mapping[str, Any]) -> dict[str, float]:
    return {each["token"]: each["logprob"] for each in [*item.get("top_logprobs", ()), item]}
