"""The messages that a chat stage answers: the client's, with the stage's input as the last user turn."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from omnistage.chunks import Text
from omnistage.spec.base import REQUEST

Message = Mapping[str, Any]
KEPT_FIELDS = ("role", "name", "tool_calls", "tool_call_id")


def build_conversation(messages: Sequence[Message], chunks: Iterable[Text]) -> list[dict[str, Any]]:
    conversation = [_as_text(message) for message in messages]
    last = max((index for index, message in enumerate(messages) if message.get("role") == "user"), default=-1)
    if last >= 0:
        conversation[last]["content"] = _user_turn(_parts(messages[last]), chunks)
    elif (turn := _user_turn([], chunks)) or not conversation:
        conversation.append({"role": "user", "content": turn})
    return conversation


def _user_turn(parts: Sequence[Message], chunks: Iterable[Text]) -> str:
    typed: list[str] = []
    streamed: dict[str, list[str]] = {}
    for chunk in chunks:
        (typed if chunk.source == REQUEST else streamed.setdefault(chunk.source, [])).append(chunk.text)
    place = next((index for index, part in enumerate(parts) if part.get("type") != "text"), len(typed))
    # By name, since the order of arrival changes from run to run.
    heard = ["".join(streamed[source]) for source in sorted(streamed)]
    return "\n".join(text for text in [*typed[:place], *heard, *typed[place:]] if text)


def _as_text(message: Message) -> dict[str, Any]:
    # Media parts stay out: vLLM would fetch whatever URL they hold.
    texts = [part.get("text", "") for part in _parts(message) if part.get("type") == "text"]
    kept = {name: message[name] for name in KEPT_FIELDS if message.get(name) is not None}
    return {**kept, "content": "\n".join(texts)}


def _parts(message: Message) -> Sequence[Message]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
