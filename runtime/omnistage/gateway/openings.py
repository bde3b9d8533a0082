"""What names a conversation, for `routing: prefix`: the client's own id for it, or else how it opens."""

from collections.abc import Mapping, Sequence
from typing import Any

from omnistage.routing.affinity import Affinity

SESSION_HEADER = "x-session-id"
_OF_A_MESSAGE = 4096
_OF_A_PROMPT = 256
"""Characters, or a quarter as many tokens. A raw prompt grows with each turn, and its key must not."""
_MOST_MESSAGES = _MOST_PARTS = 8


def of_messages(messages: Sequence[Mapping[str, Any]], session: str | None) -> Affinity:
    """Up to the user's first turn, since a system prompt alone is often everyone's."""
    is_new = not any(message.get("role") == "assistant" for message in messages)
    if session:
        return Affinity.of(session[:_OF_A_MESSAGE], is_new=is_new)
    opening: list[str] = []
    for message in messages[:_MOST_MESSAGES]:
        opening += _pieces(message.get("content"))
        if message.get("role") == "user":
            break
    return Affinity.of(opening, is_new=is_new)


def of_prompt(prompt: str | list[int], session: str | None) -> Affinity:
    if session:
        return Affinity.of(session[:_OF_A_MESSAGE], is_new=False)
    return Affinity.of(prompt[: _OF_A_PROMPT if isinstance(prompt, str) else _OF_A_PROMPT // 4], is_new=True)


def _pieces(content: Any) -> list[str]:
    """A picture or a recording stands for its message, whatever is asked about it."""
    parts = content[:_MOST_PARTS] if isinstance(content, list) else [{"text": content}]
    texts = []
    for part in (part for part in parts if isinstance(part, dict)):
        if isinstance(text := part.get("text"), str):
            texts.append(text[:_OF_A_MESSAGE])
            continue
        held = part.get(str(part.get("type"))[:32])
        file = (held.get("url") or held.get("data")) if isinstance(held, dict) else held
        if isinstance(file, str):  # files of one kind begin and end alike
            return [file[:: len(file) // _OF_A_MESSAGE + 1]]
    return texts
