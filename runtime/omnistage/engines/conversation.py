"""A model answers the client's messages, with the stage's input as the last user turn."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from omnistage.chunks import Audio, Chunk, Text, Video
from omnistage.spec.base import MEDIA_KINDS, REQUEST

Message = Mapping[str, Any]
Piece = str | dict[str, Any]
"""Text, or a picture's part."""
FromPixels = Callable[[Any], dict[str, Any]]
FromUrl = Callable[[str], dict[str, Any]]
FromMedia = Callable[[Audio | Video], dict[str, Any]]

KEPT_FIELDS = ("role", "name", "tool_calls", "tool_call_id")


def last_user_turn(messages: Sequence[Message]) -> int:
    """Its index, or -1."""
    return max((index for index, message in enumerate(messages) if message.get("role") == "user"), default=-1)


def typed_turn(messages: Sequence[Message]) -> list[Text]:
    """The text of the last user turn, as a gateway would send it."""
    parts = _parts(messages[last]) if (last := last_user_turn(messages)) >= 0 else ()
    return [Text(part["text"], source=REQUEST) for part in parts if "text" in part]


def sent_and_made(chunks: Sequence[Chunk]) -> tuple[list[Chunk], list[Chunk]]:
    """The client's chunks, and those of other stages, with each run of a stage's text joined."""
    made: list[Chunk] = []
    # By name, since the order of arrival changes from run to run.
    for source in sorted({chunk.source for chunk in chunks} - {REQUEST}):
        for kind, run in groupby((c for c in chunks if c.source == source), lambda chunk: chunk.kind):
            if kind != Text.kind:
                made += run
            elif text := "".join(chunk.text for chunk in run if isinstance(chunk, Text)):
                made.append(Text(text))
    return [chunk for chunk in chunks if chunk.source == REQUEST], made


def build_conversation(
    messages: Sequence[Message],
    chunks: Sequence[Chunk],
    from_pixels: FromPixels,
    from_data_url: FromUrl,
    from_media: FromMedia | None = None,
) -> list[dict[str, Any]]:
    """The first two functions make a picture's part. Without the third, there are only text and pictures."""

    def piece_of(chunk: Any) -> Piece:
        if from_media and isinstance(chunk, Audio | Video):
            return from_media(chunk)
        return chunk.text if isinstance(chunk, Text) else from_pixels(chunk.pixels)

    last = last_user_turn(messages)
    conversation = [
        {name: message[name] for name in KEPT_FIELDS if message.get(name) is not None}
        | {
            "content": _user_turn(_parts(message), chunks, piece_of)
            if index == last
            else _earlier_turn(message, from_data_url, bool(from_media))
        }
        for index, message in enumerate(messages)
    ]
    if last < 0 and ((turn := _user_turn([], chunks, piece_of)) or not conversation):
        conversation.append({"role": "user", "content": turn})
    return conversation


def count_pictures(messages: Sequence[Message]) -> int:
    return sum(_picture_url(part) is not None for message in messages for part in _parts(message))


def _user_turn(
    parts: Sequence[Message], chunks: Sequence[Chunk], piece_of: Callable[[Chunk], Piece]
) -> str | list[dict[str, Any]]:
    """What other stages made stands where the first recording stood, or a picture that did not come."""
    sent, made = sent_and_made(chunks)
    kinds = {chunk.kind for chunk in sent}
    arrived = ["text", *(type_ for type_, kind in MEDIA_KINDS.items() if kind in kinds)]
    place = next((index for index, part in enumerate(parts) if part.get("type") not in arrived), len(sent))
    pieces = map(piece_of, [*sent[:place], *made, *sent[place:]])
    return _content([piece for piece in pieces if piece])


def _earlier_turn(message: Message, from_data_url: FromUrl, has_media: bool) -> str | list[dict[str, Any]]:
    # No URL may reach a server, which would fetch it.
    pieces: list[Piece] = []
    for part in _parts(message):
        if part.get("type") == "text":
            pieces.append(part.get("text", ""))
        elif url := _picture_url(part):
            pieces.append(from_data_url(url))
        elif has_media and (kind := MEDIA_KINDS.get(part.get("type", ""))):
            given = part.get(part["type"], {})
            url = f"data:audio/wav;base64,{given['data']}" if "data" in given else given.get("url", "")
            pieces += (
                [{"type": f"{kind}_url", f"{kind}_url": {"url": url}}] if url.startswith("data:") else []
            )
    return _content(pieces)


def _content(pieces: list[Piece]) -> str | list[dict[str, Any]]:
    if all(isinstance(piece, str) for piece in pieces):
        return "\n".join(map(str, pieces))
    parts: list[Any] = []
    for is_text, run in groupby(pieces, lambda piece: isinstance(piece, str)):
        alike = list(run)
        parts += [{"type": "text", "text": _content(alike)}] if is_text else alike
    return parts


def _picture_url(part: Message) -> str | None:
    url = part.get("image_url", {}).get("url", "") if part.get("type") == "image_url" else ""
    return str(url) if url.startswith("data:") else None


def _parts(message: Message) -> Sequence[Message]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content
