"""A run's chunks as a chat completion, whole or in events."""

from base64 import b64encode
from collections.abc import AsyncGenerator
from time import time
from typing import Any, cast

from msgspec import json

from omnistage.chunks import Audio, Reasoning, Text, ToolCall
from omnistage.control import merged_end
from omnistage.gateway.audio_ids import NEVER_EXPIRES, audio_id
from omnistage.gateway.audio_out import AudioEncoder
from omnistage.gateway.chat_body import ChatBody
from omnistage.gateway.replies import DONE, event
from omnistage.routing.run import Run
from omnistage.transport.codec import to_chunk
from omnistage.transport.messages import End, Record

_encode = json.Encoder().encode


class ChatReply:
    def __init__(self, body: ChatBody, model: str, run: Run) -> None:
        self._body, self._run, self._answer = body, run, run.answer
        self._head = {"id": f"chatcmpl-{run.order.id}", "created": int(time()), "model": model}
        self._speaks = "audio" in run.answer.outputs
        self._writes = "text" in (body.modalities or ["text"])
        self._text: list[str] = []
        self._calls: dict[int, dict[str, Any]] = {}

    async def whole(self) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": None}
        reasoning: list[str] = []
        encoder = AudioEncoder((self._body.audio and self._body.audio.format) or "wav", streamed=False)
        extra: dict[str, Any] = {}
        while batches := await self._answer.read():
            for output, records in batches:
                chunks = [to_chunk(record, output) for record in records]
                if output == "audio":
                    await encoder.add(cast(list[Audio], chunks))
                    continue
                texts = [chunk.text for chunk in chunks if isinstance(chunk, Text)]
                if output == "transcript":
                    extra["input_transcript"] = "".join(texts)
                    continue
                self._text += texts
                reasoning += [chunk.text for chunk in chunks if isinstance(chunk, Reasoning)]
                for call in (chunk for chunk in chunks if isinstance(chunk, ToolCall)):
                    self._add_call(call)
        text = "".join(self._text)
        if self._writes and (text or not self._calls):
            message["content"] = text
        if reasoning:
            message["reasoning"] = "".join(reasoning)
        if self._calls:
            calls = (self._calls[index] for index in sorted(self._calls))
            message["tool_calls"] = [{key: call[key] for key in ("id", "type", "function")} for call in calls]
        if self._speaks:
            data = b64encode(await encoder.finish()).decode()
            message["audio"] = {
                "id": audio_id(text),
                "data": data,
                "transcript": text,
                "expires_at": NEVER_EXPIRES,
            }
        end = self._end()
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": self._reason(end)}
        return self._head | {
            "object": "chat.completion",
            "choices": [choice],
            "usage": usage_of(end),
            **extra,
        }

    async def events(self) -> AsyncGenerator[bytes, None]:
        head = self._head | {"object": "chat.completion.chunk"}
        # The bytes around a delta are made once: this loop runs for every token.
        before = b"data: " + _encode(head)[:-1] + b',"choices":[{"index":0,"delta":'
        after = b',"finish_reason":null}]}\n\n'
        encoder = AudioEncoder("pcm16", streamed=True)
        parts = [before, _encode({"role": "assistant", **({"content": ""} if self._writes else {})}), after]
        while batches := await self._answer.read():
            for output, records in batches:
                if output == "text":
                    for record in records:
                        if delta := self._delta(record):
                            parts += (before, _encode(delta), after)
                elif output == "audio":
                    if pcm := await encoder.add(
                        [cast(Audio, to_chunk(record, output)) for record in records]
                    ):
                        parts += (before, b'{"audio":{"data":"', b64encode(pcm), b'"}}', after)
                else:
                    heard = "".join(cast(Text, to_chunk(record, output)).text for record in records)
                    choice = {"index": 0, "delta": {}, "finish_reason": None}
                    parts.append(event(head | {"choices": [choice], "input_transcript": heard}))
            if parts and (not self._run.closed or self._run.failure):
                yield b"".join(parts)
                parts = []
        if self._speaks:
            audio = {"id": audio_id("".join(self._text)), "expires_at": NEVER_EXPIRES}
            if pcm := await encoder.finish():
                audio["data"] = b64encode(pcm).decode()
            parts += (before, _encode({"audio": audio}), after)
        end = self._end()
        parts.append(
            event(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": self._reason(end)}]})
        )
        if self._body.stream_options and self._body.stream_options.include_usage:
            parts.append(event(head | {"choices": [], "usage": usage_of(end)}))
        yield b"".join([*parts, DONE])

    def _delta(self, record: Record) -> dict[str, Any] | None:
        chunk = to_chunk(record, "text")
        if isinstance(chunk, ToolCall):
            return {"tool_calls": [self._add_call(chunk)]}
        assert isinstance(chunk, Text | Reasoning)
        if not chunk.text:
            return None
        if isinstance(chunk, Reasoning):
            return {"reasoning": chunk.text}
        if not self._speaks:
            return {"content": chunk.text}
        self._text.append(chunk.text)
        return {**({"content": chunk.text} if self._writes else {}), "audio": {"transcript": chunk.text}}

    def _add_call(self, piece: ToolCall) -> dict[str, Any]:
        """Returns the piece as a delta."""
        function = {"name": piece.name, "arguments": piece.arguments}
        if call := self._calls.get(piece.index):
            function = {"arguments": piece.arguments} if call["function"]["name"] else function
            for key, value in function.items():
                call["function"][key] += value
            return {"index": piece.index, "function": function}
        id_ = piece.id or f"call_{self._run.order.id[:20]}{piece.index}"
        call = {"index": piece.index, "id": id_, "type": "function", "function": function}
        self._calls[piece.index] = call | {"function": function.copy()}
        return call

    def _end(self) -> End:
        ends = (self._answer.end_of(output) for output in self._answer.outputs if output != "transcript")
        return merged_end(filter(None, ends))

    def _reason(self, end: End) -> str:
        return end.reason or ("tool_calls" if self._calls else "stop")


def usage_of(end: End) -> dict[str, Any]:
    prompt, completion, cached = (sum(counts[i] for counts in end.usage.values()) for i in range(3))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
